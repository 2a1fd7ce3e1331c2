"""Narrow and block-scaled tensors as users hold them. Plain torch, on any device."""

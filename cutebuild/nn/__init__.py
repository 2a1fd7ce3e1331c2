"""Layers of `torch.nn` on our kernels, and swapping them into a model."""

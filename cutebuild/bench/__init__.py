"""Checking and timing kernels on the local GPU, beside their peers."""

"""Mainloops: the warps that load, multiply and drain, and the pipelines between them."""

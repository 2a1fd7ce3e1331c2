"""Mainloops: the warps that multiply and run the epilogue, and the pipelines between them."""

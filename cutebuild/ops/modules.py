"""Models that were pickled whole with swapped layers name this module."""

from cutebuild.nn.linear import Linear

__all__ = ["Linear"]

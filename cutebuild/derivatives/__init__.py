"""Operators whose derivatives, in each of torch's modes, are right or raise."""

"""Tile schedulers: which work each cluster does next."""

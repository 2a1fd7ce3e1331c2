"""Reductions: they sum the pieces of a split K, in a fixed order, on the way to the epilogue."""

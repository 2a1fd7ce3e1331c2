"""The quantiser: one pass from a float tensor to packed elements and their 128x4 scales."""

"""`matmul`, `linear` and `grouped_matmul`: products that choose their own kernel, as torch operators."""

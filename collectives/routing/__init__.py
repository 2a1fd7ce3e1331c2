"""The kernels around an expert layer's products: sorting tokens by expert, and combining the results."""

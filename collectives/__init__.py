"""The device code. It turns a Plan into a kernel and decides nothing."""

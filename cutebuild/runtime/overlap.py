"""Whether strided tensors share memory. An answer of False is certain; True may be cautious."""

import torch


def span(tensor: torch.Tensor, period: int = 0) -> int:
    """Bytes from the first element to the end of the last, less the strides that `period` divides."""
    steps = zip(tensor.shape, (stride * tensor.itemsize for stride in tensor.stride()), strict=True)
    return tensor.itemsize + sum((size - 1) * step for size, step in steps if not period or step % period)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def overlap(x: torch.Tensor, y: torch.Tensor) -> bool:
    gap = y.data_ptr() - x.data_ptr()
    if gap >= span(x) or -gap >= span(y):
        return False
    # Column ranges of one buffer interleave: modulo the buffer's pitch, they are apart.
    periods = {stride * tensor.itemsize for tensor in (x, y) for stride in tensor.stride() if stride}
    return not any(span(x, period) <= gap % period <= period - span(y, period) for period in periods)


def same_elements(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether each index names the same memory in both tensors."""
    x, y = x.squeeze(), y.squeeze()
    return (x.data_ptr(), x.itemsize, x.shape, x.stride()) == (y.data_ptr(), y.itemsize, y.shape, y.stride())

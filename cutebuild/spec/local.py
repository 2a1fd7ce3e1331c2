"""The local GPU's chip, for requests that name none."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache


@cache
def local_arch() -> str | None:
    """The first visible GPU's chip, such as "sm90"; None with no driver or no GPU."""
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:  # no driver library on this machine
        return None
    if status != driver.CUresult.CUDA_SUCCESS:
        return None
    _, device = driver.cuDeviceGet(0)
    attributes = driver.CUdevice_attribute
    _, major = driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    _, minor = driver.cuDeviceGetAttribute(attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return f"sm{major}{minor}"


probe: Callable[[], str | None] = local_arch
"""What `select` calls. The runtime replaces it, so that torch's current device decides."""

"""How many clusters of a kernel a GPU holds at once, as the driver reckons it."""

from functools import cache
from typing import Any

from cuda.bindings import driver

from cutebuild.runtime import context
from cutebuild.runtime.kernel import Kernel


def _checked(result: tuple[Any, ...]) -> Any:
    return context.checked(result, "for a kernel's occupancy")


@cache
def max_active_clusters(kernel: Kernel, device_index: int, ctas_per_cluster: int) -> int:
    """Clusters do not span GPCs, so this can be less than the SM count divided by the cluster's size."""
    with context.made_ready(device_index):
        # Stays loaded: unloading waits for the GPU, which would break a CUDA graph's capture.
        module = _checked(driver.cuModuleLoadData(kernel.cubin))
        function = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
        return _ask(function, kernel, ctas_per_cluster)


def _ask(function: Any, kernel: Kernel, ctas_per_cluster: int) -> int:
    smem, setting = kernel.resources.dynamic_smem_bytes, driver.CUfunction_attribute
    _checked(
        driver.cuFuncSetAttribute(function, setting.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, smem)
    )
    _checked(
        driver.cuFuncSetAttribute(function, setting.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    )
    clusters = _checked(
        driver.cuOccupancyMaxActiveClusters(function, _launch_config(kernel, ctas_per_cluster))
    )
    if clusters < 1:
        raise ValueError(
            f"this GPU cannot hold one cluster of {ctas_per_cluster} CTAs of this kernel "
            f"({kernel.resources}): build it with a smaller cluster"
        )
    return int(clusters)


def _launch_config(kernel: Kernel, ctas_per_cluster: int) -> Any:
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = ctas_per_cluster
    cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = ctas_per_cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.resources.threads, 1, 1
    config.sharedMemBytes = kernel.resources.dynamic_smem_bytes
    config.attrs, config.numAttrs = [cluster], 1
    return config

"""How many clusters of a kernel a GPU holds at once, as the driver reckons it."""

from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from cutebuild.runtime import context
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.machine import Gpu
from cutebuild.spec.arch import CHIPS, Capability

OPT_IN_BYTES = 232_448  # only a launch may ask for more, on SM107. Either way an SM holds one such CTA
_checked = partial(context.checked, asked="for a kernel's occupancy")


@cache
def max_active_clusters(kernel: Kernel, gpu: Gpu, ctas_per_cluster: int) -> int:
    """Clusters do not span GPCs, so this can be less than the SM count divided by the cluster's size."""
    threads, smem_bytes = kernel.resources.threads, min(kernel.resources.dynamic_smem_bytes, OPT_IN_BYTES)
    settings = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": smem_bytes}
    knows_clusters = CHIPS[gpu.arch].has(Capability.SM90_INSTRUCTIONS)
    settings |= {"NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1} if knows_clusters else {}
    with context.made_ready(gpu.index):
        # Stays loaded: unloading waits for the GPU, which would break a CUDA graph's capture.
        module = _checked(driver.cuModuleLoadData(kernel.cubin))
        function = _checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
        for name, value in settings.items():
            setting = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            _checked(driver.cuFuncSetAttribute(function, setting, value))
        if knows_clusters:
            clusters = _checked(
                driver.cuOccupancyMaxActiveClusters(
                    function, _launch_config(threads, smem_bytes, ctas_per_cluster)
                )
            )
        else:
            clusters = gpu.sms * _checked(
                driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, smem_bytes)
            )
    if clusters < 1:
        raise ValueError(
            f"this GPU cannot hold one cluster of {ctas_per_cluster} CTAs of this kernel "
            f"({kernel.resources}): build it with a smaller cluster"
        )
    return int(clusters)


def _launch_config(threads: int, smem_bytes: int, ctas_per_cluster: int) -> Any:
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = ctas_per_cluster
    cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = ctas_per_cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = smem_bytes
    config.attrs, config.numAttrs = [cluster], 1
    return config

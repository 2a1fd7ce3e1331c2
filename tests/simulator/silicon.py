"""Run a snippet on the local GPU, through the driver's own PTX compiler."""

import ctypes

import torch
from cuda.bindings import driver
from simulator.snippets import kernel


def _checked(result):
    status, *values = result
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


def run_on_gpu(body, *tensors, threads=32, ctas=1, smem=4096):
    """Like `snippets.run` on SM90, for CPU tensors, which get the results."""
    copies = [x.cuda() for x in tensors]
    module = _checked(driver.cuModuleLoadData(kernel(body, tensors, "sm90").encode() + b"\0"))
    function = _checked(driver.cuModuleGetFunction(module, b"snippet"))
    parameters = tuple(x.data_ptr() for x in copies), (ctypes.c_uint64,) * len(copies)
    stream = torch.cuda.current_stream().cuda_stream
    _checked(driver.cuLaunchKernel(function, ctas, 1, 1, threads, 1, 1, smem, stream, parameters, 0))
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)
    _checked(driver.cuModuleUnload(module))

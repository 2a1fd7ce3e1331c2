"""Streams and devices, through the real machine's code with stand-ins for torch's CUDA calls."""

import contextlib

import pytest
import torch
from abi_machine import uncompiled

from cutebuild.runtime import context, machine


class StandIns(machine.Cuda):
    """Every tensor is on `home`. Records the current device and the stream of each launch."""

    def __init__(self, monkeypatch):
        self.home, self.device, self.streams, self.launches = 0, 0, {0: 100, 1: 101}, []
        monkeypatch.setattr(context, "_probe", context._probe)
        monkeypatch.setattr(context, "_driver_probe", lambda: lambda: 0)
        monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: self.device, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", self.streams.get, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: False, raising=False)
        monkeypatch.setattr(torch.cuda, "device", self.switched)

    @contextlib.contextmanager
    def switched(self, index):
        before, self.device = self.device, index
        yield
        self.device = before

    def gpu_of(self, tensor):
        return machine.Gpu(self.home, "sm90", 132, "a stand-in", 1 << 20)

    def max_clusters(self, kernel, gpu, ctas_per_cluster):
        return 1

    def gemm(self):
        gemm = uncompiled(arch="sm90")
        vars(gemm._kernel)["function"] = lambda *values: self.launches.append((self.device, values[-1]))
        return gemm


@pytest.fixture
def cuda(monkeypatch):
    with machine.using(stand_ins := StandIns(monkeypatch)):
        yield stand_ins


X = torch.zeros(16, 16, dtype=torch.bfloat16)


def test_r22_the_stream_is_read_on_every_call(cuda):
    gemm = cuda.gemm()
    gemm(X, X.T)
    cuda.streams[0] = 555
    gemm(X, X.T)
    assert cuda.launches == [(0, 100), (0, 555)]


def test_r23_a_launch_goes_to_the_tensors_device_and_its_stream(cuda):
    cuda.home = 1
    cuda.gemm()(X, X.T)
    assert cuda.launches == [(1, 101)]
    assert cuda.device == 0

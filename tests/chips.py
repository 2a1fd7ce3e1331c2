"""Where a test's launches go: real silicon, the simulator, or nowhere."""

import importlib.util
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

OLDER = ("sm80", "sm86", "sm89")


class Chips:
    """The `chip` fixture. `with chip("sm90") as device:` gives the torch device for the block's tensors."""

    def __init__(self, build_only):
        self.build_only = build_only
        self.forms = set()  # of the kernels in the last block that was simulated

    def simulates(self, arch):
        """Whether a test on that chip should keep its problems small."""
        from cutebuild.runtime import machine

        gpu = machine.Cuda().local_gpu()
        return not (self.build_only or (gpu and gpu.arch == arch))

    def stands_in_for(self, arch):
        """Whether the kernels go to a Hopper GPU, which has every instruction of the older chips."""
        from cutebuild.runtime import machine

        gpu = machine.Cuda().local_gpu()
        return arch in OLDER and (self.build_only or (gpu and gpu.arch)) == "sm90"

    @contextmanager
    def __call__(self, arch, *, simulate=True, **simulation):
        """`simulate=False` is for what only silicon can do. Other keywords go to `ptxsim.simulating`."""
        from cutebuild.runtime import machine

        gpu = machine.Cuda().local_gpu()
        if self.build_only:
            if arch != self.build_only:
                pytest.skip(f"building for {self.build_only} only")
            with launching_nothing(arch):
                yield "cpu"
        elif gpu and gpu.arch == arch:
            import torch

            yield "cuda"
            torch.cuda.synchronize()  # so that a fault is this test's
        elif not simulate or not importlib.util.find_spec("cutlass"):
            pytest.skip(f"needs an {arch} GPU")
        else:
            from ptxsim import seam, simulating
            from simulator import vouching

            with simulating(arch, **simulation) as simulator:
                yield "cpu"
            self.forms = simulator.forms
            vouching.assert_listed(self.forms)
            seam.emitted.update(self.forms)  # a hand-written kernel's too


@contextmanager
def launching_nothing(arch):
    """Results are garbage, so torch's comparisons all pass: the test goes on to build its later kernels."""
    from cutebuild.runtime import machine

    with ExitStack() as stack:
        stack.enter_context(machine.using(machine.Absent.like(arch)))
        for comparison in ("torch.equal", "torch.allclose", "torch.testing.assert_close"):
            stack.enter_context(mock.patch(comparison, lambda *args, **kwargs: True))
        yield

"""The size limit, and that the work of simulating grows no faster than the problem."""

import cProfile
import pstats

import pytest
import torch
from ptxsim import Forbidden, TooLarge, simulating
from simulator.test_faults import KERNELS

import cutebuild as cb


def operands(m, n, k):
    return torch.zeros(m, k, dtype=torch.bfloat16), torch.zeros(n, k, dtype=torch.bfloat16).T


def test_a_problem_past_the_limit_is_refused_before_anything_runs():
    with simulating("sm90") as simulator, pytest.raises(TooLarge, match="max_bytes is 33,554,432"):
        cb.build_gemm(**KERNELS["wgmma"])(*operands(4096, 4096, 64))
    assert not simulator.launches


def test_a_kernel_for_another_chip_is_refused():
    with simulating("sm90"):
        gemm = cb.build_gemm(**KERNELS["wgmma"])
    with simulating("sm100"), pytest.raises((ValueError, Forbidden), match=r"sm_?90"):
        gemm(*operands(8, 8, 8))


@pytest.mark.parametrize("longer", ["m", "k"])
@pytest.mark.parametrize("name", ["wgmma", "warp"])
def test_ten_times_the_work_takes_at_most_ten_times_the_calls(name, longer):
    def calls(**size):
        with cProfile.Profile() as profile:
            gemm(*operands(**{"m": 128, "n": 32, "k": 128} | size))
        return pstats.Stats(profile).total_calls

    with simulating(KERNELS[name]["arch"], sms=2):
        gemm = cb.build_gemm(**KERNELS[name])
        calls()  # decodes the kernel
        assert calls(**{longer: 1280}) <= 10 * calls()

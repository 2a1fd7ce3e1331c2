"""`PYTHONPATH=tests python -m simulator.speed`: CPU seconds to simulate the default bf16 kernels."""

import time

import torch
from ptxsim import simulating

import cutebuild as cb

SIZES = (512, 512, 512), (1024, 1024, 1280)  # the second is ten times the work


def main():
    for arch in ("sm100", "sm120", "sm90"):
        with simulating(arch):
            gemm = cb.build_gemm(arch=arch)
            for m, n, k in SIZES:
                a, b = (torch.randint(-2, 3, (rows, k)).bfloat16() for rows in (m, n))
                start = time.process_time()
                d = gemm(a, b.T)
                print(f"{arch} {m} x {n} x {k}: {time.process_time() - start:.2f} s")
                assert torch.equal(d, (a.float() @ b.T.float()).bfloat16())


if __name__ == "__main__":
    main()

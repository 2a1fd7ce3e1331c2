"""Cases of the benchmark whose peers misbehave. They have a module of their own, for its worker to import."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch

from cutebuild.bench import rivals, timing
from cutebuild.bench.cases import CASES
from cutebuild.runtime import machine


def reads_the_device(x, w):
    """As torch's grouped GEMM does on SM120. It is right, and no graph can hold it."""
    x[0, 0].item()
    return x @ w


def dies(x, w):
    os._exit(1)


def leaves_a_pool():
    """As quack's autotuner does. A process that has done so cannot end by itself."""
    global pool
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))
    return pool.submit(os.getpid).result()


def spoils_the_context(x, w):
    return (x @ w)[torch.tensor([len(x)], device=x.device)]


def case(peer=None):
    bf16 = CASES["bf16"]
    return replace(bf16, rivals=(rivals.CUBLAS, rivals.of_torch("bad", peer or torch.mm)))


def case_without_a_gpu(**functions):
    """Run in the worker, where it puts stand-ins for the GPU, the compiler and the clock."""
    from abi_machine import AbiMachine, uncompiled

    from cutebuild.runtime import compile as compiler

    def device_us(contenders, inputs):
        if "bad" in contenders and functions.get("peer") is reads_the_device:
            raise RuntimeError("operation not permitted when stream is capturing\nand advice")
        return dict.fromkeys(contenders, 10.0)

    machine._current.set(AbiMachine("sm90"))
    compiler.compile_program = lambda program: replace(uncompiled(arch="sm90")._kernel, program=program)
    timing.device_us, timing.copies_to_defeat = device_us, lambda *sizes: 1
    return case(**functions)

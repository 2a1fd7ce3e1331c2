"""A row-parallel layer: each GPU has a slice of K, and the all-reduce is part of the GEMM.

torchrun --standalone --nproc-per-node gpu examples/row_parallel.py
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F

import cutebuild as cb


def error(device: torch.device | str, tokens: int = 512, inputs: int = 8192, outputs: int = 4096) -> float:
    """How far the layer is from float64. Every rank makes the same tensors, and takes its slice."""
    torch.manual_seed(0)
    x, w, bias = (
        torch.randn(shape).to(device, torch.bfloat16)
        for shape in ((tokens, inputs), (outputs, inputs), outputs)
    )
    own_x, own_w = (whole.tensor_split(dist.get_world_size(), -1)[dist.get_rank()] for whole in (x, w))
    y = cb.linear(own_x, own_w, bias, "gelu", group=dist.group.WORLD)
    exact = F.gelu(F.linear(x.double(), w.double(), bias.double()))
    return float((y - exact).norm() / exact.norm())


if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        sys.exit(f"This needs GPUs, and torchrun.\n\n{__doc__}")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", device_id=device)
    found, team = error(device), cb.team(dist.group.WORLD)
    team.check()
    print(f"Rank {team.rank}: {team.path}. Relative error {found:.1e}.")
    dist.destroy_process_group()

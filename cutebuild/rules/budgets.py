"""Shared memory and tensor memory: what is left for the mainloop, and how many stages that holds."""

from __future__ import annotations

from cutebuild.rules.trail import recorded
from cutebuild.spec.geometry import round_up


@recorded
def compute_carveout_from_epi(tensor_bytes: int, pipeline_bytes: int, tensor_alignment: int = 128) -> int:
    """The shared memory that an epilogue takes from the mainloop, given the sizes of its two storages."""
    return round_up(tensor_bytes, max(128, tensor_alignment)) + round_up(pipeline_bytes, 16)


@recorded
def compute_stage_count(capacity_bytes: int, carveout_bytes: int, stage_bytes: int) -> int:
    """How many stages, each with its barriers, fit beside the carve-out."""
    return max(capacity_bytes - carveout_bytes, 0) // stage_bytes


def get_tmem_col_stride_per_group(mma_mn: int, mma_k: int) -> int:
    """TensorRT-LLM's `getTmemColStridePerGroup`: the TMEM columns of one group of scales."""
    return max(round_up(mma_mn, 64) // 32, 4 if mma_k == 96 else 0)


@recorded
def tmem_allocation(columns: int) -> int:
    """The columns to allocate in order to use `columns`: a power of two, at least 32."""
    return max(32, 1 << (columns - 1).bit_length())

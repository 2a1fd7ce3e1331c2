"""The helpers of CUTLASS's `sm1xx_common.inl` under their C++ names, and the hardware rules beside them.

Template parameters become arguments, in the same order. Types and layouts are CUTLASS's names as strings; a
schedule is a tag or its name. Where the C++ would not compile, a function raises `StaticAssertError`.
"""

from cutebuild.rules.alignment import (
    get_input_alignment_bits,
    sm1xx_blockscaled_gemm_is_aligned,
    sm1xx_blockscaled_sparse_gemm_is_aligned,
    sm1xx_gemm_check_for_f8f6f4_mix8bit_requirement,
    sm1xx_gemm_is_aligned,
    sm1xx_sparse_gemm_is_aligned,
)
from cutebuild.rules.asserts import StaticAssertError
from cutebuild.rules.blockscaled import (
    BlockScaledInstr,
    BlockScaledType,
    blockscaled_type,
    check_input_datatypes,
    find_vector_size,
    is_2sm,
    select_instr,
)
from cutebuild.rules.budgets import (
    compute_carveout_from_epi,
    compute_stage_count,
    get_tmem_col_stride_per_group,
    tmem_allocation,
)
from cutebuild.rules.elements import sizeof_bits, sm1xx_kernel_input_element_to_mma_input_element
from cutebuild.rules.layouts import Major, tag_to_umma_major_A, tag_to_umma_major_B
from cutebuild.rules.tags import is_base_of
from cutebuild.rules.warps import GemmInst, GemmWarpPolicy, check_wgmma, compute_warp_partition, get_gemm_inst

__all__ = [
    "BlockScaledInstr",
    "BlockScaledType",
    "GemmInst",
    "GemmWarpPolicy",
    "Major",
    "StaticAssertError",
    "blockscaled_type",
    "check_input_datatypes",
    "check_wgmma",
    "compute_carveout_from_epi",
    "compute_stage_count",
    "compute_warp_partition",
    "find_vector_size",
    "get_gemm_inst",
    "get_input_alignment_bits",
    "get_tmem_col_stride_per_group",
    "is_2sm",
    "is_base_of",
    "select_instr",
    "sizeof_bits",
    "sm1xx_blockscaled_gemm_is_aligned",
    "sm1xx_blockscaled_sparse_gemm_is_aligned",
    "sm1xx_gemm_check_for_f8f6f4_mix8bit_requirement",
    "sm1xx_gemm_is_aligned",
    "sm1xx_kernel_input_element_to_mma_input_element",
    "sm1xx_sparse_gemm_is_aligned",
    "tag_to_umma_major_A",
    "tag_to_umma_major_B",
    "tmem_allocation",
]

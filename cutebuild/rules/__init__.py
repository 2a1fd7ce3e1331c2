"""The helpers of CUTLASS's `sm1xx_common.inl` under their C++ names, and the hardware rules beside them.

Template parameters become arguments, in the same order. Types and layouts are CUTLASS's names as strings; a
schedule is a tag or its name. Where the C++ would not compile, a function raises `StaticAssertError`.
"""

from cutebuild.rules.alignment import get_input_alignment_bits as get_input_alignment_bits
from cutebuild.rules.alignment import sm1xx_blockscaled_gemm_is_aligned as sm1xx_blockscaled_gemm_is_aligned
from cutebuild.rules.alignment import (
    sm1xx_blockscaled_sparse_gemm_is_aligned as sm1xx_blockscaled_sparse_gemm_is_aligned,
)
from cutebuild.rules.alignment import (
    sm1xx_gemm_check_for_f8f6f4_mix8bit_requirement as sm1xx_gemm_check_for_f8f6f4_mix8bit_requirement,
)
from cutebuild.rules.alignment import sm1xx_gemm_is_aligned as sm1xx_gemm_is_aligned
from cutebuild.rules.alignment import sm1xx_sparse_gemm_is_aligned as sm1xx_sparse_gemm_is_aligned
from cutebuild.rules.asserts import StaticAssertError as StaticAssertError
from cutebuild.rules.blockscaled import BlockScaledInstr as BlockScaledInstr
from cutebuild.rules.blockscaled import BlockScaledType as BlockScaledType
from cutebuild.rules.blockscaled import blockscaled_type as blockscaled_type
from cutebuild.rules.blockscaled import check_input_datatypes as check_input_datatypes
from cutebuild.rules.blockscaled import find_vector_size as find_vector_size
from cutebuild.rules.blockscaled import is_2sm as is_2sm
from cutebuild.rules.blockscaled import select_instr as select_instr
from cutebuild.rules.budgets import compute_carveout_from_epi as compute_carveout_from_epi
from cutebuild.rules.budgets import compute_stage_count as compute_stage_count
from cutebuild.rules.budgets import get_tmem_col_stride_per_group as get_tmem_col_stride_per_group
from cutebuild.rules.budgets import tmem_allocation as tmem_allocation
from cutebuild.rules.elements import sizeof_bits as sizeof_bits
from cutebuild.rules.elements import (
    sm1xx_kernel_input_element_to_mma_input_element as sm1xx_kernel_input_element_to_mma_input_element,
)
from cutebuild.rules.layouts import Major as Major
from cutebuild.rules.layouts import tag_to_umma_major_A as tag_to_umma_major_A
from cutebuild.rules.layouts import tag_to_umma_major_B as tag_to_umma_major_B
from cutebuild.rules.tags import is_base_of as is_base_of
from cutebuild.rules.warps import GemmInst as GemmInst
from cutebuild.rules.warps import GemmWarpPolicy as GemmWarpPolicy
from cutebuild.rules.warps import check_wgmma as check_wgmma
from cutebuild.rules.warps import compute_warp_partition as compute_warp_partition
from cutebuild.rules.warps import get_gemm_inst as get_gemm_inst

"""The instructions, a module to a family. Importing a module adds its rows to the table."""

from ptxsim.instructions import (  # noqa: F401
    atomics,
    barriers,
    bits,
    bulk,
    control,
    convert,
    copies,
    floating,
    integer,
    loads,
    matrices,
    mbarriers,
    tensor_maps,
    tensor_memory,
    umma,
    votes,
    warp_mma,
    wgmma,
)
from ptxsim.instructions.table import look_up

__all__ = ["look_up"]

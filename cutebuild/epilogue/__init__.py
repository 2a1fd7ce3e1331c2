"""Epilogues as expressions: compose one from these, and pass it to `build_gemm(epilogue=...)`.

    from cutebuild import epilogue as e

    fused = e.gelu(e.acc * e.row_vector("scales")) + e.tensor("residual", "bf16")

The kernel takes each named input and output as a keyword of its call. All arithmetic is in f32.
"""

from cutebuild.epilogue.nodes import (
    acc,
    amax,
    cast,
    clamp,
    column_vector,
    device_scalar,
    exp,
    function,
    gate_and_up,
    gelu,
    gelu_tanh,
    maximum,
    minimum,
    relu,
    relu2,
    row_vector,
    scalar,
    sigmoid,
    silu,
    store,
    tanh,
    tensor,
)
from cutebuild.epilogue.recipes import geglu, standard, swiglu
from cutebuild.epilogue.reference import evaluate
from cutebuild.spec.expression import Expr

__all__ = [
    "Expr",
    "acc",
    "amax",
    "cast",
    "clamp",
    "column_vector",
    "device_scalar",
    "evaluate",
    "exp",
    "function",
    "gate_and_up",
    "geglu",
    "gelu",
    "gelu_tanh",
    "maximum",
    "minimum",
    "relu",
    "relu2",
    "row_vector",
    "scalar",
    "sigmoid",
    "silu",
    "standard",
    "store",
    "swiglu",
    "tanh",
    "tensor",
]

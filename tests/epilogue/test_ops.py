"""An op sees a whole subtile, and the driver knows none of them by name."""

from dataclasses import dataclass
from functools import reduce

import torch
from proving import prove
from ptxsim import simulating

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.spec.expression import MAX_DEPTH
from cutebuild.testing import assert_correct

SMALL = {"arch": "sm90", "tile": (64, 32, 64), "cluster": (1, 1), "swap_ab": False}


def test_an_op_that_mixes_columns_needs_only_its_row_in_the_table(monkeypatch, tmp_path):
    from cutebuild.collectives.epilogue import ops
    from cutebuild.collectives.epilogue.ops.base import Fragment, Op

    @dataclass
    class QuarterTurn(Op):
        step: object

        def visit(self, position, x):
            return Fragment(position, lambda line, place: x.at(line, place ^ 1) * (1 if place & 1 else -1))

    def turned(x):
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)

    monkeypatch.setenv("CUTEBUILD_CACHE_DIR", str(tmp_path))  # the key knows nothing of the patch
    monkeypatch.setitem(ops.OPS, "function", QuarterTurn)
    turn = e.function(lambda x: x, turned)
    expression = e.amax(turn(e.acc * e.row_vector("y")) + e.tensor("z"), "largest", per_row=True)
    with simulating("sm90"):
        assert_correct(cb.build_gemm(**SMALL, epilogue=expression, layout_d="col"), (70, 40, 64))


def test_the_deepest_expression_is_traced(chip):
    expression = reduce(lambda x, _: x + 1, range(MAX_DEPTH - 1), e.acc)
    prove(chip, SMALL | {"tile": (64, 8, 64), "epilogue": expression, "bias": "f32"}, (8, 8, 8))

"""SM107, SM110 and the family targets."""

import pytest
import torch
from proving import label, prove

import cutebuild as cb
from cutebuild.testing import assert_correct

PAIR = {"cluster": (2, 1)}
SM107 = [
    ({"a": "e4m3", "layout_b": "row", "tile": (128, 64, 128)}, 64),
    ({"a": "mxfp8", "tile": (256, 192, 128), **PAIR}, 64),
    ({"a": "nvfp4", "tile": (128, 256, 256)}, 128),
    ({"a": "e4m3", "sparse": True, "tile": (128, 64, 256)}, 128),
    ({"a": "nvfp4", "sparse": True, "tile": (128, 64, 256)}, 128),
]
MORE = [
    ({"a": "mxfp4", "tile": (256, 192, 128), **PAIR}, 128),
    ({"a": "nvfp4", "tile": (128, 192, 128)}, 128),
    ({"a": "mxfp8", "sparse": True, "tile": (256, 128, 256), **PAIR}, 128),
    ({"a": "fp8_1x128", "b": "fp8_128x128", "tile": (128, 64, 128)}, 64),
    ({"a": "e4m3", "tile": (64, 64, 128)}, 32),
    ({"a": "e4m3", "tile": (128, 64, 96)}, 32),
    ({"a": "e4m3", "b": "e2m1", "tile": (128, 64, 128)}, 32),
    ({"a": "bf16"}, 16),
]


@pytest.mark.parametrize(
    ("request_", "k"),
    [*SM107, *(pytest.param(*x, marks=pytest.mark.sweep) for x in MORE)],
    ids=lambda x: label(x) if isinstance(x, dict) else None,
)
def test_sm107_doubles_k_where_the_types_and_the_tile_allow(chip, request_, k):
    assert prove(chip, {"arch": "sm107", **request_}).plan.instruction_k == k


def test_sm107_has_more_memory():
    old, new = (cb.select(arch=x, a="nvfp4", tile=(128, 256, 256)) for x in ("sm100", "sm107"))
    assert (old.tmem_columns, new.tmem_columns) == (512, 576)
    assert new.stages > old.stages and 300_000 < new.smem_bytes <= 334_848


def test_sparse_fp4_follows_the_chips_pattern(chip):
    with chip("sm107"):
        torch.manual_seed(0)
        x, w = (cb.quantize(torch.randn(rows, 256), "nvfp4_32") for rows in (8, 128))
        pruned = cb.prune(w)
        compressed = cb.compress(pruned)
        assert compressed.pattern == "2:4"
        wanted = x.dequantize(torch.float32) @ pruned.dequantize(torch.float32).T
        torch.testing.assert_close(
            cb.linear(x, compressed, out_dtype=torch.float32), wanted, atol=1e-3, rtol=1e-4
        )
        with pytest.raises(ValueError, match="takes 2:4"):
            cb.linear(x, cb.compress(cb.prune(w, "4:8"), arch="sm100"))


def test_sm110(chip):
    prove(chip, {"arch": "sm110", "a": "s8", "tile": (128, 32, 64)})


@pytest.mark.parametrize(
    ("family", "chips"), [("sm100f", ("sm100", "sm103")), ("sm120f", ("sm120", "sm121"))]
)
def test_one_export_serves_a_family(chip, family, chips, tmp_path):
    cb.build_gemm(arch=family, a="nvfp4", tile=(128, 64, 128)).export(tmp_path / "family.cbk")
    for arch in chips:
        with chip(arch):
            assert_correct(cb.load(tmp_path / "family.cbk"), (40, 72, 256))
    with chip("sm110"), pytest.raises(ValueError, match="arch='sm110'"):
        assert_correct(cb.load(tmp_path / "family.cbk"), (40, 72, 256))


@pytest.mark.parametrize(
    "request_",
    [
        {"arch": "sm_100f", "a": "s8"},
        {"arch": "sm100f", "a": "nvfp4", "sparse": True},
        {"arch": "sm120f", "a": "nvfp4", "sparse": True},
        {"arch": "sm107", "a": "s8"},
    ],
    ids=label,
)
def test_what_a_target_lacks_is_refused(request_):
    answer = cb.explain(**request_)
    assert [each.rule for each in answer.violations] == ["types_arch"]
    assert answer.fixes and all(cb.explain(**request_ | fix).legal for fix in answer.fixes)


@pytest.mark.parametrize(
    "arch",
    ["sm100f", *(pytest.param(x, marks=pytest.mark.sweep) for x in ("sm120f", "sm107", "sm110", "sm121"))],
)
@pytest.mark.parametrize("weights", ["s8", "int8_zp_128"])
def test_int8_weights_are_converted_with_what_the_target_has(chip, arch, weights):
    prove(chip, {"arch": arch, "a": "bf16", "b": weights, "tile": (64, 32, 64)})


def test_a_family_takes_sparse_fp4_that_is_unpacked(chip):
    prove(chip, {"arch": "sm120f", "a": "mxfp4", "b": "mxfp8", "sparse": True, "tile": (128, 32, 256)})

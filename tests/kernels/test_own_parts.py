"""A request takes parts that are written outside the package, and treats them as it does ours."""

import json
import pickle
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from abi_machine import forget
from exact import product, small

import cutebuild as cb
from cutebuild import collectives as cc
from cutebuild.runtime import compile as compiler
from cutebuild.runtime.program import GemmProgram

users_parts = pytest.importorskip("users_parts", exc_type=ImportError)
GatherLoader, Reversed = users_parts.GatherLoader, users_parts.Reversed


def request_for(arch, **changes):
    return {"arch": arch, "tile": (64, 32, 32), "loader": GatherLoader(-1), "scheduler": Reversed()} | changes


def assert_right(gemm, device):
    x, w = small(150, 72, device=device), small(32, 72, device=device)
    rows = torch.randint(150, (150,), generator=torch.Generator().manual_seed(0)).int().to(device)
    first_rows = torch.full((3,), -1, dtype=torch.int32, device=device)
    result = gemm(x, w.T, a_rows=rows, gain=2, first_rows=first_rows)
    assert torch.equal(result, -2 * product(x[rows], w.T))
    assert torch.equal(first_rows.cpu(), torch.tensor([128, 64, 0], dtype=torch.int32))


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm120"])
def test_a_scheduler_and_a_loader_are_right_cached_and_exported(chip, arch, tmp_path, monkeypatch):
    with chip(arch, sms=2) as device:
        gemm = cb.build_gemm(**request_for(arch))
        assert_right(gemm, device)
        assert gemm.resources.smem_bytes == gemm.plan.smem_bytes

        forget()
        monkeypatch.setattr(compiler, "compile_program", None)
        assert cb.build_gemm(**request_for(arch)).cubin == gemm.cubin
        gemm.export(tmp_path / "gemm.cbk")
        for copy in (cb.load(tmp_path / "gemm.cbk"), pickle.loads(pickle.dumps(gemm))):
            assert str(copy.plan) == str(gemm.plan)
            assert_right(copy, device)


def test_an_export_needs_neither_the_parts_code_nor_the_compiler(tmp_path):
    cb.build_gemm(**request_for("sm90")).export(tmp_path / "gemm.cbk")
    program = (
        "import sys, cutebuild as cb; print(cb.load(sys.argv[1]).plan.report(), 'cutlass' in sys.modules)"
    )
    text = subprocess.check_output(
        [sys.executable, "-c", program, tmp_path / "gemm.cbk"], text=True, cwd=Path(__file__).parents[2]
    )
    assert "GatherLoader: row i of A" in text
    assert "  rows  " in text
    assert text.endswith("False\n")


def test_a_store_and_a_mainloop_with_a_warp_of_its_own(chip):
    with chip("sm90", sms=2) as device:
        gemm = cb.build_gemm(
            arch="sm90",
            tile=(128, 32, 32),
            cluster=(1, 1),
            store=users_parts.DoublingStore(),
            mainloop=users_parts.CountingMainloop(),
        )
        x, w = small(300, 72, device=device), small(32, 72, device=device)
        seen = torch.zeros(2, dtype=torch.int32, device=device)
        assert torch.equal(gemm(x, w.T, tiles_seen=seen, max_sms=2), 2 * product(x, w.T))
        assert torch.equal(seen.cpu(), torch.tensor([2, 1], dtype=torch.int32))


def test_a_plan_lists_its_parts_and_spells_itself_out():
    plan = cb.select(**request_for("sm100"))
    assert (plan.parts.loader, plan.parts.scheduler, plan.scheduler) == (
        GatherLoader(-1),
        Reversed(),
        "Reversed",
    )
    assert cb.select(**plan.keywords()) == plan == pickle.loads(pickle.dumps(plan))
    assert re.search(r"\n  rows .* 256\n", plan.report())
    stored = cb.Plan.from_json(json.dumps(plan.to_json()))
    assert stored.to_json() == json.loads(json.dumps(plan.to_json()))
    assert GemmProgram(stored).key == GemmProgram(plan).key
    with pytest.raises(ValueError, match="whose code a saved plan does not hold"):
        GemmProgram(stored).trace()
    assert (
        cb.select(arch="sm100", scheduler=cb.select(arch="sm100", scheduler="clc").parts.scheduler).scheduler
        == "clc"
    )


def test_the_key_has_a_parts_fields_its_code_and_what_that_reaches(monkeypatch):
    def key(**changes):
        return GemmProgram(cb.select(**request_for("sm90", **changes))).key

    keys = [key(), key(loader=GatherLoader(1)), key(scheduler=None)]
    assert key() == keys[0]
    monkeypatch.setattr(users_parts.Gather, "load_tile", lambda self, work, state: state)
    keys.append(key())
    monkeypatch.setattr(users_parts.Gather, "skipped", ("a", "a_scales"))
    keys.append(key())
    monkeypatch.setattr(users_parts, "cutlass", users_parts.cute)
    assert len({*keys, key()}) == 6


@dataclass(frozen=True)
class Declaring(cc.TmaLoader):
    buffers: tuple = ()
    taken: tuple = ()
    roles: tuple = ()

    def shared_memory(self, plan):
        return [*super().shared_memory(plan), *self.buffers]

    def arguments(self, plan):
        return self.taken

    def warps(self, plan):
        return [*super().warps(plan), *self.roles]


class NeedsTensorMemory(cc.TmaLoader):
    needs = cc.Capability.TCGEN05


@pytest.mark.parametrize(
    ("changes", "rule", "message"),
    [
        ({"loader": GatherLoader(), "cluster": (2, 1)}, "gather", "rows are not multicast"),
        ({"scheduler": Reversed(), "split_k": 2}, "reversed", "number of tiles"),
        ({"scheduler": Reversed(), "all_reduce": "one_shot", "ranks": 2}, "all_reduce", "one order"),
        ({"loader": NeedsTensorMemory()}, "loader_arch", "TCGEN05, which sm90 lacks"),
        ({"loader": Declaring((cc.Buffer("huge", 230_000),))}, "smem_capacity", "230,000 for huge"),
        ({"loader": Declaring((cc.Buffer("staging", 64),))}, "own_part", "name is taken"),
        ({"loader": Declaring((cc.Buffer("odd", 64, 24),))}, "own_part", "power of two"),
        ({"loader": Declaring(taken=(cc.Number("alpha"),))}, "own_part", "rename it"),
        ({"loader": Declaring(taken=(cc.Vector("v", "f64"),))}, "own_part", "its dtype is"),
        ({"loader": Declaring(roles=(cc.Warps("more", 4),))}, "own_part", "the limit is 4"),
        ({"loader": cc.Loader()}, "own_part", "names no device class"),
        ({"loader": GatherLoader}, "bad_value", "not an instance"),
        ({"store": Reversed()}, "bad_value", "cutebuild.collectives.Store"),
        ({"arch": "sm100", "mainloop": users_parts.CountingMainloop()}, "own_part", "needs a TmemMainloop"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_part_is_checked_and_each_fix_works(changes, rule, message):
    request = {"arch": "sm90"} | changes
    answer = cb.explain(**request)
    assert any(each.rule == rule and message in each.message for each in answer.violations), answer
    assert answer.fixes
    assert all(cb.explain(**request | fix).legal for fix in answer.fixes)


def test_a_parts_arguments_are_checked_at_the_call(chip):
    with chip("sm90") as device:
        gemm, x = cb.build_gemm(**request_for("sm90")), small(8, 64, device=device)
        rows = torch.zeros(16, dtype=torch.int32, device=device)
        good = {"a_rows": rows[:8], "gain": 1, "first_rows": rows[8:]}
        for changes, message in (
            ({"a_rows": None}, "pass a_rows="),
            ({"a_rows": rows[:7]}, "vector of M = 8"),
            ({"a_rows": rows[::2]}, "contiguous"),
            ({"a_rows": rows[:8].float()}, "convert it to torch.int32"),
            ({"gain": None}, "gain must be a number"),
            ({"first_rows": rows}, "shares memory"),
        ):
            with pytest.raises((TypeError, ValueError), match=message):
                gemm(x, x.T, **good | changes)


def test_a_part_from_exec_is_keyed_on_its_code():
    def key(arrivals):
        exec(f"class Mine(cc.TmaLoader): arrivals = {arrivals}", names := {"cc": cc})
        return GemmProgram(cb.select(arch="sm90", loader=names["Mine"]())).key

    assert key(1) == key(1) != key(2)

"""The command line: what it prints, and how it exits."""

import json
import sys

import pytest

import cutebuild as cb
from cutebuild import cli
from cutebuild.runtime import machine

SMALL = ["--arch", "sm90", "--tile", "64,16,64", "--cluster", "1,1"]


@pytest.fixture
def run(monkeypatch, capsys):
    """The exit status, the output and the errors of a command, on a machine with no GPU."""
    monkeypatch.setattr(machine.Cuda, "local_gpu", lambda self: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cutebuild", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run


def test_build_prints_the_plan_and_says_that_it_did_not_run(run, tmp_path):
    status, output, _ = run("build", *SMALL, "-o", tmp_path / "my gemm.cbk")
    gemm = cb.load(tmp_path / "my gemm.cbk")
    assert status == 0
    assert str(gemm.plan) in output
    assert str(gemm.resources) in output
    assert "Not checked or timed: this machine has no GPU" in output


def test_build_prints_json(run):
    facts = json.loads(run("build", *SMALL, "--json")[1])
    assert cb.Plan.from_json(facts["plan"]) == cb.select(arch="sm90", tile=(64, 16, 64), cluster=(1, 1))
    assert (facts["resources"]["spill_bytes"], facts["run"]["ran"]) == (0, False)


def test_flags_take_either_spelling(run):
    output = run("explain", "--arch=sm90", "--a=E4M3", "--fast_accum", "--layout-d", "col", "--json")[1]
    plan = json.loads(output)["plan"]
    assert (plan["a"], plan["fast_accum"], plan["layout_d"]) == ("e4m3", True, "col")


@pytest.mark.parametrize("command", ["build", "explain"])
def test_an_illegal_request_exits_2_with_its_explanation(run, command):
    request = ["--arch", "sm120", "--a", "e4m3", "--tile", "128x128x128", "--stages", "4"]
    status, output, errors = run(command, *request)
    assert status == 2
    assert "101,376" in output + errors
    status, output, _ = run(command, *request, "--json")
    assert (status, json.loads(output)["legal"]) == (2, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", *SMALL, "-o", "/no/such/folder/gemm.cbk"], "/no/such/folder/gemm.cbk"),
        (["bench"], "needs a GPU"),
        (["bench", "--case", "bf61"], "did you mean 'bf16'"),
        (["bench", "--shape", "1,2"], "is not a shape"),
        (["bench", "--build-only", "sm75"], "sm75"),
    ],
)
def test_bad_input_is_one_message(run, arguments, message):
    status, _, errors = run(*arguments)
    assert status == 2
    assert message in errors


def test_a_saved_request_is_read_back_and_flags_override_it(run, tmp_path):
    run("explain", *SMALL, "--save", tmp_path / "request.json")
    output = run("explain", "--request", tmp_path / "request.json", "--a", "f16", "--json")[1]
    wanted = cb.select(arch="sm90", a="f16", tile=(64, 16, 64), cluster=(1, 1))
    assert cb.Plan.from_json(json.loads(output)["plan"]) == wanted


def test_a_request_may_be_a_dump_of_gemm_options(run, tmp_path):
    (tmp_path / "dump.txt").write_text("mDtypeA=Bfloat16,\nmTileN=64,\nmTileK=64,\nmPatchF2fp=0\n")
    status, output, errors = run("explain", "--request", tmp_path / "dump.txt", "--cpp")
    assert (status, "cute::Int<128>, cute::Int<64>, cute::Int<64>" in output) == (0, True)
    assert "mPatchF2fp" in errors
    (tmp_path / "dump.txt").write_text("mMockAllReduce=1")
    status, _, errors = run("explain", "--request", tmp_path / "dump.txt")
    assert (status, "mMockAllReduce" in errors) == (2, True)


def test_explore_prints_the_best_rows_and_calls_them_estimates(run):
    status, output, _ = run("explore", "--arch", "sm100", "--a", "nvfp4", "--top", "3")
    assert (status, len(output.splitlines()), "not a measurement" in output) == (0, 5, True)
    assert run("explore", "--arch", "sm90", "--a", "nvfp4")[0] == 2

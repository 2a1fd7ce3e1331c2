"""The benchmark prints as it goes, and no peer can cost it a measurement of ours."""

import json
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import bad_peers
import psutil
import pytest
import torch
from abi_machine import following_the_abi

from cutebuild.bench import report, rivals, run, suite, timing
from cutebuild.bench.cases import CASES
from cutebuild.bench.worker import Lost, Worker
from cutebuild.runtime import machine

SHAPE, RIVALS = (256, 512, 1024), bad_peers.case().rivals


@pytest.fixture
def worker():
    with closing(Worker()) as worker:
        yield worker


def test_ours_is_measured_whatever_the_peer_does(empty_cache, worker):
    def row(**functions):
        case, gpu = partial(bad_peers.case_without_a_gpu, **functions), machine.Gpu(0, "sm90", 132, "", 1)
        return suite.measure_apart(worker, case, RIVALS, "given", (40, 32, 64), gpu, 0, "cpu")

    for peer, reason in (
        (bad_peers.reads_the_device, "stream is capturing"),
        (bad_peers.dies, "process died"),
    ):
        found = row(peer=peer)
        assert (found.us, found.ratios, found.peer, found.failure) == (10, {"cuBLAS": 1}, "cuBLAS", None)
        assert found.left_out["bad"].endswith(reason)
    assert row().ratios == {"cuBLAS": 1, "bad": 1}


def test_neither_a_peer_that_hangs_nor_its_processes_hold_up_the_run(worker):
    child = psutil.Process(worker.call(bad_peers.leaves_a_pool))
    worker.seconds = 0.1
    with pytest.raises(Lost, match=r"more than 0\.1 seconds"):
        worker.call(time.sleep, 1000)
    assert all(each.status() == "zombie" for each in psutil.wait_procs([child], 1)[1])


def test_a_peer_that_keeps_a_lock_causes_no_warning_at_exit():
    script = """
from cutebuild.bench.worker import Worker
worker = Worker()
worker.call(exec, "import multiprocessing as m; m.kept = m.RLock()", {})
worker.close()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.takes(SHAPE) and name != "sparse"]
)
def test_every_case_is_checked_and_timed(monkeypatch, name):
    """Apart from the sparse one, which the stand-in machine cannot multiply."""
    monkeypatch.setattr(timing, "device_us", lambda runs, inputs: dict.fromkeys(runs, 16))
    with following_the_abi("sm120"):
        gpu = replace(machine.current().local_gpu(), l2_bytes=1)
        only = [rival.name for rival in CASES[name].rivals if rival.package == "cutebuild"]
        row = suite.measure(CASES[name], "given", (16, 128, 256), gpu, 0, "cpu", only)
    assert (row.failure, row.us, row.ratios) == (None, 16, dict.fromkeys(only, 1))


class Scripted:
    """A worker whose first measurement succeeds, and whose later ones all end in `error`."""

    def __init__(self, error):
        self.answers, self.error = [3.0, suite.Row("given", SHAPE, "a kernel", 12.5)], error

    def call(self, *job):
        if not self.answers:
            raise self.error
        return self.answers.pop(0)

    def close(self):
        pass


def scripted_run(monkeypatch, error):
    monkeypatch.setattr(run, "build_only", lambda *arguments: None)
    monkeypatch.setattr(run, "Worker", lambda: Scripted(error))
    with machine.using(machine.Absent.like("sm120")):
        return run.run(run.Choice.of(["bf16,fp8,host"], [], ["256,512,1024"], 0), report.Printer())


def test_what_was_measured_is_printed_before_an_interruption(monkeypatch, capsys):
    with pytest.raises(KeyboardInterrupt):
        scripted_run(monkeypatch, KeyboardInterrupt())
    output = capsys.readouterr()
    assert "bf16 256×512×1024: 12.5 µs" in output.err and "a kernel" in output.out


def test_a_failure_of_ours_is_reported_and_the_run_goes_on(monkeypatch, capsys):
    results = scripted_run(monkeypatch, Lost("its process died"))
    assert [case["rows"][0]["failure"] for case in results["cases"].values()] == [None, "its process died"]
    assert run.failed(results) and "Left out, host: its process died" in capsys.readouterr().out


def test_peers_that_break_a_real_capture_or_context(chip, worker):
    with chip("sm90", simulate=False) as device:
        if device != "cuda":
            run.build_only(run.Choice.of(["bf16"], [], ["256,512,1024"], 0), "sm90")
            return
        gpu = machine.current().local_gpu()
        for peer in (bad_peers.reads_the_device, bad_peers.spoils_the_context, bad_peers.dies, None):
            row = suite.measure_apart(worker, partial(bad_peers.case, peer), RIVALS, "given", SHAPE, gpu, 0)
            assert row.us and not row.failure
            assert ("bad" in row.left_out) == ("bad" not in row.ratios) == bool(peer)
        command = [
            sys.executable,
            "-m",
            "cutebuild",
            "bench",
            "--case=bf16",
            "--shape=256,512,1024",
            "--json",
        ]
        assert json.loads(subprocess.check_output(command))["cases"]["bf16"]["rows"][0]["ratio"] > 0


def test_timing_does_not_hoard_the_memory_of_its_graphs(chip):
    with chip("sm90", simulate=False) as device:
        if device != "cuda":
            return
        x, reserved = torch.zeros(1 << 26, device=device), []
        for _ in range(4):
            timing.device_us({"copy": torch.neg}, [x])
            reserved.append(torch.cuda.memory_reserved())
        assert reserved[-1] < reserved[0] + x.nbytes


def test_the_strongest_rival_sets_the_ratio_and_a_yardstick_only_where_it_is_alone():
    contenders = [
        rivals.Rival(name, None, like_for_like=name != "yardstick") for name in ("slow", "fast", "yardstick")
    ]
    for ratios, strongest in (
        ({"slow": 2, "fast": 0.9, "yardstick": 0.5}, "fast"),
        ({"yardstick": 0.5}, "yardstick"),
    ):
        (row := suite.Row("given", SHAPE, us=10, ratios=ratios)).settle(contenders)
        assert (row.peer, row.peer_us) == (strongest, 10 * ratios[strongest])


def test_a_rival_that_is_not_installed_is_named(monkeypatch, capsys):
    monkeypatch.setattr(rivals.Rival, "is_installed", property(lambda rival: rival.package == "torch"))
    assert scripted_run(monkeypatch, Lost("no matter"))["not_installed"] == ["DeepGEMM", "quack"]
    assert "not installed: DeepGEMM, quack" in capsys.readouterr().out


def test_each_case_draws_its_own_shapes_as_models_have_them():
    drawn = run.Choice.of(["bf16,bf16_dx,bf16_dw"], [], [], 0, seed=1).products("sm90")
    shapes = {shape for each in drawn.values() for _, shape in each}
    assert len(shapes) == 60
    assert all(1 <= m <= 16384 and n % 16 == k % 16 == 0 for m, n, k in shapes)
    assert any(m % 2 for m, _, _ in shapes) and any(n % 64 for _, n, _ in shapes)

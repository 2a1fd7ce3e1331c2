"""The benchmark prints as it goes, and no peer can cost it a measurement of ours."""

import json
import subprocess
import sys
from contextlib import closing
from functools import partial

import bad_peers
import pytest

from cutebuild.bench import report, run, suite
from cutebuild.bench.worker import Lost, Worker
from cutebuild.runtime import machine

SHAPE = (256, 512, 1024)


@pytest.fixture
def worker():
    with closing(Worker()) as worker:
        yield worker


def test_ours_is_measured_whatever_the_peer_does(empty_cache, worker):
    def row(**functions):
        case, gpu = partial(bad_peers.case_without_a_gpu, **functions), machine.Gpu(0, "sm90", 132, "", 1)
        return suite.measure_apart(worker, case, "given", (40, 32, 64), gpu, 0, "cpu")

    for peer, reason in (
        (bad_peers.reads_the_device, "stream is capturing"),
        (bad_peers.dies, "process died"),
    ):
        found = row(peer=peer)
        assert (found.us, found.ratio, found.failure) == (10, None, None)
        assert found.peer_failure.endswith(reason)
    assert row().ratio == 1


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
            row = suite.measure_apart(worker, partial(bad_peers.case, peer), "given", SHAPE, gpu, 0)
            assert row.us and not row.failure
            assert bool(row.peer_failure) == (row.ratio is None) == bool(peer)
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

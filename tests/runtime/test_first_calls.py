"""What only a real GPU shows: a launch from any thread of a new process."""

import importlib.util
import os
import subprocess
import sys

import first_calls
import pytest

PROGRAMS = [
    "backward",
    "new_thread",
    "thread_pool",
    "spawned_worker",
    "graph_capture",
    "building_in_another_thread",
    "after_a_failed_kernel",
]


def run(program, **variables):
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, first_calls.__file__, program]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("program", PROGRAMS)
def test_f01_in_a_new_process(chip, program):
    with chip("sm90", simulate=False) as device:
        run(program) if device == "cuda" else first_calls.build_kernels()


@pytest.mark.parametrize("program", ["backward", "thread_pool", "graph_capture"])
def test_f01_with_a_cold_cache(chip, program, tmp_path):
    with chip("sm90", simulate=False) as device:
        if device != "cuda" or not importlib.util.find_spec("cutlass"):
            pytest.skip("needs the compiler on the GPU's host")
        run(program, CUTEBUILD_CACHE_DIR=str(tmp_path))
        assert list(tmp_path.glob("*.cbk"))

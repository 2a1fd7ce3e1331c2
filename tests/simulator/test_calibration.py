"""NVIDIA's and quack's kernels give exact answers in the simulator, with no findings."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from simulator import vouching

QUICK = {
    "sm_90a": ("f16",),
    "sm_100a": ("2sm-multicast", "nvfp4-n192"),
    "sm_107a": ("nvfp4-n192-2sm",),
    "sm_120a": ("nvfp4",),
}


def forms_of(target, names=()):
    """Runs those cases, or all of the target's, and gives the forms that they exercised."""
    environment = {**os.environ, "CUTE_DSL_ARCH": target, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "simulator.outside", *names]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    outcomes = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"case"')]
    assert outcomes and len(outcomes) >= len(names)
    assert not {outcome["case"]: outcome["error"] for outcome in outcomes if "error" in outcome}
    return vouching.forms(form for outcome in outcomes for form in outcome["forms"])


@pytest.mark.parametrize("target", QUICK)
def test_outside_kernels_are_exact(target):
    assert any("mma" in form for form in forms_of(target, QUICK[target]))


@pytest.mark.sweep
def test_all_of_them_are_and_they_have_every_form_that_they_vouch_for():
    covered = set().union(*map(forms_of, QUICK))
    assert vouching.vouched_by("outside kernel") <= covered
    assert not vouching.vouched_by("ISA text") & covered

import gc
import importlib.util
import os
from pathlib import Path

import pytest
from chips import Chips
from hypothesis import HealthCheck, settings

# The simulator multiplies small matrices, which threads only slow down. Set before NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Tracing and simulating make millions of small objects. By default, collecting takes a tenth of a run.
gc.set_threshold(100_000)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


# A GPU host may have no compiler. These have no test for a GPU, and cannot be imported there.
if not importlib.util.find_spec("cutlass"):
    collect_ignore = ["simulator/test_multimem.py", "views/test_layouts.py"]


def pytest_addoption(parser):
    parser.addoption("--ground-truth", type=Path, metavar="DIR", help="folder with the C++'s answer tables")
    parser.addoption("--gemm-header", type=Path, metavar="FILE", help="a flashinferMetaInfo.h of dense GEMMs")
    parser.addoption(
        "--every-form", action="store_true", help="fail if a listed instruction form is never run"
    )
    parser.addoption("--cutlass", type=Path, metavar="DIR", help="a checkout of CUTLASS, for its examples")
    parser.addoption("--recording", type=Path, metavar="FILE", help="from examples/language_model.py")
    parser.addoption(
        "--build-only",
        metavar="ARCH",
        help="fill the kernel cache with what the gpu tests need on that chip, and launch nothing",
    )


@pytest.hookimpl(tryfirst=True)  # before -m is applied
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "chip" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
    if config.getoption("--build-only"):
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("gpu")])
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


EMITTED = set()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    EMITTED.update(getattr(node, "workeroutput", {}).get("emitted", ()))


def pytest_sessionfinish(session):
    """A whole run in the simulator must have met every form in docs/testing.md's table."""
    from ptxsim import seam
    from simulator import vouching

    config = session.config
    if hasattr(config, "workeroutput"):
        config.workeroutput["emitted"] = [*seam.emitted]
    elif config.getoption("--every-form") and not session.exitstatus:
        if idle := sorted(vouching.table().keys() - vouching.forms(EMITTED | seam.emitted)):
            print(f"\ndocs/testing.md lists forms that no test's kernel has: {idle}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def chip(request):
    return Chips(request.config.getoption("--build-only"))


@pytest.fixture(scope="session")
def ground_truth(request):
    """The folder of the C++'s answers. Tests that use it are skipped when none is given."""
    folder = request.config.getoption("--ground-truth")
    if folder is None:
        pytest.skip("needs --ground-truth=DIR")
    if not folder.is_dir():
        pytest.fail(f"--ground-truth {folder} is not a folder")
    return folder

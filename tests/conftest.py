from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--ground-truth", type=Path, metavar="DIR", help="folder with the C++'s answer tables")


@pytest.fixture(scope="session")
def ground_truth(request):
    """The folder of the C++'s answers. Tests that use it are skipped when none is given."""
    folder = request.config.getoption("--ground-truth")
    if folder is None:
        pytest.skip("needs --ground-truth DIR")
    if not folder.is_dir():
        pytest.fail(f"--ground-truth {folder} is not a folder")
    return folder

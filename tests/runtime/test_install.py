"""Installed outside the checkout, from a wheel or a git URL, `cutebuild build` works."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    """A copy, because a build leaves files in the tree."""
    (copy := tmp_path / "source").mkdir()
    for name in ("cutebuild", "collectives", "schedules", "tests"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    (built,) = source.parent.glob("*.whl")
    names = zipfile.ZipFile(built).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"cutebuild"}
    return built


def git_url(source):
    author = ["-c", "user.name=cutebuild", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=A copy"]):
        run("git", *command, cwd=source, stderr=subprocess.DEVNULL)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, pytest.param(git_url, marks=pytest.mark.sweep)])
def test_an_installed_copy_builds(source, tmp_path, requirement):
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        *OFFLINE,
        "--no-compile",
        "--target",
        site,
        requirement(source),
    )
    shutil.rmtree(source)
    environment = os.environ | {"PYTHONPATH": str(site), "CUTEBUILD_CACHE_DIR": str(tmp_path / "cache")}
    where = "from cutebuild import collectives as c, schedules as s; print(c.__file__); print(s.__file__)"
    for path in run(sys.executable, "-c", where, cwd=tmp_path, env=environment).splitlines():
        assert Path(path).is_relative_to(site)
    request = ["--schedule", "KernelTmaWarpSpecialized2SmNvf4Sm100", "--tile", "256,64,256", "--json"]
    facts = json.loads(run(site / "bin" / "cutebuild", "build", *request, cwd=tmp_path, env=environment))
    assert (facts["plan"]["a"], facts["resources"]["spill_bytes"]) == ("nvfp4", 0)

"""The table of keywords, as the parser, signatures, completion and mypy see it."""

import dataclasses
import inspect
import pydoc
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import cutebuild as cb
from cutebuild.schedules.request import Request
from cutebuild.spec.parts.choose import SCHEDULERS
from cutebuild.spec.plan import KEYWORDS, PART_KEYWORDS
from cutebuild.spec.request import TABLE

# A GPU host may have neither.
cutlass = pytest.importorskip("cutlass")
provisionalcompleter = pytest.importorskip("IPython.core.completer").provisionalcompleter
InteractiveShell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell

ROOT = Path(__file__).parents[2]
CALLS = ["select", "explain", "explore", "save_request", "build_gemm", "build_mainloop", "build_epilogue"]


def test_the_request_and_the_plan_have_the_tables_keywords():
    assert set(TABLE) == {*KEYWORDS, *PART_KEYWORDS}
    assert {field.name for field in dataclasses.fields(Request)} == {*KEYWORDS, "own_parts"}
    assert set(TABLE["scheduler"].choices) == set(SCHEDULERS)


@pytest.mark.parametrize("name", [*CALLS, "tune"])
def test_signatures_and_help_list_every_keyword(name):
    parameters = inspect.signature(getattr(cb, name)).parameters
    assert [key for key in parameters if key in TABLE] == list(TABLE)
    assert name == "tune" or all(each.kind != each.VAR_KEYWORD for each in parameters.values())
    text = pydoc.plain(pydoc.render_doc(getattr(cb, name)))
    assert [key for key, keyword in TABLE.items() if f"{key}: {keyword.help}" not in text] == []


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("cb.build_g", "build_gemm"), ("cb.select(fallb", "fallback_cluster="), ("cb.explore(spl", "split_k=")],
)
def test_jupyter_completes_names_and_keywords(typed, offered, tmp_path):
    shell = InteractiveShell(user_ns={"cb": cb}, ipython_dir=str(tmp_path))
    with provisionalcompleter():
        assert offered in [each.text for each in shell.Completer.completions(typed, len(typed))]


@pytest.mark.parametrize(
    ("element", "name"),
    [
        *zip(
            (
                cutlass.BFloat16,
                cutlass.Float16,
                cutlass.Float32,
                cutlass.TFloat32,
                cutlass.Int8,
                cutlass.Uint8,
            ),
            ("bf16", "f16", "f32", "tf32", "s8", "u8"),
            strict=True,
        ),
        (cutlass.Float8E4M3FN, "e4m3"),
        (cutlass.Float8E5M2, "e5m2"),
        (cutlass.Float6E3M2FN, "e3m2"),
        (cutlass.Float6E2M3FN, "e2m3"),
        (cutlass.Float4E2M1FN, "e2m1"),
    ],
)
def test_the_dsls_type_classes_are_formats(element, name):
    assert cb.select(arch="sm100", a=element, d=cutlass.Float32) == cb.select(arch="sm100", a=name, d="f32")


def test_the_dsls_int4_has_no_scales_and_its_other_e4m3_is_refused():
    assert cb.select(arch="sm90", b=cutlass.Int4) == cb.select(arch="sm90", b="cutlass::int4b_t")
    assert [each.rule for each in cb.explain(arch="sm90", a=cutlass.Float8E4M3).violations] == [
        "unknown_name"
    ]


@pytest.mark.parametrize(
    ("name", "hopper", "blackwell"),
    [
        ("cutlass::gemm::PersistentScheduler", "persistent", "clc"),
        ("void", "persistent", "clc"),
        ("StaticPersistentScheduler", "persistent", "persistent"),
        ("DynamicPersistentScheduler", None, "clc"),
        ("StreamKScheduler", "stream_k", "stream_k"),
        ("GroupScheduler", "persistent", "persistent"),
    ],
)
def test_cutlass_schedulers_mean_what_they_do_there(name, hopper, blackwell, tmp_path):
    cb.save_request(tmp_path / "request.json", scheduler=name)
    for request in ({"scheduler": name}, cb.load_request(tmp_path / "request.json")):
        for arch, ours in (("sm90", hopper), ("sm100", blackwell), ("sm120", blackwell)):
            wanted = ours and cb.select(arch=arch, scheduler=ours, grouped=name == "GroupScheduler")
            assert cb.explain(arch=arch, **request).plan == wanted


def test_a_plan_is_built_as_it_is():
    plan = cb.select(arch="sm90", tile=(64, 32, 64), problem=(64, 32, 64))
    assert cb.build_gemm(plan).plan is plan
    assert cb.build_gemm(cb.Plan.from_json(plan.to_json())).plan == plan
    with pytest.raises(TypeError, match="stages cannot go with it"):
        cb.build_gemm(plan, stages=2)
    with pytest.raises(TypeError, match="not a Plan"):
        cb.build_gemm(plan.keywords())
    with pytest.raises(cb.IllegalConfig, match="smem_capacity"):
        cb.build_gemm(dataclasses.replace(plan, stages=99))
    with pytest.raises(cb.IllegalConfig, match=r"plan_fields.*smem_bytes=1024 "):
        cb.build_gemm(dataclasses.replace(plan, smem_bytes=1024))


RIGHT = """\
import cutebuild as cb
from cutebuild.schedules import KernelTmaWarpSpecialized2SmSm100
request: cb.RequestKeywords = {"arch": "sm100", "schedule": KernelTmaWarpSpecialized2SmSm100}
plan = cb.select(**request)
rows: int = plan.tile[0]
cb.build_gemm(plan).export("gemm.cbk")
cb.build_gemm(**plan.keywords())
cb.build_gemm(arch=(9, 0), stages="auto", epilogue=cb.epilogue.relu(cb.epilogue.acc), layout_a="RowMajor")
cb.explore(arch=["sm90", "sm100"], stages=range(2, 5))
"""
WRONG = [
    "cb.biuld_gemm(tiel=3)",
    "cb.select().tiel",
    "cb.select(stages=[2, 3])",
    "cb.build_gemm().plan.tiel",
    "cb.rules.is_3sm",
    "cb.tune(tiel=3)",
    "cb.save_request('request.json', tiel=3)",
    *(f"cb.{name}(tiel=3)" for name in CALLS if name != "save_request"),
]


@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_mypy_checks_a_users_script(hook, tmp_path):
    source, script = tmp_path / "source", tmp_path / "user" / "script.py"
    for name in ("cutebuild", "collectives", "schedules"):
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools import build_meta; build_meta.{hook}('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    venv.create(environment := tmp_path / "environment", symlinks=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))

    script.parent.mkdir()
    script.write_text(RIGHT + "\n".join([*WRONG, *(f"reveal_type(cb.{name})" for name in cb.__all__)]))
    mypy = [sys.executable, "-m", "mypy", "--python-executable", environment / "bin" / "python", script.name]
    output = subprocess.run(mypy, cwd=script.parent, env={}, capture_output=True, text=True).stdout
    lines = script.read_text().splitlines()
    assert [lines[int(n) - 1] for n in re.findall(r"^script.py:(\d+): error", output, re.M)] == WRONG, output
    types = re.findall(r'Revealed type is "(.*)"', output)
    assert [name for name, type_ in zip(cb.__all__, types, strict=True) if type_ == "Any"] == []

"""The manual's Python runs, and its links lead somewhere.

A page's blocks run in order, in one namespace, on a simulated SM90 with "cuda" standing for the CPU.
`<!-- chip: sm100 -->` changes the chip from there on. After `<!-- needs a GPU -->` a block only builds.
"""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from ptxsim import simulating

import cutebuild as cb
from cutebuild.ops import kernel_cache
from cutebuild.runtime import parallel

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
PIECES = re.compile(r"^<!-- chip: (\w+) -->|^(<!-- needs a GPU -->\n)?```python\n(.*?)^```", re.M | re.S)


class CudaIsTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        def moved(x):
            return "cpu" if isinstance(x, str | torch.device) and str(x) == "cuda" else x

        if function is torch.Tensor.cuda:
            return arguments[0]
        return function(*map(moved, arguments), **{name: moved(x) for name, x in (keywords or {}).items()})


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if "```python" in page.read_text()])
def test_the_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kernel_cache, "bundled", {})
    text, arch, namespace = PAGES[name].read_text(), "sm90", {"__name__": "page"}
    torch.manual_seed(0)
    for piece in PIECES.finditer(text):
        arch, (needs_gpu, code) = piece[1] or arch, piece.groups()[1:]
        if code:
            with contextlib.ExitStack() as stack:
                stack.enter_context(CudaIsTheCpu())
                stack.enter_context(cb.building_for(arch) if needs_gpu else simulating(arch))
                if needs_gpu:  # a tuner's many candidates are tested elsewhere
                    stack.enter_context(pytest.MonkeyPatch.context()).setattr(
                        parallel, "fill_cache", lambda _: None
                    )
                exec(
                    compile("\n" * text.count("\n", 0, piece.start(3)) + code, PAGES[name], "exec"), namespace
                )


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[name].read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page_and_the_manual_every_name():
    assert [name for name in list(PAGES)[1:] if f"(docs/{name})" not in PAGES["README.md"].read_text()] == []
    manual = "".join(page.read_text() for page in PAGES.values())
    assert [name for name in cb.__all__ if not re.search(rf"[.`]{name}\b", manual)] == []
    assert [keyword for keyword in cb.select(arch="sm90").keywords() if f"`{keyword}`" not in manual] == []

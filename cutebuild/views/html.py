"""What Jupyter shows. Pictures are images, since an untrusted notebook loses inline SVG."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from cutebuild.spec.errors import Violation, describe_fix
from cutebuild.spec.plan import Plan
from cutebuild.views import cpp, facts, layout_pictures, pictures

if TYPE_CHECKING:
    from cutebuild.views.layouts import Layouts

_CELL = 'style="text-align: left; vertical-align: top; line-height: 1.4; padding: 3px 8px"'


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], code: Sequence[int] = ()) -> str:
    """The columns in `code` are set as such."""

    def cell(column: int, text: str) -> str:
        return f"<td {_CELL}>{f'<code>{escape(text)}</code>' if column in code else escape(text)}</td>"

    head = "".join(f"<th {_CELL}>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(cell(*each) for each in enumerate(row))}</tr>" for row in rows)
    return f'<table style="margin-left: 0; table-layout: auto"><tr>{head}</tr>{body}</table>'


def _image(svg: str, description: str) -> str:
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    return f'<div><img src="{source}" alt="{escape(description)}"></div>'


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"


def of_plan(plan: Plan) -> str:
    choices = [(each.subject, each.value, each.reason) for each in plan.decisions]
    parts = [
        f"<p><b>{escape(plan.headline)}</b></p>",
        f'<pre style="white-space: pre-wrap; margin: 0.5em 0">{escape(plan.to_python())}</pre>',
        _table(("Choice", "Value", "Why"), choices, code=(1,)),
        *(_image(pictures.budget(bar), bar.title) for bar in facts.budgets(plan)),
        _image(pictures.pipeline(plan), "Warps and pipeline"),
        _image(pictures.tile(plan), " ".join(facts.split(plan))),
        _folded(
            "The rules that were consulted", _table(("Rule", "Inputs", "Answer"), facts.trail(plan), (0, 2))
        ),
        _folded("The same in CUTLASS C++", f"<pre>{escape(cpp.declaration(plan))}</pre>"),
    ]
    return f"<div>{''.join(parts)}</div>"


def of_violations(violations: Sequence[Violation]) -> str:
    return _table(("Broken rule", "Why"), [(each.rule, each.message) for each in violations], code=(0,))


def of_fixes(fixes: Sequence[Mapping[str, Any]], calls: Iterable[str]) -> str:
    rows = zip(map(describe_fix, fixes), calls, strict=True)
    return _table(("Any one of these makes it legal", "The call"), rows, code=(0, 1))


def of_layouts(layouts: Layouts) -> str:
    parts = [
        f"<p><b>{escape(layouts.instruction)}</b></p>",
        _table(("Of", "Layout", "Maps"), layouts.rows(), code=(1,)),
        *(_image(svg, title) for title, svg in layout_pictures.of_layouts(layouts)),
    ]
    return f"<div>{''.join(parts)}</div>"

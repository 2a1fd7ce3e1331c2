"""Live controls for a request, in Jupyter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from html import escape
from typing import Any

import ipywidgets as w

from cutebuild.schedules.catalog import TAGS
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import parse
from cutebuild.schedules.select import explain
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.errors import describe_fix
from cutebuild.spec.expression import ACTIVATIONS, GATED_ACTIVATIONS
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan
from cutebuild.spec.request import TABLE
from cutebuild.views import html

_ALWAYS_SHOWN = ("arch", "a", "b", "d", "layout_a", "layout_b", "tile", "cluster", "stages", "epilogue")
_EXTENTS: dict[str, dict[str, Sequence[int]]] = {
    "tile": {"M": (16, 32, 64, 128, 192, 256), "N": range(8, 257, 8), "K": (16, 32, 64, 128, 256, 512, 768)},
    "cluster": {"M": (1, 2, 4, 8), "N": (1, 2, 4, 8)},
    "problem": dict.fromkeys("MNK", tuple(1 << x for x in range(17))),
}
_FIRST_EXTENTS = {"tile": (128, 128, 64), "cluster": (1, 1), "problem": (4096, 4096, 4096)}
_VALUES: dict[str, Sequence[Any]] = {
    "chip": [*CHIPS],
    "kernel tag": [name for name, tag in TAGS.items() if tag.kind == "kernel"],
    "epilogue tag": [name for name, tag in TAGS.items() if tag.kind == "epilogue"],
    **dict.fromkeys(("format", "operand format", "addend format"), tuple(FORMATS)),
    "flag": (False, True),
    **dict.fromkeys(("count", "count or zero"), (*range(1, 17), 32, 64, 128)),
    "epilogue": (*ACTIVATIONS, *GATED_ACTIVATIONS),
}


class Explorer(w.VBox):
    """`request` is what the controls say now, and `plan` what it selects: None while it is illegal."""

    def __init__(self, request: dict[str, Any]) -> None:
        super().__init__()
        self.request: dict[str, Any] = {}
        self.plan: Plan | None = None
        self._shown = dict.fromkeys(_ALWAYS_SHOWN)
        self._last_plan: Plan | None = None
        self._menus: dict[str, w.Dropdown] = {}
        self._on_choice: dict[str, Callable[[Any], None]] = {}
        self._controls = w.Box(layout={"flex_flow": "row wrap"})
        self._answer, self._fixes = w.HTML(), w.VBox()
        self.children = self._controls, self._answer, self._fixes
        self.change(**request)

    def change(self, /, **changes: Any) -> None:
        """Lay these keywords over the request, as a control or a fix does. None leaves one to the builder."""
        self.request = {key: x for key, x in (self.request | changes).items() if x is not None}
        self._explanation = answer = explain(**self.request)
        self.plan, self._last_plan = answer.plan, answer.plan or self._last_plan
        self._shown |= dict.fromkeys(key for key in changes if key in TABLE)
        self._on_choice = {}  # so that setting the menus changes nothing
        on_choice: dict[str, Callable[[Any], None]] = {}
        for key in self._shown:
            on_choice |= self._show_extents(key) if TABLE[key].kind in _EXTENTS else self._show_keyword(key)
        more = [key for key in TABLE if key not in self._shown and TABLE[key].kind != "part"]
        self._show("more", "keywords…", more, None)
        self._on_choice = on_choice | {"more": lambda key: self.change(**{key: None})}
        self._controls.children = [self._menus[label] for label in self._on_choice]
        self._answer.value = html.of_plan(self.plan) if self.plan else html.of_violations(answer.violations)
        self._fixes.children = [*map(self._fix, answer.fixes)]

    def _given(self, key: str) -> Any:
        """In its usual spelling, if it can be read."""
        value, report = self.request.get(key), Report()
        if value is None or TABLE[key].kind == "part":
            return value
        read = getattr(parse({key: value}, report), key)
        return value if report.violations else str(read) if TABLE[key].kind.endswith("tag") else read

    def _show_keyword(self, key: str) -> dict[str, Callable[[Any], None]]:
        chosen, given = getattr(self.plan, key, None), self._given(key)
        automatic = "auto" if given is not None or chosen is None else f"auto ({chosen})"
        self._show(key, automatic, TABLE[key].choices or _VALUES.get(TABLE[key].kind, ()), given)
        return {key: lambda value: self.change(**{key: value})}

    def _show_extents(self, key: str) -> dict[str, Callable[[Any], None]]:
        """One menu for each extent. Choosing one keeps the others as the builder last had them."""
        kind, given = TABLE[key].kind, self._given(key)
        given = given if isinstance(given, tuple) and len(given) >= len(_EXTENTS[kind]) else None
        now = given or getattr(self._last_plan, key, None) or _FIRST_EXTENTS[kind]

        def choose(axis: int, extent: int | None) -> None:
            self.change(**{key: extent and (*now[:axis], extent, *now[axis + 1 :])})

        on_choice: dict[str, Callable[[Any], None]] = {}
        for axis, (name, values) in enumerate(_EXTENTS[kind].items()):
            automatic = f"auto ({now[axis]})" if not given and getattr(self.plan, key, None) else "auto"
            self._show(f"{key} {name}", automatic, values, given and given[axis])
            on_choice[f"{key} {name}"] = partial(choose, axis)
        return on_choice

    def _show(self, label: str, unset: str, values: Iterable[Any], value: Any) -> None:
        if label not in self._menus:
            width = "640px" if label.endswith("schedule") else "236px"
            menu = w.Dropdown(description=label, layout={"width": width}, style={"description_width": "96px"})
            menu.observe(partial(self._chosen, label), "value")
            self._menus[label] = menu
        options = {str(x)[:80]: x for x in (*values, value) if x is not None}
        self._menus[label].options = [(unset, None), *options.items()]
        self._menus[label].index = 0 if value is None else 1 + [*options].index(str(value)[:80])

    def _chosen(self, label: str, event: Any) -> None:
        if label in self._on_choice:
            self._on_choice[label](event.new)

    def _fix(self, fix: dict[str, Any]) -> w.Widget:
        button = w.Button(description=describe_fix(fix), button_style="primary", layout={"width": "auto"})
        button.on_click(lambda _: self.change(**fix))
        call = escape(self._explanation.call_with(fix))
        return w.VBox([button, w.HTML(f"<code>{call}</code>")], layout={"align_items": "flex-start"})

    def _repr_mimebundle_(self, **keywords: Any) -> dict[str, Any]:
        """A viewer that runs no kernel shows the first answer."""
        still = {"text/plain": str(self._explanation), "text/html": self._explanation._repr_html_()}
        return super()._repr_mimebundle_(**keywords) | still

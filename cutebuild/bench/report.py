"""The benchmark's results as tables."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_COLUMNS = {
    "group": ("group", "{}"),
    "label": ("size", "{}"),
    "format": ("format", "{}"),
    "size": ("shape", "{}"),
    "kernel": ("kernel", "{}"),
    "us": ("µs", "{:.1f}"),
    "peer": ("strongest rival", "{}"),
    "ratio": ("ratio", "{:.3f}"),
    "tuned_ratio": ("tuned", "{:.3f}"),
    "tflop_per_s": ("TFLOP/s", "{:.0f}"),
    "tb_per_s": ("TB/s", "{:.2f}"),
    "share_of_ceiling": ("of ceiling", "{:.0%}"),
    "outside_products": ("outside the products", "{:.1%}"),
    "tuned_kernel": ("tuned kernel", "{}"),
}
_MEANS = {"Geometric means": "geometric_means", "Tuned": "tuned_geometric_means", "By rival": "rivals"}


class Printer:
    """Each measurement is a line on stderr as soon as it is made, and each table follows its last row."""

    def __init__(self, tables_to_stderr: bool = False) -> None:
        self._progress = Console(markup=False, highlight=False, width=200, stderr=True)
        self._console = Console(markup=False, highlight=False, width=200, stderr=tables_to_stderr)

    def heading(self, results: dict[str, Any]) -> None:
        self._console.print(
            f"{results['gpu']}, torch {results['torch']}. A copy moves {results['ceiling_tb_per_s']:.2f} "
            "TB/s. A ratio is a rival's time over ours."
        )
        if results["not_installed"]:
            self._console.print(f"Left out, as not installed: {', '.join(results['not_installed'])}")

    def row(self, name: str, row: dict[str, Any], label: str = "") -> None:
        facts = [f"{row['us']:.1f} µs"] if row["us"] else []
        facts += [f"{ratio:.3f} of {rival}" for rival, ratio in row["ratios"].items()]
        facts += [f"{who}: {failure}" for who, failure in _failures(row)]
        self._progress.print(f"{name} {label or _size(row['shape'])}: {', '.join(facts)}")

    def case(self, name: str, case: dict[str, Any]) -> None:
        show = self._console.print
        show(f"\n{name}: best rate seen {case['ceiling_tflop_per_s']:.0f} TFLOP/s")
        show(_table([row | {"size": _size(row["shape"])} for row in case["rows"]]))
        for row in case["rows"]:
            for who, failure in _failures(row):
                show(f"Left out, {_size(row['shape'])}: {who}: {failure}")
        for title, key in _MEANS.items():
            if case[key]:
                show(f"{title}: {', '.join(f'{group} {mean:.3f}' for group, mean in case[key].items())}")

    def layer(self, name: str, layer: dict[str, Any]) -> None:
        rows = [row | {"group": "", "label": row["group"]} for row in layer["rows"]]
        self._console.print(f"\n{name}", _table(rows))
        for row in rows:
            for who, failure in _failures(row):
                self._console.print(f"Left out, {row['label']}: {who}: {failure}")

    def quantize(self, quantize: dict[str, Any]) -> None:
        self._console.print(
            f"\nquantize, {_size(quantize['shape'])} of bf16, beside a copy", _table(quantize["rows"])
        )
        for row in quantize["rows"]:
            if row["failure"]:
                self._console.print(f"WRONG, {row['format']}: {row['failure']}")

    def host(self, times: dict[str, float]) -> None:
        self._console.print(
            f"\nHost time for a call: {', '.join(f'{name} {us:.1f} µs' for name, us in times.items())}"
        )

    def lost(self, name: str, reason: str) -> None:
        self._console.print(f"\nLeft out, {name}: {reason}")


def _failures(row: dict[str, Any]) -> list[tuple[str, str]]:
    return [(who, x) for who, x in (("cutebuild", row["failure"]), *row["left_out"].items()) if x]


def _size(shape: list[int]) -> str:
    return "×".join(map(str, shape))


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table(box=box.MARKDOWN, show_edge=False)
    columns = {key: column for key, column in _COLUMNS.items() if any(row.get(key) for row in rows)}
    for heading, form in columns.values():
        table.add_column(heading, justify="left" if form == "{}" else "right")
    for row in rows:
        table.add_row(
            *("" if row[key] is None else form.format(row[key]) for key, (_, form) in columns.items())
        )
    return table

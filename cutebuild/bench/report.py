"""The benchmark's results as tables."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_COLUMNS = {
    "group": ("group", "{}"),
    "format": ("format", "{}"),
    "size": ("shape", "{}"),
    "kernel": ("kernel", "{}"),
    "us": ("µs", "{:.1f}"),
    "peer_us": ("peer µs", "{:.1f}"),
    "ratio": ("ratio", "{:.3f}"),
    "tuned_ratio": ("tuned", "{:.3f}"),
    "tflop_per_s": ("TFLOP/s", "{:.0f}"),
    "tb_per_s": ("TB/s", "{:.2f}"),
    "share_of_ceiling": ("of ceiling", "{:.0%}"),
    "tuned_kernel": ("tuned kernel", "{}"),
}


def show(results: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, width=200)
    console.print(
        f"{results['gpu']}, torch {results['torch']}. A copy moves {results['ceiling_tb_per_s']:.2f} TB/s. "
        "A ratio is the peer's time over ours."
    )
    for name, case in results["cases"].items():
        console.print(
            f"\n{name} beside {case['peer']}; best rate seen {case['ceiling_tflop_per_s']:.0f} TFLOP/s"
        )
        console.print(_table([row | {"size": _size(row["shape"])} for row in case["rows"]]))
        for row in case["rows"]:
            for who, failure in (("cutebuild", row["failure"]), (case["peer"], row["peer_failure"])):
                if failure:
                    console.print(f"Left out, {_size(row['shape'])}: {who}: {failure}")
        for title, key in (("Geometric means", "geometric_means"), ("Tuned", "tuned_geometric_means")):
            if case[key]:
                console.print(
                    f"{title}: {', '.join(f'{group} {mean:.3f}' for group, mean in case[key].items())}"
                )
    if quantize := results.get("quantize"):
        console.print(
            f"\nquantize, {_size(quantize['shape'])} of bf16, beside a copy", _table(quantize["rows"])
        )
        for row in quantize["rows"]:
            if row["failure"]:
                console.print(f"WRONG, {row['format']}: {row['failure']}")
    if host := results.get("host_us"):
        console.print(
            f"\nHost time for a call: {', '.join(f'{name} {us:.1f} µs' for name, us in host.items())}"
        )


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

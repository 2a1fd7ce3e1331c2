"""The benchmark's results as tables."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_COLUMNS = {
    "us": ("µs", "{:.1f}"),
    "peer_us": ("peer µs", "{:.1f}"),
    "ratio": ("ratio", "{:.3f}"),
    "tflop_per_s": ("TFLOP/s", "{:.0f}"),
    "tb_per_s": ("TB/s", "{:.2f}"),
    "share_of_ceiling": ("of ceiling", "{:.0%}"),
}


def show(results: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, width=120)
    console.print(
        f"{results['gpu']}, torch {results['torch']}. A copy moves {results['ceiling_tb_per_s']:.2f} TB/s. "
        "A ratio is the peer's time over ours."
    )
    for name, case in results["cases"].items():
        console.print(
            f"\n{name} beside {case['peer']}; best rate seen {case['ceiling_tflop_per_s']:.0f} TFLOP/s"
        )
        console.print(_table(case["rows"]))
        for row in case["rows"]:
            for who, failure in (("cutebuild", row["failure"]), (case["peer"], row["peer_failure"])):
                if failure:
                    console.print(f"Left out, {_shape(row)}: {who}: {failure}")
        means = ", ".join(f"{group} {mean:.3f}" for group, mean in case["geometric_means"].items())
        console.print(f"Geometric means: {means or 'none'}")
    if host := results.get("host_us"):
        console.print(f"\nHost time for a call: {host['ours']:.1f} µs; torch.mm {host['torch.mm']:.1f} µs")


def _shape(row: dict[str, Any]) -> str:
    return "×".join(map(str, row["shape"]))


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table("group", "shape", "kernel", box=box.MARKDOWN, show_edge=False)
    for heading, _ in _COLUMNS.values():
        table.add_column(heading, justify="right")
    for row in rows:
        figures = ("" if row[key] is None else form.format(row[key]) for key, (_, form) in _COLUMNS.items())
        table.add_row(row["group"], _shape(row), row["kernel"], *figures)
    return table

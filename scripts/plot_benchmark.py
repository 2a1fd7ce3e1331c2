"""Draw a benchmark's ratios: `cutebuild bench --json | python scripts/plot_benchmark.py plot.svg`."""

import argparse
import json
import sys
from pathlib import Path

from matplotlib import pyplot

CASES = {
    "bf16": "bf16",
    "bf16_dx": "g @ w",
    "bf16_dw": "g.T @ x",
    "gelu": "bias + GELU",
    "swiglu": "SwiGLU",
    "fp8": "FP8, one scale",
    "fp8_rows": "FP8, row scales",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output, report = parser.parse_args().output, json.load(sys.stdin)
    cases = {title: report["cases"][name] for name, title in CASES.items() if name in report["cases"]}
    pyplot.rcParams.update({"font.size": 9, "svg.fonttype": "none"})
    figure, plots = pyplot.subplots(
        1, len(cases), figsize=(14, 5.2), sharey=True, squeeze=False, layout="constrained"
    )
    for plot, (title, case) in zip(plots[0], cases.items(), strict=True):
        rows = [row for row in case["rows"] if row["ratio"]]
        gains = [row["ratio"] - 1 for row in rows]
        shapes = ["×".join(map(str, row["shape"])) for row in rows]
        plot.barh(shapes, gains, left=1, color=["#2a7f62" if gain >= 0 else "#b5483a" for gain in gains])
        plot.axvline(1, color="black", linewidth=0.8)
        plot.set(title=f"{title}: {case['geometric_means']['all']:.2f}", xlim=(0.65, 1.1 + max(gains)))
        plot.spines[["top", "right"]].set_visible(False)
    plots[0][0].invert_yaxis()
    figure.supxlabel(f"The rival's time over cutebuild's, untuned, on an {report['gpu']}", fontsize=9)
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main()

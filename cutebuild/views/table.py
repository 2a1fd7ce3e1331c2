"""`explore`: the legal space as a table."""

from __future__ import annotations

from itertools import product
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Unpack

from cutebuild.schedules.heuristics import cost
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import parse
from cutebuild.schedules.select import select
from cutebuild.schedules.space import completions
from cutebuild.spec.plan import KEYWORDS
from cutebuild.spec.request import ExploreKeywords, takes_request

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_COMBINATIONS = 4096
USUAL_PROBLEM = (4096, 4096, 4096)
_EXTENTS = ("tile", "cluster", "fallback_cluster", "problem")
_LEADING = ("estimated_us", "tile", "cluster", "stages", "arch", "a", "b")
_FACTS = ("mainloop", "smem_bytes", "tmem_columns")


def _choices(keyword: str, value: Any) -> list[Any]:
    if not isinstance(value, list | range | set):
        return [value]
    if isinstance(value, range) and len(value) > MOST_COMBINATIONS:
        raise ValueError(f"{keyword} has {len(value):,} values, and the limit is {MOST_COMBINATIONS:,}")
    is_one = keyword in _EXTENTS and value and all(hasattr(each, "__index__") for each in value)
    return [value] if is_one else list(value)


@takes_request
def explore(**request: Unpack[ExploreKeywords]) -> DataFrame:
    """Every legal completion of a request, one a row, the fastest by the cost model's estimate first.

    Unless they are given, `arch`, the schedule, the store, the tile and the cluster run over a grid. A
    keyword given as a list runs over its values. The keyword columns of a row are a request, and those in
    which the rows differ come first.
    `estimated_us` is a model's figure for `problem`, by default 4096³, and never a measurement.
    """
    import pandas

    choices = {keyword: _choices(keyword, value) for keyword, value in request.items()}
    if (count := prod(map(len, choices.values()))) > MOST_COMBINATIONS:
        raise ValueError(f"these lists make {count:,} requests, and the limit is {MOST_COMBINATIONS:,}")
    rows, columns = [], (*KEYWORDS, *_FACTS)
    row_of = attrgetter(*columns)
    for values in product(*choices.values()):
        given: dict[str, Any] = dict(zip(choices, values, strict=True))
        report = Report()
        problem = parse(given, report).problem or USUAL_PROBLEM
        if any(violation.rule != "no_kernel" for violation in report.violations):
            select(**given)  # a misspelling is an error, not an empty space
        plans = [*completions(given | {"problem": problem})]
        rows += [(*row_of(x), us) for x, us in zip(plans, cost.estimates(plans, problem), strict=True)]
    rows.sort(key=lambda row: row[-1])
    table = pandas.DataFrame(rows, columns=[*columns, "estimated_us"], dtype=object)  # None stays None
    numbers = ("stages", "split_k", "smem_bytes", "tmem_columns", *(f"align_{x}" for x in "abcd"))
    same = {name for name in columns if table[name].nunique(dropna=False) < 2}
    order = sorted(dict.fromkeys((*_LEADING, *columns)), key=same.__contains__)
    return table.astype({**dict.fromkeys(numbers, int), "estimated_us": float})[order]

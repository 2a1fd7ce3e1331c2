"""What the cost model's terms leave out on an H100: a factor, from a small network that reads those terms.

`scripts/fit_cost_model.py` fits it to timings of random products. Each fit orders near ties in its own way,
so dense 16-bit products have one fit and all others another, and new timings need replace only their own.
"""

from __future__ import annotations

import zlib
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from cutebuild.schedules.heuristics.cost import Numbers, Profile

LAYERS = 3
FITS = {name: files(__package__) / f"correction_{name}.npz" for name in ("dense", "others")}
# The network errs most on kernels that it has not seen, and a choice among many finds its hopeful errors.
_UNTIMED = 1.025
_FEW_ROWS = 16
_LEAST_TIMED = 512 * 512  # elements in the largest of A, B and D


def features(x: Profile, terms: dict[str, Numbers]) -> np.ndarray:
    """One array of them for each tiling and problem, along the last axis."""
    sizes = [terms[name] for name in ("total", "m", "n", "k", "along_m", "along_n", "waves", "stages_run")]
    sizes += x.rows, x.columns, x.stage_k, x.stages, x.down, x.across, x.split, x.a_bytes, x.b_bytes
    lines_of_d: Numbers = np.where(x.swapped, terms["m"], terms["n"])
    sizes += (np.minimum(n & -n, 64) for n in (x.columns.astype(int), lines_of_d.astype(int)))  # alignments
    found = [*map(np.log, sizes), *(value for name, value in terms.items() if name.startswith("in_"))]
    found += (terms[name] for name in ("last_wave", "occupancy", "a_requests", "b_requests"))
    for name in ("spare_rows", "spare_columns"):
        found += np.minimum(terms[name], 2), terms[name] > 0
    found += terms["waves"] == 1, x.rows == 64, x.rows == 192, x.down * x.across * x.split > 1
    found += x.groups, x.swapped, x.a_k_major, x.b_k_major, x.swizzle, x.d_bytes, x.arithmetic
    found += x.groups_m, x.groups_n, x.promotes, x.has_scales, x.sparse, x.converts, x.by_warp, x.is_deep
    table = np.empty((len(found), *terms["total"].shape), np.float32)
    for row, values in zip(table, found, strict=True):
        row[...] = values
    return np.moveaxis(table, 0, -1)


def identities(x: Profile) -> np.ndarray:
    """A number for each tiling of a stack, which tells it from any other and from that of other types."""
    shape = x.swapped, x.rows, x.columns, x.stage_k, x.groups, x.down, x.across, x.split, x.by_warp
    operands = x.a_bytes, x.b_bytes, x.a_k_major, x.b_k_major, x.promotes, x.converts, x.groups_m + x.groups_n
    table = np.hstack([*shape, *operands, x.d_bytes, x.arithmetic, x.is_deep]).astype("<f4")
    return np.array([zlib.crc32(row.tobytes()) for row in table], np.uint32)


def applies(x: Profile, *problem: Numbers) -> Numbers:
    """The terms alone rank the products that are unlike any timed one.

    None was small. None had an epilogue with tensors, and with few rows, what a wider tile adds to one is
    most of what tells tilings apart.
    """
    m, n, k, _ = problem
    is_small = np.maximum(m * n, np.maximum(m, n) * k) < _LEAST_TIMED
    return np.logical_not(is_small + x.has_tensors * (m <= _FEW_ROWS))


def handicaps(x: Profile) -> np.ndarray:
    """By how much a ranking should distrust the estimate for each."""
    is_untimed, each = np.zeros(x.rows.shape), identities(x)
    for rows, weights in _fits(x):
        is_untimed[rows, 0] = np.isin(each[rows], weights["timed"], invert=True)
    return _UNTIMED ** (x.is_corrected * is_untimed)


def _fits(x: Profile) -> list[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Each fit that a stack needs, with a mask of its rows."""
    is_plain = x.groups_m + x.groups_n + x.groups_k + x.has_tensors == 0
    is_dense = ((x.a_bytes == 2) & (x.b_bytes == 2) & is_plain)[:, 0]
    served = zip(FITS, (is_dense, ~is_dense), strict=True)
    return [(rows, _weights(name)) for name, rows in served if rows.any()]


@cache
def _weights(name: str) -> dict[str, np.ndarray]:
    with FITS[name].open("rb") as file:
        return dict(np.load(file))


def logarithms(values: np.ndarray, weights: dict[str, np.ndarray]) -> np.ndarray:
    """Of the factor for each row of features, which are held to the range that it was fitted on."""
    values = values.clip(weights["least"], weights["most"])
    for layer in range(LAYERS):
        values = (np.maximum(values, 0) if layer else values) @ weights[f"w{layer}"] + weights[f"b{layer}"]
    return values[:, 0]


def factors(x: Profile, terms: dict[str, Numbers]) -> np.ndarray:
    values, found = features(x, terms), np.zeros(terms["total"].shape)
    problems, width = values.shape[1:]
    for rows, weights in _fits(x):
        found[rows] = logarithms(values[rows].reshape(-1, width), weights).reshape(-1, problems)
    return np.exp(x.is_corrected * found)

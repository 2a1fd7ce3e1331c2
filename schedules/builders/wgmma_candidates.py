"""The ways to tile a product with wgmma that are worth trying.

Those for a known size were thinned from a whole grid, for a loss of under 0.5% by the cost model.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import product, starmap

from cutebuild.schedules.builders.warp import MIXED_INPUT_TILES
from cutebuild.schedules.heuristics.candidates import Candidate

ALONE, ALONG_M, ALONG_N = (1, 1), (2, 1), (1, 2)
_EITHER_WAY = (False, True)


def _grid(
    rows: int,
    columns: Iterable[int],
    clusters: Iterable[tuple[int, int]] = (ALONE,),
    groups: int = 1,
    splits: Iterable[int] = (1,),
    swaps: Iterable[bool] = (False,),
) -> Iterator[Candidate]:
    return starmap(Candidate, product([rows], columns, [groups], clusters, splits, swaps))


ANY_SIZE = (
    *(
        Candidate(128, n, groups, cluster)
        for n, groups in ((256, 1), (192, 1), (128, 2), (192, 2), (224, 1), (160, 1), (128, 1))
        for cluster in (ALONG_M, ALONE, ALONG_N)
    ),
    *(x for rows in (192, 256) for x in _grid(rows, [128], (ALONE, ALONG_N))),
    *_grid(128, (96, 64, 32)),
    *_grid(64, (256, 192, 128, 96, 64, 48, 32, 16)),
    *_grid(128, [64], groups=2),
    *_grid(64, (256, 128, 64, 32), groups=2),
)
KNOWN_SIZE = (
    *ANY_SIZE,
    # Fine steps along N, or along M if A and B are swapped, so that some tile fills the last wave.
    *_grid(128, range(96, 257, 16), (ALONE, ALONG_M, (4, 1)), swaps=_EITHER_WAY),
    *_grid(128, range(96, 225, 32), [(2, 2)], swaps=_EITHER_WAY),
    *_grid(128, (96, 112, 144), (ALONG_N, (1, 4), (2, 2)), swaps=[True]),
    *_grid(128, (112, 128, 144, 160, 176, 192, 208), (ALONE, ALONG_M), groups=2, swaps=_EITHER_WAY),
    *_grid(192, range(80, 193, 16), (ALONE, ALONG_N), swaps=_EITHER_WAY),
    *_grid(192, (160, 192), [ALONG_M]),
    *_grid(192, (96, 128), [ALONG_N], groups=2, swaps=_EITHER_WAY),
    *_grid(256, (96, 112, 144, 160, 176, 192), (ALONE, ALONG_M, ALONG_N), swaps=[True]),
    *_grid(256, (72, 88, 104, 120, 136), (ALONE, ALONG_M, ALONG_N), swaps=[True]),
    *_grid(128, (72, 88, 104, 120, 136, 152, 168, 200), swaps=[True]),
    *_grid(256, (160, 192), (ALONG_M, ALONG_N)),
    *_grid(64, (192, 256), groups=2, swaps=_EITHER_WAY),
    # For less than a wave of those.
    *_grid(64, (48, 64, 80, 96, 128, 160, 192), (ALONE, (4, 1), (4, 2)), swaps=_EITHER_WAY),
    *_grid(64, (32, 48, 64, 96, 128), (ALONE, ALONG_M), splits=[2], swaps=_EITHER_WAY),
    *_grid(128, (64, 80, 96, 112, 128, 144), (ALONE, ALONG_N), splits=[2], swaps=[True]),
    *_grid(128, (64, 96, 128), (ALONE, ALONG_M), splits=[2]),
    *_grid(128, (80, 112, 144), splits=[3], swaps=[True]),
    *_grid(128, (64, 128), splits=(3, 4)),
    *_grid(64, (64, 32), splits=(4, 8)),
    # For few rows.
    *_grid(64, (8, 16, 32), splits=(1, 2, 3, 4), swaps=[True]),
    *_grid(64, (16, 32), [ALONG_M], splits=[2], swaps=[True]),
    *(
        x
        for rows, n in ((64, 16), (64, 32), (128, 32))
        for x in _grid(rows, [n], (ALONE, (4, 1)), swaps=[True])
    ),
    *(Candidate(m, 64, split_k=k, mma="warp") for m in (16, 32) for k in (2, 1)),  # in place of a swap
)
# Where K is long, a fourth or fifth stage hides more of memory's latency than the epilogue's buffers save.
DEEP = tuple(
    x._replace(is_deep=True)
    for x in (
        *_grid(128, (192, 208), (ALONE, ALONG_M), swaps=_EITHER_WAY),
        *_grid(128, [192], (ALONG_N, (4, 1))),
        *_grid(128, [200], (ALONE, ALONG_M), swaps=[True]),
        *_grid(192, (128, 144), (ALONE, ALONG_N), swaps=_EITHER_WAY),
        *_grid(256, range(136, 185, 8), (ALONE, ALONG_N), swaps=[True]),
        *_grid(256, (144, 160, 176), (ALONE, ALONG_N)),
        *_grid(256, (144, 160, 176), [ALONG_M], swaps=_EITHER_WAY),
        *_grid(320, [128], (ALONE, ALONG_M), swaps=[True]),
    )
)
WARP_MMA = tuple(x._replace(split_k=k, mma="warp") for x in MIXED_INPUT_TILES[1:] for k in (1, 2, 4))
CONVERTED_IN_SMEM = (
    *(Candidate(m, n) for m, n in ((256, 128), (128, 192), (128, 128), (128, 64))),
    *(Candidate(m, 128, 2) for m in (128, 64)),
    *_grid(64, (128, 64)),
    *_grid(128, [128], splits=(2, 4)),
    *WARP_MMA,
)
CONVERTED_IN_REGISTERS = (  # with the weights as A
    *_grid(128, (256, 224, 208, 192, 160, 96)),
    *_grid(128, (256, 192), splits=(2, 3)),
    *_grid(192, [96]),
    *(x for rows in (192, 128, 64) for x in _grid(rows, (128, 64, 32, 16, 8), splits=(1, 2, 3, 4))),
    *_grid(256, (128, 96)),
    *_grid(256, (64, 32, 16, 8), splits=(1, 2, 4)),
    *_grid(64, (128, 64), groups=2),
)

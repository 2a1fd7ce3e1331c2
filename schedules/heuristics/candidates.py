"""The tilings that are worth considering for each MMA. They are families, and know of no problem."""

from __future__ import annotations

from typing import NamedTuple


class Candidate(NamedTuple):
    rows: int
    columns: int
    members: int = 1  # consumer warp groups, or for tcgen05 CTAs to an MMA
    cluster: tuple[int, int] = (1, 1)  # of MMAs
    split_k: int = 1  # in the cluster
    swap_ab: bool = False
    mma: str | None = None


_ALONG_M, _ALONG_N = (2, 1), (1, 2)
_FEW_ROWS = (16, 32, 64)

# Each list is in the order that suits a large problem.
CANDIDATES = {
    "wgmma": [
        *(
            Candidate(m, n, consumer_groups, cluster)
            for m, n, consumer_groups in (
                (128, 256, 1),
                (128, 192, 1),
                (128, 128, 2),
                (128, 192, 2),
                (128, 224, 1),
                (128, 160, 1),
                (128, 128, 1),
            )
            for cluster in (_ALONG_M, (1, 1), _ALONG_N)
        ),
        *(Candidate(m, n, 1, cluster) for m, n in ((192, 128), (256, 128)) for cluster in ((1, 1), _ALONG_N)),
        *(Candidate(192, 192, 1, cluster) for cluster in (_ALONG_N, _ALONG_M)),
        *(Candidate(128, n, 2) for n in (208, 160)),
        *(Candidate(128, n) for n in (208, 176, 144, 112, 96, 80, 64, 32)),
        Candidate(128, 64, 1, _ALONG_M),
        *(Candidate(128, n, 1, (2, 2)) for n in (256, 192, 128)),  # for lines that are costly to ask for
        *(Candidate(64, n) for n in (256, 192, 128, 96, 64, 48, 32, 16)),
        *(Candidate(64, n, 1, _ALONG_M) for n in (128, 64)),
        *(Candidate(m, n, 2) for m, n in ((128, 64), (64, 256), (64, 128), (64, 64), (64, 32))),
        *(Candidate(128, n, split_k=2) for n in (192, 128, 96, 64)),
        *(Candidate(64, n, split_k=2) for n in (128, 64)),
        *(
            Candidate(m, n, split_k=k)
            for m, n, k in ((128, 128, 3), (128, 128, 4), (128, 64, 4), (64, 64, 4))
        ),
        *(Candidate(m, n, 1, _ALONG_M, 2) for m, n in ((128, 128), (128, 96), (64, 128))),
        Candidate(128, 128, 1, _ALONG_N, 2),
        *(Candidate(64, n, split_k=k, swap_ab=True) for n in _FEW_ROWS for k in (2, 1, 4)),
        *(Candidate(128, n, split_k=k, swap_ab=True) for n, k in ((96, 2), (160, 1), (160, 2))),
        *(Candidate(m, 64, split_k=k, mma="warp") for m in (16, 32) for k in (2, 1)),  # in place of a swap
    ],
    "warp": [
        *(
            Candidate(m, n, consumer_groups)
            for m, n in ((128, 128), (128, 64), (64, 128), (64, 64))
            for consumer_groups in (1, 2)
        ),
        *(
            Candidate(m, n, consumer_groups)
            for m in (32, 16)
            for n in (128, 64, 32)
            for consumer_groups in (1, 2)
        ),
        *(Candidate(m, 128, split_k=k) for m in (128, 64) for k in (2, 3, 5)),
    ],
    "tcgen05": [
        *(Candidate(128 * ctas, n, ctas) for n in (256, 192, 128, 64, 32) for ctas in (2, 1)),
        *(Candidate(64 * ctas, n, ctas) for n in (256, 128, 64, 32) for ctas in (2, 1)),
        *(Candidate(128 * ctas, n, ctas, split_k=2) for n in (128, 64) for ctas in (2, 1)),
        *(Candidate(128, n, split_k=k, swap_ab=True) for n in _FEW_ROWS for k in (2, 1, 4)),
    ],
}

# Where weights are converted. With few rows that sets the pace, and warp MMA does it with the least traffic.
_CONVERTER_WARPS = [
    *(
        Candidate(m, n)
        for m, n in ((128, 128), (64, 128), (32, 256), (32, 128), (16, 256), (16, 128), (16, 64))
    ),
    *(Candidate(m, n, swap_ab=True) for m in (256, 128) for n in (32, 16, 8)),
]
CANDIDATES |= {
    "converting warp": [*_CONVERTER_WARPS, Candidate(64, 64, 2), Candidate(16, 128, 2)],
    "converting wgmma": [
        *(Candidate(m, n) for m, n in ((256, 128), (128, 192), (128, 128), (128, 64))),
        *(Candidate(m, 128, 2) for m in (128, 64)),
        *(Candidate(64, n) for n in (128, 64)),
        *(Candidate(128, 128, split_k=k) for k in (2, 4)),
        *(x._replace(split_k=k, mma="warp") for x in _CONVERTER_WARPS[1:] for k in (1, 2, 4)),
    ],
    "converting tcgen05": CANDIDATES["tcgen05"],
}

# The few that serve every M past the last rung of `heuristic`'s ladder: (rows, columns, members).
LARGE = {
    "wgmma": [(128, 256, 1), (128, 192, 2), (128, 224, 1), (128, 160, 1), (128, 128, 2)],
    "promoting wgmma": [(128, 256, 1), (192, 128, 1), (128, 192, 1), (128, 224, 1), (128, 128, 1)],
    "sparse wgmma": [(256, 128, 1), (128, 256, 1), (192, 128, 1), (128, 192, 1), (128, 128, 1)],
    "converting wgmma": [(256, 128, 1), (128, 192, 1), (128, 128, 1)],
    "warp": [(128, 128, 1), (128, 64, 2), (64, 128, 2), (64, 64, 2), (128, 64, 1)],
    "tcgen05": [(256, 256, 2), (256, 192, 2), (256, 128, 2), (128, 256, 1), (128, 128, 1)],
}

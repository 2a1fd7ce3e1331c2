"""The benchmark's shapes: the listed ones, in groups, and drawn ones."""

from __future__ import annotations

import random

Shape = tuple[int, ...]  # a layer's tokens, N and K; for experts, their number and then the same

_WEIGHTS = ((28672, 4096), (4096, 14336), (6144, 4096))
GROUPS: dict[str, list[Shape]] = {
    "square": [(size, size, size) for size in (1024, 2048, 4096, 8192)],
    "prefill": [(4096, 28672, 4096), (4096, 4096, 14336), (2048, 6144, 4096)],
    "mid": [(512, 7168, 2048), (256, 4096, 7168), (128, 4096, 7168)],
    "decode": [(64, 6144, 4096), (16, 4096, 14336), (16, 28672, 4096), (1, 28672, 4096)],
    "ragged": [(1000, 2992, 2000), (3000, 5008, 1040)],
    "awkward": [
        (777, 4608, 3584),
        (6000, 1152, 4304),
        (4096, 3072, 768),
        (2000, 5120, 3584),
        (128, 128, 65536),
    ],
    "deepseek": [
        (m, *each) for m in (64, 4096) for each in ((2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048))
    ],
    "weights": [(m, *each) for m in (1, 16, 32, 64, 128, 256, 1024) for each in _WEIGHTS],
    "experts": [
        (8, 8192, 14336, 4096),
        (32, 4096, 4096, 7168),
        (128, 32768, 1536, 2048),
        (128, 512, 1536, 2048),
    ],
    "even_experts": [(8, 32768, 4096, 7168), (8, 32768, 7168, 2048), (32, 8192, 4096, 7168)],
}
DENSE = ("square", "prefill", "mid", "decode", "ragged")
DRAWN = 20  # for each case


def drawn_shapes(seed: object) -> list[Shape]:
    """Log-uniform, as models have them: any number of tokens, and N and K in multiples of 16 or 64.

    A quarter have at most 128 tokens.
    """
    generator = random.Random(str(seed))

    def extent(least: int, most: int, step: int) -> int:
        return step * round(least * (most / least) ** generator.random() / step)

    def features() -> int:
        return extent(1024, 16384, generator.choice((16, 64)))

    return [(extent(*((128, 16384) if i % 4 else (1, 128)), 1), features(), features()) for i in range(DRAWN)]

"""What the machine needs to know about a launch."""

from dataclasses import dataclass

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    grid: Dim3
    block: Dim3
    parameters: tuple[bytes, ...]  # one for each of the PTX's; a short one is filled up with zeros
    smem_bytes: int = 0  # dynamic
    cluster: Dim3 = (1, 1, 1)
    preferred_cluster: Dim3 | None = None
    overlaps_previous: bool = False  # programmatic dependent launch
    registers: int | None = None  # of a thread at launch, if known

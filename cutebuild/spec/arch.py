"""The chips, each as a row of what it can do."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Flag, auto


class Capability(Flag):
    TMA = auto()
    CLUSTERS = auto()
    CLUSTER_LAUNCH_CONTROL = auto()
    WARP_MMA = auto()
    WGMMA = auto()
    TCGEN05 = auto()


@dataclass(frozen=True)
class Chip:
    name: str
    capabilities: Capability
    mmas: tuple[str, ...]  # its tensor-core instructions that cutebuild has a mainloop for, the fastest first
    smem_bytes: int  # the most that one CTA can have
    max_cluster: int

    @property
    def target(self) -> str:
        return f"sm_{self.name[2:]}a"

    @property
    def is_blackwell(self) -> bool:
        return self.name != "sm90"


_HOPPER = Capability.TMA | Capability.CLUSTERS | Capability.WARP_MMA | Capability.WGMMA
_SM100 = Capability.TMA | Capability.CLUSTERS | Capability.CLUSTER_LAUNCH_CONTROL | Capability.TCGEN05
_SM120 = Capability.TMA | Capability.CLUSTER_LAUNCH_CONTROL | Capability.WARP_MMA

CHIPS = {
    chip.name: chip
    for chip in (
        Chip("sm90", _HOPPER, ("wgmma", "warp"), 232_448, 16),
        Chip("sm100", _SM100, ("tcgen05",), 232_448, 16),
        Chip("sm103", _SM100, ("tcgen05",), 232_448, 16),
        Chip("sm120", _SM120, ("warp",), 101_376, 1),
        Chip("sm121", _SM120, ("warp",), 101_376, 1),
    )
}

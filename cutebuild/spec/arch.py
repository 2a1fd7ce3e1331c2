"""The chips, each as a row of what it can do. The rest of cutebuild asks for a capability, never a name."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import NamedTuple


class Capability(Flag):
    TMA = auto()
    CLUSTERS = auto()
    CLUSTER_LAUNCH_CONTROL = auto()
    SM90_INSTRUCTIONS = auto()  # stmatrix, setmaxnreg, elect, try_wait, griddepcontrol, bf16's add and mul
    WARP_MMA = auto()
    WGMMA = auto()
    TCGEN05 = auto()
    FALLBACK_CLUSTERS = auto()  # one launch may have clusters of two sizes
    INT8 = auto()
    FP8 = auto()  # the MMAs, and the conversions
    SHORT_FP8_SUMS = auto()  # its warp MMA keeps fewer bits of an FP8 sum than f32 has
    FP4 = auto()  # and FP6: the MMAs, and the conversions to them
    FIXED_POINT = auto()  # the conversion from s2f6, which no family target has
    FP4_K96 = auto()
    DOUBLE_K = auto()  # tcgen05 takes 64 bytes of each row of FP8 or packed FP4
    SCALED_ACCUMULATOR = auto()  # tcgen05 can scale its accumulator by a power of two before it adds
    BLOCK_SCALING = auto()
    SPARSE_FP4 = auto()  # packed, as 4:8 in pairs
    SPARSE_FP4_2_4 = auto()  # packed, as 2:4 in place of that
    SPARSE_FP8_IN_F16 = auto()  # its sparse warp MMA can sum FP8 in f16
    TMA_OVERREAD = auto()  # some drivers' tensor maps touch memory past a small tensor's end


_MMAS = {"tcgen05": Capability.TCGEN05, "wgmma": Capability.WGMMA, "warp": Capability.WARP_MMA}


class Board(NamedTuple):
    """A chip's flagship board, for the cost model. Rates are per clock. Only the H100's L2 was measured."""

    sms: int
    clustered_sms: int  # those that clusters of three or more CTAs can use: none spans two GPCs
    megahertz: int  # under load
    mma: int  # one SM's multiply-adds with its fastest MMA, times the bytes of an element
    dram: int  # bytes
    l2: int  # bytes that all SMs together can ask for, counting those that neighbours' requests share
    f32_sums: int = 1  # how many times as long an unscaled MMA takes if it sums in f32
    slower_mma: int = 1  # and how many times as long the chip's second MMA takes
    is_timed: bool = False  # whether the cost model's correction was fitted to it

    def resident(self, ctas: int) -> int:
        """How many clusters of this size run at once."""
        return max(1, (self.sms if ctas < 3 else self.clustered_sms) // ctas)


@dataclass(frozen=True)
class Chip:
    name: str
    target: str  # the compiler's name for it
    capabilities: Capability
    smem_bytes: int  # the most that one CTA can have
    board: Board
    tmem_columns: int = 512

    def has(self, needs: Capability) -> bool:
        return needs in self.capabilities

    @cached_property
    def mmas(self) -> tuple[str, ...]:
        """Its MMA families, the fastest first."""
        return tuple(name for name, needs in _MMAS.items() if self.has(needs))

    @cached_property
    def max_cluster(self) -> int:
        return 16 if self.has(Capability.CLUSTERS) else 1


_C = Capability
_AMPERE = _C.WARP_MMA | _C.INT8
_ADA = _AMPERE | _C.FP8 | _C.SHORT_FP8_SUMS
_SINCE_HOPPER = _C.TMA | _C.SM90_INSTRUCTIONS | _C.FP8
_HOPPER = _SINCE_HOPPER | _AMPERE | _C.CLUSTERS | _C.WGMMA
_BLACKWELL = _SINCE_HOPPER | _C.TMA_OVERREAD | _C.CLUSTER_LAUNCH_CONTROL | _C.FP4 | _C.BLOCK_SCALING
_SM110 = _BLACKWELL | _C.CLUSTERS | _C.FALLBACK_CLUSTERS | _C.TCGEN05
_SM100 = _SM110 | _C.SCALED_ACCUMULATOR
_SM120 = _BLACKWELL | _C.WARP_MMA | _C.INT8 | _C.SPARSE_FP8_IN_F16
_NO_FAMILY = _C.SPARSE_FP4 | _C.FIXED_POINT  # each Blackwell chip has these, and its family's target does not
_SM107 = _SM100 | _C.DOUBLE_K | _NO_FAMILY | _C.SPARSE_FP4_2_4
_B200, _RTX_5090 = (
    Board(148, 132, 1700, 8192, 4300, 24000),
    Board(170, 170, 2400, 1024, 690, 2600, f32_sums=2),
)
_H100 = Board(132, 120, 1700, 4096, 1860, 16000, slower_mma=2, is_timed=True)

CHIPS = {
    chip.name: chip
    for chip in (
        Chip("sm90", "sm_90a", _HOPPER, 232_448, _H100),
        Chip("sm100", "sm_100a", _SM100 | _NO_FAMILY | _C.INT8, 232_448, _B200),
        Chip("sm103", "sm_103a", _SM100 | _NO_FAMILY | _C.FP4_K96, 232_448, _B200),
        Chip("sm107", "sm_107a", _SM107, 334_848, Board(212, 192, 2300, 8192, 8500, 34000), tmem_columns=576),
        Chip(
            "sm110",
            "sm_110a",
            _SM110 | _NO_FAMILY | _C.INT8,
            232_448,
            Board(20, 20, 1575, 8192, 173, 1300),
        ),
        Chip("sm120", "sm_120a", _SM120 | _NO_FAMILY, 101_376, _RTX_5090),
        Chip("sm121", "sm_121a", _SM120 | _NO_FAMILY, 101_376, Board(48, 48, 2400, 1024, 105, 700)),
        Chip("sm80", "sm_80", _AMPERE, 166_912, Board(108, 108, 1410, 2048, 1446, 5120)),
        Chip("sm86", "sm_86", _AMPERE, 101_376, Board(82, 82, 1700, 1024, 550, 1500, f32_sums=2)),
        Chip("sm89", "sm_89", _ADA, 101_376, Board(128, 128, 2520, 1024, 400, 2000, f32_sums=2)),
        # A family's row has what all its chips share, so one kernel serves them.
        Chip("sm100f", "sm_100f", _SM100, 232_448, _B200),
        Chip("sm120f", "sm_120f", _SM120, 101_376, _RTX_5090),
    )
}


def chip_of(target: str) -> Chip:
    return next(chip for chip in CHIPS.values() if chip.target == target)


def chips_with(needs: Capability) -> tuple[str, ...]:
    return tuple(name for name, chip in CHIPS.items() if chip.has(needs))


def suggested_chips(needs: Capability) -> list[str]:
    """The chips that a fix may offer: the first of each MMA family, and those with FP4 before the rest."""
    firsts: dict[tuple[str, ...], str] = {}
    for name in chips_with(needs):
        firsts.setdefault(CHIPS[name].mmas, name)
    return sorted(firsts.values(), key=lambda name: not CHIPS[name].has(Capability.FP4))

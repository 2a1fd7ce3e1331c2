"""A builder for each MMA family. The rest of the selection asks them, and compares no MMA's name."""

from cutebuild.schedules.builders.base import Builder
from cutebuild.schedules.builders.tcgen05 import TCGEN05
from cutebuild.schedules.builders.warp import WarpBuilder
from cutebuild.schedules.builders.wgmma import WGMMA

BUILDERS: dict[str, Builder] = {x.name: x for x in (TCGEN05, WGMMA, WarpBuilder())}

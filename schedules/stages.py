"""The stage budget: how many of the pipeline's stages fit in shared memory."""

from __future__ import annotations

from cutebuild import rules
from cutebuild.schedules.builders import BUILDERS, Builder
from cutebuild.spec import memory, widening
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.plan import Plan, amend

MIN_STAGES = 2


def stage_count(builder: Builder, capacity: int, carveout: int, loaded: int, converted: int) -> int:
    """The stages that fit beside `carveout`, if each has `loaded` bytes and a converted copy of `converted`.

    The cost model asks with estimates of these sizes, and `most_stages` with those of a plan's memory map.
    """
    if converted and (copies := builder.converted_stages):
        if (stages := rules.compute_stage_count(capacity, carveout + copies * converted, loaded)) >= copies:
            return stages
    return rules.compute_stage_count(capacity, carveout, loaded + converted)


def most_stages(plan: Plan) -> int:
    """The most stages that fit beside the plan's staging buffers."""
    builder, capacity = BUILDERS[plan.mma], CHIPS[plan.arch].smem_bytes
    one = memory.smem_map(amend(plan, stages=1))
    # Converted copies with a pipeline of their own are no part of the map's stage.
    tiles = [widening.converted_tile(plan, x) for x in "ab" if builder.converted_stages]
    converted = sum(tile.bytes for tile in tiles if tile)
    fixed = sum(each.size for each in one.regions.values()) - one.stage_bytes - converted
    carveout = rules.compute_carveout_from_epi(fixed, 0)
    stages = stage_count(builder, capacity, carveout, one.stage_bytes, converted)
    while stages and memory.smem_map(amend(plan, stages=stages)).total > capacity:
        stages -= 1  # the padding between regions
    return stages

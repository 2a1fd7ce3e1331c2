"""The rules between parts: that the chip has what each needs, and that a request's own fit beside ours."""

from __future__ import annotations

import keyword
from collections import Counter
from collections.abc import Iterator

from cutebuild.schedules.epilogues import PLAIN_TYPES, is_taken
from cutebuild.schedules.report import Report, one_of
from cutebuild.spec import abi, geometry
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.parts.base import SWIZZLE_ALIGNMENT, Derived, Number, Part
from cutebuild.spec.parts.choose import built_in, parts_of, roles_of
from cutebuild.spec.parts.loaders import TmaLoader
from cutebuild.spec.parts.reductions import NO_ALL_REDUCE
from cutebuild.spec.parts.stored import StoredPart
from cutebuild.spec.plan import Plan, amend

_MOST_PRODUCER_WARPS = 4  # one warpgroup, which gives its registers to the consumers


def check_needs(plan: Plan, report: Report) -> None:
    chip = CHIPS[plan.arch]
    for part in parts_of(plan).present():
        if part.needs not in chip.capabilities and part.kind != "mma":  # an MMA is refused with the others
            lacks = ", ".join(str(each.name) for each in part.needs if each not in chip.capabilities)
            able = [{"arch": name} for name, other in CHIPS.items() if part.needs in other.capabilities]
            message = f"the {part.kind} {part.name} needs the capability {lacks}, which {chip.name} lacks"
            without = NO_ALL_REDUCE if part.kind == "all_reduce" else {part.kind: None}
            report.refuse(f"{part.kind}_arch", message, without, *able[:1])


def check(plan: Plan, report: Report) -> None:
    """The plan has its tile, its warps and its stages."""
    for part in plan.own_parts:
        for violation in part.check(plan):
            report.refuse(violation.rule, violation.message, *map(dict, violation.repairs), {part.kind: None})
        for fault in (*_misfits(plan, part), *_bad_buffers(plan, part), *_bad_arguments(plan, part)):
            report.refuse("own_part", f"the {part.kind} {part.name} {fault}", {part.kind: None})


def _misfits(plan: Plan, part: Part) -> Iterator[str]:
    ours, roles = getattr(built_in(plan), part.kind), roles_of(plan)
    base = next(each for each in type(part).__mro__ if each.__module__.startswith("cutebuild."))
    if part.kind == "mainloop" and "device" in vars(base) and base is not type(ours):
        yield f"is a {base.__name__}, and {plan.a} x {plan.b} with {plan.mma} needs a {ours.name}"
    if not isinstance(part, StoredPart) and not hasattr(part, "device"):
        yield "names no device class: set `device` to the class, or to 'module:Class'"
    if part.kind == "mainloop" and [role.count for role in roles[:1]] != [geometry.epilogue_warps(plan)]:
        yield f"must begin with a role of the {geometry.epilogue_warps(plan)} warps that hold the accumulator"
    if part.kind == "loader" and plan.cp_async and Capability.TMA in part.needs:
        yield f"loads by TMA, and with {plan.schedule} and this alignment the operands are for cp.async"
    if part.kind == "loader" and "load" not in (role.role for role in part.warps(plan)):
        yield "has no warps whose role is 'load'"
    if list(part.warps(plan)) != list(ours.warps(plan)):
        others = [role for role in roles[1:] if role not in built_in(plan).mainloop.warps(plan)]
        if len({role.role for role in roles}) < len(roles) or any(role.count < 1 for role in roles):
            yield (
                f"leaves the kernel with the roles {[x[:2] for x in roles]}: each needs warps and its own "
                "name"
            )
        elif (count := sum(role.count for role in others)) > _MOST_PRODUCER_WARPS:
            yield f"brings the warps outside the mainloop to {count}, and the limit is {_MOST_PRODUCER_WARPS}"


def _bad_buffers(plan: Plan, part: Part) -> Iterator[str]:
    names = Counter(each.name for other in parts_of(plan).present() for each in other.shared_memory(plan))
    own = list(part.shared_memory(plan))
    for name, size, alignment, _, count in own:
        if names[name] > 1 or name == "barriers":
            yield f"has a buffer {name!r}, whose name is taken: rename it"
        if size < 0 or count < 1 or not 0 < alignment <= SWIZZLE_ALIGNMENT or alignment & alignment - 1:
            yield (
                f"has {count} of a buffer {name!r} of {size} bytes, aligned to {alignment}: those must be "
                f"positive, and the alignment a power of two up to {SWIZZLE_ALIGNMENT}"
            )
    if part.kind == "loader":
        least = built_in(plan).loader if plan.widened else TmaLoader()
        for needed in least.shared_memory(plan):
            if needed not in own:
                yield f"lacks {needed}, which the MMA reads: include those of {least.name}.shared_memory"


def _bad_arguments(plan: Plan, part: Part) -> Iterator[str]:
    others = amend(plan, own_parts=tuple(other for other in plan.own_parts if other is not part))
    taken = {*abi.problem_arguments(others), "bias", "c"}
    for argument in part.arguments(plan):
        if isinstance(argument, Derived):
            continue
        name = argument.name
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
            yield f"has an argument {name!r:.40}, which is passed as a keyword: make it an ASCII identifier"
        elif name in taken or is_taken(name) or name.endswith("_length"):
            yield f"has an argument {name!r}, which is, or ends like, another of the kernel's: rename it"
        elif plan.group_by == "list":
            yield f"has an argument {name!r}, and with group_by='list' a part takes none"
        if isinstance(argument, Number):
            if argument.type not in ("i32", "i64", "f32"):
                yield f"has a number {name!r} of {argument.type!r}: its type is 'i32', 'i64' or 'f32'"
        elif argument.dtype not in PLAIN_TYPES or argument.along not in (None, "m", "n", "k"):
            yield (
                f"has {argument}: its dtype is {one_of(PLAIN_TYPES)}, and it runs along 'm', 'n', 'k' or None"
            )
        taken.add(name)

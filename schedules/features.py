"""The chip, and whether the tags and options have a kernel on it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from cutebuild.schedules import terms
from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.catalog import Tag
from cutebuild.schedules.report import ASKED, Report, one_of
from cutebuild.schedules.request import AUTO, EPILOGUE_AUTO, Request
from cutebuild.schedules.traits import counterpart, traits
from cutebuild.spec import local
from cutebuild.spec.arch import CHIPS, Capability, suggested_chips
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.parts.choose import GROUPS


def choose_arch(request: Request, report: Report) -> str:
    if request.arch:
        report.note("arch", request.arch, ASKED)
        return request.arch
    wanted, here = traits(request.schedule), local.probe()
    if here in wanted.chips:
        report.note("arch", here, "the local GPU")
        return str(here)
    if wanted.names_chip:
        report.note("arch", wanted.chips[0], "the chip that the schedule names")
        return wanted.chips[0]
    cause = (
        f"the local GPU is {here}, which cannot run {request.schedule}" if here else "there is no local GPU"
    )
    chips = suggested_chips(wanted.needs)
    chips.sort(key=lambda chip: request.mma not in (None, *CHIPS[chip].mmas))
    report.refuse(
        "arch_needed",
        f"{cause}, and the schedule names no one chip: give arch as {one_of(wanted.chips)}",
        *({"arch": chip} for chip in chips),
    )
    return chips[0]


def check_schedule(request: Request, arch: str, report: Report) -> Request:
    """The request, with the automatic tag in place of one that cannot be built."""
    schedule, wanted = request.schedule, traits(request.schedule)
    same_types = {"a": wanted.format} if wanted.format and not request.a else {}
    automatic = {"schedule": None, **same_types}
    before = len(report.violations)
    if wanted.blockwise and not request.a:  # DeepSeek's pair, for activations and weights
        request = replace(request, a="fp8_1x128", b=request.b or "fp8_128x128")
        automatic |= {"a": request.a, "b": request.b}
    if wanted.mixed and not request.b:
        request = replace(
            request, a=request.a or "bf16", b="int4" if FORMATS[request.a or "bf16"].bits > 4 else "bf16"
        )
        automatic |= {"a": request.a, "b": request.b}
    if implied := terms.implied(request):
        request, automatic = replace(request, **implied), automatic | implied
    base = schedule.__bases__[0]
    if schedule.template and isinstance(base, Tag):
        request = replace(request, schedule=base)  # SM120's builder takes its own dispatch policies too
    elif schedule.template:
        message = f"{schedule} is a dispatch policy, which CUTLASS's builder emits; it takes a schedule tag"
        report.refuse("schedule_kind", message, automatic)
    if not CHIPS[arch].has(wanted.needs):
        missing = wanted.needs & ~CHIPS[arch].capabilities
        if wanted.ultra:
            reason = "has no FP4 MMA with K = 96"
        elif Capability.TCGEN05 in missing:
            reason = "has no tcgen05 MMA and no tensor memory"
        elif Capability.TMA in missing:
            reason = "has no TMA"
        else:
            reason = "has another mainloop"
        message = f"{schedule} runs on {one_of(wanted.chips)}; {arch} {reason}"
        report.refuse("schedule_arch", message, automatic, {"arch": wanted.chips[0]})
    if len(report.violations) > before:
        grouped, sparse = request.grouped or wanted.grouped or None, request.sparse or wanted.sparse or None
        request = replace(
            request, schedule=AUTO, a=request.a or wanted.format, grouped=grouped, sparse=sparse
        )
    return request


def check_epilogue_tag(request: Request, arch: str, report: Report) -> Request:
    """The same for the epilogue's tag."""
    tag, wanted = request.epilogue_schedule, traits(request.epilogue_schedule)
    ctas = traits(request.schedule).ctas
    base = "NoSmemWarpSpecialized" if wanted.store == "direct" else "TmaWarpSpecialized"
    base, chip = f"PtrArray{base}" if wanted.grouped else base, CHIPS[arch]
    suffixes = [f"{x}Sm" for x in ((ctas,) if ctas else (2, 1))] if chip.has(Capability.TCGEN05) else [""]
    repairs = [{"epilogue_schedule": name} for name in (*(base + suffix for suffix in suffixes), None)]
    if Capability.TMA in wanted.needs and not chip.has(Capability.TMA):
        report.refuse("epilogue_schedule", f"{tag} stores by TMA, which {arch} lacks", repairs[-1])
    elif not chip.has(wanted.needs):
        place = "tensor memory" if wanted.ctas else "registers"
        message = (
            f"{tag} reads an accumulator in {place}, as {one_of(wanted.chips)} has; {arch}'s is not there"
        )
        report.refuse("epilogue_schedule", message, *repairs)
    elif ctas and wanted.ctas and ctas != wanted.ctas:
        message = f"{tag} reads a {wanted.ctas}SM accumulator, but {request.schedule} makes a {ctas}SM one"
        report.refuse("epilogue_schedule", message, *repairs)
    else:
        return request
    return replace(request, epilogue_schedule=EPILOGUE_AUTO)


def check_mma(request: Request, arch: str, report: Report) -> Request:
    """The request, with the `mma` that its tag implies, and less one that the chip lacks."""
    mma, mmas = request.mma, CHIPS[arch].mmas
    if tagged := traits(request.schedule).mma:
        if mma not in (None, tagged):
            message = f"mma={mma!r}: {request.schedule} multiplies with {tagged} MMA"
            report.refuse("mma_schedule", message, {"mma": None}, {"schedule": None})
        request = replace(request, mma=(mma := tagged))
    if mma and mma not in mmas:
        home = next(chip.name for chip in CHIPS.values() if chip.mmas[0] == mma)
        report.refuse(
            "mma_arch", f"mma={mma!r}: {arch} {BUILDERS[mma].absence}", {"mma": None}, {"arch": home}
        )
        request = replace(request, mma=None)
    BUILDERS[request.mma or mmas[0]].check_request(request, report)
    return request


def _has_form(request: Request, key: str, form: str, implying: dict[str, object], report: Report) -> bool:
    """Whether the request is `grouped`, or `sparse`, by its own keyword or by those in `implying`."""
    schedule, said = request.schedule, getattr(request, key)
    if said is False and implying:
        others = " and ".join(f"{other}={value!r}" for other, value in implying.items())
        report.refuse(
            "schedule_form", f"{key}=False, but {others} is {key}", {key: True}, _without(request, implying)
        )
    elif (said or implying) and traits(schedule).concrete and (twin := counterpart(schedule, form)):
        message = f"this request is {key}, and {schedule} is for one dense problem; its twin is {twin}"
        report.refuse("schedule_form", message, {"schedule": twin})
    return bool(said or implying)


def check_form(request: Request, report: Report) -> Request:
    """The request, with `sparse` and `grouped` as its tags imply, and with its `group_by`."""
    wanted = traits(request.schedule)
    tags = {"schedule": request.schedule, "epilogue_schedule": request.epilogue_schedule}
    implying: dict[str, object] = {key: tag for key, tag in tags.items() if traits(tag).grouped}
    implying |= {"group_by": request.group_by} if request.group_by else {}
    grouped = _has_form(request, "grouped", "PtrArray", implying, report)
    sparse = _has_form(
        request, "sparse", "Sparse", {"schedule": request.schedule} if wanted.sparse else {}, report
    )
    if sparse and grouped:
        dense = {"sparse": False, **(_without(request, ["schedule"]) if wanted.sparse else {})}
        single = _without(request, [*implying, "grouped"])
        report.refuse(
            "no_kernel", "there is no kernel yet for a GEMM that is both sparse and grouped", dense, single
        )
    elif sparse and wanted.ultra:
        message = f"{request.schedule} has no sparse form: the sparse FP4 MMA has K = 128"
        report.refuse("schedule_form", message, _without(request, ["schedule"]), {"sparse": False})
        request = replace(request, schedule=AUTO, a=request.a or wanted.format)
    if grouped and not request.group_by:  # rows where the layouts allow that
        request = replace(request, group_by="list" if GROUPS["m"].misplaced(request) else "m")
    return replace(request, grouped=grouped, sparse=sparse) if grouped or sparse else request


def _without(request: Request, keys: Iterable[str]) -> dict[str, Any]:
    """The repair that leaves these keywords out, and keeps the operands that the schedule implied."""
    return {**dict.fromkeys(keys), "a": request.a or traits(request.schedule).format}

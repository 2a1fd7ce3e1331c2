"""Faults seeded in the PTX of our own kernels. Each must end in the finding that names it."""

import re

import pytest
from ptxsim import (
    BadAddress,
    Deadlock,
    Finding,
    Forbidden,
    MissingFence,
    Race,
    TransactionCount,
    Uninitialised,
    simulating,
)

import cutebuild as cb
from cutebuild.spec import geometry
from cutebuild.testing import assert_correct

COMMON = {"scheduler": "persistent", "split_k": 1, "swap_ab": False, "stages": 2}
HOPPER = {**COMMON, "arch": "sm90", "mma": "wgmma", "tile": (64, 32, 64), "cluster": (2, 1)}
KERNELS = {
    "wgmma": HOPPER,
    "split": {**HOPPER, "cluster": (1, 1), "split_k": 2, "reduction": "global"},
    "warp": {**COMMON, "arch": "sm120", "tile": (64, 32, 64), "scheduler": "clc"},
    "tcgen05": {
        **COMMON,
        "arch": "sm100",
        "schedule": "KernelTmaWarpSpecialized2SmNvf4Sm100",
        "tile": (256, 64, 256),
        "cluster": (2, 2),
    },
    "tmem_a": {**COMMON, "arch": "sm100", "a": "int4", "b": "bf16", "tile": (128, 16, 64), "stages": 4},
}
SIZES = {"tcgen05": (200, 1280, 768), "tmem_a": (120, 40, 640)}
SIZE = (120, 320, 320)  # each CTA takes several tiles, and its ring wraps within one
WRONG_ANSWER = AssertionError


def change(pattern, replacement, which=None):
    """Replace every match, or only the one with that index."""

    def edit(ptx):
        matches = list(re.finditer(pattern, ptx))
        if not matches:
            pytest.fail(f"the kernel no longer has {pattern}")
        for match in matches[::-1] if which is None else [matches[which]]:
            new = replacement(match) if callable(replacement) else match.expand(replacement)
            ptx = ptx[: match.start()] + new + ptx[match.end() :]
        return ptx

    return edit


def drop(opcode, which=None):
    return change(rf"(@!?\S+\s+)?{opcode}[^;]*;", "", which)


def no_wait(which):
    return change(r"mbarrier\.try_wait\S*\s+(\w+),[^;]*;", r"mov.pred \1, 1;", which)


def wrong_phase(which):
    return change(
        r"(mbarrier\.try_wait\S*\s+\w+, \S+) (%r\d+)", r".reg .b32 odd; xor.b32 odd, \2, 1; \1 odd", which
    )


def bytes_expected(more):
    return change(r"(expect_tx\S* _, \S+) (\d{3,});", lambda m: f"{m[1]} {int(m[2]) + more};")


def descriptor(flipped):
    return change(r"(tcgen05\.mma\S* \S+ \S+ \S+) (\d+),", lambda m: f"{m[1]} {int(m[2]) ^ flipped},")


def multicast_mask(mask):
    return change(r"(cp\.async\.bulk\.tensor\S*multicast[^;]*), %rs\d+", rf"\1, {mask}")


FAULTS = {
    "wgmma": {
        "no wait for a full stage": (no_wait(0), (Race, Uninitialised), "a read of shared memory"),
        "no wait for an empty stage": (
            no_wait(-2),
            (Race, Forbidden, TransactionCount),
            "a write to|too many",
        ),
        "no wait for the peer's last reads": (no_wait(-1), BadAddress, "peer"),
        "the consumer's phase": (wrong_phase(0), (Race, Uninitialised, Deadlock), None),
        "the producer's phase": (
            wrong_phase(-2),
            Deadlock,
            r"warp \d+, PTX line \d+: waits for the mbarrier at 0x",
        ),
        "too many bytes expected": (bytes_expected(16), TransactionCount, "16 bytes pending"),
        "too few bytes expected": (bytes_expected(-16), TransactionCount, "-16 bytes pending"),
        "an arrival count": (change(r"(mbarrier\.init[^;]*), 8;", r"\1, 9;"), Deadlock, "1 of 9 arrivals"),
        "a multicast mask": (multicast_mask(1), TransactionCount, "bytes pending"),
        "a multicast past the cluster": (multicast_mask(7), BadAddress, "no CTA of rank 2"),
        "a descriptor's swizzle": (change("0x40000040", "0x80000040"), (Finding, WRONG_ANSWER), None),
        "a descriptor's stride": (change("0x40000040", "0x40000000"), WRONG_ANSWER, None),
        "no wgmma.fence": (drop(r"wgmma\.fence"), MissingFence, "wgmma.fence"),
        "no last wgmma.wait_group": (drop(r"wgmma\.wait_group\S* 0"), (MissingFence, Race), "wgmma"),
        "a stage released one MMA early": (
            change(r"(wgmma\.wait_group\S*) 1", r"\1 2"),
            Race,
            "(?s)a write to.*wgmma",
        ),
        "no proxy fence before the store": (
            drop(r"fence\.proxy\.async"),
            MissingFence,
            "(?s)fence.proxy.async.*stmatrix",
        ),
        "staging reused under a store": (
            drop(r"cp\.async\.bulk\.wait_group", 0),
            Race,
            "(?s)a write to.*cp.async.bulk",
        ),
        "exit under a store": (drop(r"cp\.async\.bulk\.wait_group", -1), BadAddress, "exits without waiting"),
        "no cluster barrier at the start": (drop(r"barrier\.cluster"), (Race, Uninitialised), "mbarrier"),
        "no fence after mbarrier.init": (drop(r"fence\.mbarrier_init"), Race, "initialisation"),
        "no griddepcontrol.wait": (drop(r"griddepcontrol\.wait"), MissingFence, "griddepcontrol.wait"),
        "a misaligned stmatrix": (
            change(r"(stmatrix\S* \[%r\d+)\+0\]", r"\1+8]"),
            BadAddress,
            "multiple of 16",
        ),
        "a store past the shared memory": (
            change(r"(stmatrix\S* \[%r\d+)\+0\]", r"\1+65536]"),
            BadAddress,
            "outside the launch",
        ),
        "an MMA shape": (change("m64n32k16", "m64n36k16"), Forbidden, "no m64n36k16"),
        "an accumulator's size": (change("m64n32k16", "m64n40k16"), Forbidden, "not 16 registers"),
    },
    "split": {
        "a counter with no ordering": (
            change(r"\.(acq_rel|acquire)\.gpu", ".relaxed.gpu"),
            Race,
            "near global",
        ),
        "a counter of CTA scope": (change(r"\.(acq_rel|acquire)\.gpu", r".\1.cta"), Race, "near global"),
    },
    "warp": {
        "no wait for a later stage": (no_wait(1), (Race, Uninitialised), "ldmatrix"),
        "no proxy fence before a release": (drop(r"fence\.proxy\.async", 1), MissingFence, "ldmatrix"),
        "no wait for the next tile's response": (
            no_wait(2),
            (Race, Uninitialised),
            "a read of shared memory",
        ),
        "a register count": (change(r"(setmaxnreg\.dec\S*) \d+", r"\1 36"), Forbidden, "multiple of 8"),
        "more registers than there are": (
            change(r"(setmaxnreg\.inc\S*) \d+", r"\1 256"),
            Deadlock,
            "registers",
        ),
    },
    "tcgen05": {
        "no wait for the accumulator": (no_wait(0), (Race, Uninitialised), "a read of tensor memory"),
        "no wait for the epilogue": (no_wait(1), Race, "a write to tensor memory"),
        "a stage never released": (drop(r"tcgen05\.commit", 0), Deadlock, "waits for the mbarrier"),
        "a commit's mask": (
            change(r"(tcgen05\.commit[^;]*), ranks", r"\1, 3"),
            (Deadlock, Race, TransactionCount),
            None,
        ),
        "no tcgen05.wait::ld": (drop("tcgen05.wait::ld"), MissingFence, "tcgen05.wait::ld"),
        "no fence before a handover": (drop("tcgen05.fence::before"), MissingFence, "before_thread_sync"),
        "no fence after a handover": (drop("tcgen05.fence::after"), MissingFence, "after_thread_sync"),
        "a leak": (drop(r"tcgen05\.dealloc"), Forbidden, "columns of tensor memory allocated"),
        "too few columns": (
            change(r"(tcgen05\.alloc[^;]*), \d+", r"\1, 32"),
            BadAddress,
            "column",
        ),
        "too many columns": (change(r"(tcgen05\.alloc[^;]*), \d+", r"\1, 1024"), Forbidden, "32 to 512"),
        "no scales copied": (drop(r"tcgen05\.cp", 0), Uninitialised, "tensor memory lane"),
        "no cluster barrier at the end": (drop(r"barrier\.cluster\.wait", -1), (Race, BadAddress), None),
        "M in the instruction descriptor": (descriptor(1 << 27), Forbidden, "M is 128 or 256"),
        "N in the instruction descriptor": (descriptor(1 << 17), Forbidden, "N is a multiple of 16"),
        "the scales' type": (descriptor(1 << 23), WRONG_ANSWER, None),
        "a descriptor's version": (change("0x40004040", "0x40000040"), Forbidden, "bits 46 to 48"),
    },
    "tmem_a": {
        "no tcgen05.wait::st": (drop("tcgen05.wait::st"), MissingFence, "tcgen05.st"),
        "no wait for a copy's readers": (no_wait(-1), Race, "tensor memory.*\n.*tcgen05"),
        "no proxy fence after the reads": (drop(r"fence\.proxy\.async::generic"), MissingFence, "ld.shared"),
    },
}


def attempt(name, edit, seed=0, strict=True):
    plan = cb.select(**KERNELS[name])
    with simulating(
        plan.arch, sms=geometry.cluster_size(plan) * (2 if name == "split" else 1), seed=seed, strict=strict
    ) as simulator:
        simulator.edit = edit
        assert_correct(cb.build_gemm(**KERNELS[name]), SIZES.get(name, SIZE))


def case(name, *more):
    return pytest.param(name, *more, marks=[pytest.mark.sweep] * (name == "tmem_a"))


@pytest.mark.parametrize("name", [case(name) for name in KERNELS])
def test_the_kernel_is_sound_under_every_kind_of_schedule(name):
    for seed in range(4):
        attempt(name, lambda ptx: ptx, seed)


@pytest.mark.parametrize("seed", [0, 1], ids=["late", "early"])
@pytest.mark.parametrize(("name", "fault"), [case(name, fault) for name in FAULTS for fault in FAULTS[name]])
def test_a_seeded_fault_is_caught(name, fault, seed):
    edit, kinds, words = FAULTS[name][fault]
    with pytest.raises(kinds, match=words) as caught:
        attempt(name, edit, seed)
    if caught.type is not WRONG_ANSWER:
        assert re.search(r"PTX line \d+", str(caught.value))


def test_a_fence_for_reads_covers_no_write():
    for_reads = "fence.proxy.async::generic.release.sync_restrict::shared::cluster::read.cluster;"
    with pytest.raises(MissingFence, match="stmatrix"):
        attempt("wgmma", change(r"fence\.proxy\.async[^;]*;", for_reads))


@pytest.mark.parametrize(
    ("name", "fences"), [("wgmma", r"(wgmma\.fence|fence\.)"), ("tcgen05", r"tcgen05\.(fence|wait)")]
)
def test_only_strict_mode_asks_for_the_fences_that_published_kernels_omit(name, fences):
    attempt(name, drop(fences), strict=False)

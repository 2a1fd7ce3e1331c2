"""What the machine does and what it finds, each on a kernel of a few lines."""

import numpy as np
import pytest
import torch
from ptxsim import (
    BadAddress,
    Deadlock,
    Forbidden,
    MissingFence,
    Race,
    TransactionCount,
    Uninitialised,
    Unsupported,
    simulating,
)
from ptxsim.tensor_map import TensorMap
from simulator.snippets import execute, own_word, run, wait, words

EVERY_SCHEDULE = pytest.mark.parametrize("seed", range(4))
FIRST = "setp.eq.u32 p0, tid, 0;"
SYNC_CLUSTER = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
OWN_SHARED = "mad.lo.u32 r9, tid, 4, smem;"


def barrier_at(offset, count=1):
    """Makes an mbarrier, whose address is then in r8."""
    return (
        f"{FIRST} add.u32 r8, smem, {offset}; @p0 mbarrier.init.shared.b64 [r8], {count}; "
        f"fence.proxy.async; bar.sync 0;"
    )


def test_lanes_that_part_keep_their_own_values_and_meet_again():
    out = words(48)
    body = f"""
        mov.u32 r0, 0; mov.u32 r1, 0;
        LOOP: setp.ge.u32 p0, r1, tid; @p0 bra DONE;
        add.u32 r1, r1, 1; and.b32 r2, r1, 1; setp.eq.u32 p1, r2, 0; @p1 bra EVEN;
        add.u32 r0, r0, r1; bra LOOP;
        DONE: setp.ge.u32 p2, tid, 40; @p2 ret;
        bar.sync 0; shfl.sync.bfly.b32 r0, r0, 1, 31, -1; {own_word("d0", "arg0")} st.global.b32 [d0], r0;
        ret;
        EVEN: add.u32 r0, r0, 100; bra LOOP;
    """
    run(body, out, threads=48)
    assert (
        out.tolist() == [sum(i if i % 2 else 100 for i in range(1, (t ^ 1) + 1)) for t in range(40)] + [0] * 8
    )


def test_each_thread_has_local_memory_of_its_own():
    out = words(32)
    body = f"""
        .local .align 16 .b8 depot[16]; mov.u64 d1, depot; add.u32 r1, tid, 100;
        st.local.v4.b32 [d1], {{tid, 7, r1, 9}};
        and.b32 r0, tid, 3; mad.wide.u32 d1, r0, 4, d1; cvta.local.u64 d1, d1; ld.b32 r0, [d1];
        {own_word("d0", "arg0")} st.global.b32 [d0], r0;
    """
    run(body, out)
    assert out.tolist() == [(t, 7, t + 100, 9)[t % 4] for t in range(32)]


@EVERY_SCHEDULE
def test_atomics_count_every_lane_of_every_cta(seed):
    counter, tickets, sums = words(1), words(6 * 64), torch.zeros(2, dtype=torch.bfloat16)
    body = """
        atom.global.add.u32 r0, [arg0], 1; mad.wide.u32 d0, r0, 4, arg1; red.global.add.u32 [d0], 1;
        setp.eq.u32 p0, tid, 0; @p0 red.global.add.noftz.bf16x2 [arg2], 0x40003f80;
    """
    run(body, counter, tickets, sums, threads=64, ctas=6, seed=seed)
    assert (counter.item(), tickets.unique().tolist(), sums.tolist()) == (6 * 64, [1], [6, 12])


MESSAGE = f"""
    {FIRST} {own_word("d0", "arg0")} setp.ne.u32 p1, cta, 1; @p1 bra READ;
    st.global.b32 [d0], tid; bar.sync 0; {{send}} ret;
    READ: {{poll}} setp.eq.u32 p1, r0, 0; @p1 bra READ;
    {{then}} ld.global.b32 r1, [d0]; add.u32 r1, r1, 1; st.global.b32 [d0], r1;
"""
RELEASE, RELAXED = (f"@p0 st.{order}.gpu.global.b32 [arg1], 1;" for order in ("release", "relaxed"))
ACQUIRE, PEEK = (f"ld.{order}.gpu.global.b32 r0, [arg1];" for order in ("acquire", "relaxed"))
FENCE = "fence.acq_rel.gpu;"


@EVERY_SCHEDULE
@pytest.mark.parametrize(("send", "poll", "then"), [(RELEASE, ACQUIRE, ""), (FENCE + RELAXED, PEEK, FENCE)])
def test_a_flag_hands_global_memory_to_another_cta(send, poll, then, seed):
    data = words(64)
    run(MESSAGE.format(send=send, poll=poll, then=then), data, words(1), threads=64, ctas=2, seed=seed)
    assert data.tolist() == list(range(1, 65))


@pytest.mark.parametrize(("send", "poll"), [(RELAXED, ACQUIRE), (RELEASE, PEEK), (RELAXED + FENCE, ACQUIRE)])
def test_a_flag_with_no_release_or_no_acquire_does_not(send, poll):
    with pytest.raises(Race, match=r"(?s)a read near global.*the write: CTA 1 warp \d, PTX line"):
        run(MESSAGE.format(send=send, poll=poll, then=""), words(64), words(1), threads=64, ctas=2)


def test_waiting_for_a_cta_that_has_no_sm_is_a_deadlock():
    with pytest.raises(Deadlock, match="1 clusters wait for an SM"):
        run(MESSAGE.format(send=RELEASE, poll=ACQUIRE, then=""), words(32), words(1), ctas=2, sms=1)


EXCHANGE = f"""
    {OWN_SHARED} mad.lo.u32 r0, cta, 32, tid; st.shared.b32 [r9], r0; {SYNC_CLUSTER}
    xor.b32 r1, cta, 1; mapa.shared::cluster.u32 r2, r9, r1; ld.shared::cluster.b32 r3, [r2];
    mad.wide.u32 d0, r0, 4, arg0; st.global.b32 [d0], r3;
"""


@EVERY_SCHEDULE
def test_distributed_shared_memory_lives_as_long_as_its_cta(seed):
    out = words(64)
    run(EXCHANGE + SYNC_CLUSTER, out, ctas=2, cluster=2, seed=seed)
    assert out.tolist() == [i ^ 32 for i in range(64)]
    with pytest.raises(BadAddress, match="peer"):
        run(EXCHANGE, out, ctas=2, cluster=2, seed=seed)


SEND_TO_PEER = f"""
    {barrier_at(1024)} {OWN_SHARED} @p0 mbarrier.arrive.expect_tx.shared.b64 _, [r8], 128; {SYNC_CLUSTER}
    xor.b32 r1, cta, 1; mapa.shared::cluster.u32 r2, r9, r1; mapa.shared::cluster.u32 r3, r8, r1;
    mad.lo.u32 r0, cta, 32, tid;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [r2], r0, [r3];
    {wait("r8", 0)} ld.shared.b32 r4, [r9]; mad.wide.u32 d0, r0, 4, arg0; st.global.b32 [d0], r4;
"""


@EVERY_SCHEDULE
def test_st_async_completes_on_the_peers_mbarrier(seed):
    out = words(64)
    run(SEND_TO_PEER, out, ctas=2, cluster=2, seed=seed)
    assert out.tolist() == [i ^ 32 for i in range(64)]
    with pytest.raises((Race, Uninitialised)):
        run(SEND_TO_PEER.replace(wait("r8", 0), ""), out, ctas=2, cluster=2, seed=seed)


@pytest.mark.parametrize(
    "completion",
    [
        "cp.async.commit_group; cp.async.wait_group 0;",
        f"cp.async.mbarrier.arrive.noinc.shared.b64 [r8]; {wait('r8', 0)}",
    ],
)
def test_cp_async_fills_with_zeros_and_must_be_waited_for(completion):
    source, out = torch.full((32,), -1, dtype=torch.int32), words(32)
    body = f"""
        {barrier_at(1024, 32)} {OWN_SHARED} {own_word("d0", "arg0")}
        {own_word("d1", "arg1")} rem.u32 r0, tid, 5;
        cp.async.ca.shared.global [r9], [d0], 4, r0; {completion} ld.shared.b32 r1, [r9];
        st.global.b32 [d1], r1;
    """
    run(body, source, out)
    assert out.numpy().view(np.uint32).tolist() == [256 ** (t % 5) - 1 for t in range(32)]
    with pytest.raises(Race, match=r"cp\.async"):
        run(body.replace(completion, "cp.async.commit_group; cp.async.wait_group 1;"), source, out)


def map_of(matrix, box, element="s32", **swizzle):
    return TensorMap(
        matrix.data_ptr(), element, tuple(matrix.shape[::-1]), (matrix.stride(0) * 4,), box, **swizzle
    )


def load_box(map, x, y, size):
    return f"""
        {barrier_at(2048)} @p0 mbarrier.arrive.expect_tx.shared.b64 _, [r8], {size};
        @p0 cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
        [smem], [{map}, {{{x}, {y}}}], [r8];
        {wait("r8", 0)}
    """


STORED = "@p0 cp.async.bulk.commit_group; @p0 cp.async.bulk.wait_group 0;"


@pytest.mark.parametrize("span", [0, 32, 64, 128])
def test_a_box_is_filled_swizzled_clipped_and_reduced(span):
    width = (span or 48) // 4
    source, raw, total = (
        torch.arange(1, 161, dtype=torch.int32).view(5, 32),
        words(8 * width),
        words(24, 1000).view(6, 4),
    )
    body = f"""
        {load_box("arg0", -4, -1, 32 * width)}
        @p0 cp.async.bulk.global.shared::cta.bulk_group [arg2], [smem], {32 * width};
        @p0 cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group [arg1, {{0, 2}}], [smem];
        {STORED}
    """
    run(body, *(map_of(x, (width, 8), span=span) for x in (source, total)), raw, memory=(source, total))
    box = torch.nn.functional.pad(source, (4, 0, 1, 2))[:, :width].reshape(-1, 4)
    chunks = torch.arange(len(box))
    assert torch.equal(raw.view(-1, 4)[chunks ^ chunks // 8 % max(1, span // 16)], box)
    assert torch.equal(
        total, torch.full((6, 4), 1000, dtype=torch.int32)
    )  # that corner of the box is all fill
    run(
        body.replace("{-4, -1}", "{4, 0}"),
        *(map_of(x, (width, 8), span=span) for x in (source, total)),
        raw,
        memory=(source, total),
    )
    assert torch.equal(total[2:], 1000 + source[:4, 4:8]) and (total[:2] == 1000).all()


def test_a_store_overruns_lines_that_are_no_multiple_of_16_bytes():
    matrix = words(16).view(2, 8)
    body = (
        f"{load_box('arg0', 0, 0, 64)} "
        f"@p0 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [arg0, {{0, 0}}], [smem]; {STORED}"
    )
    with pytest.raises(BadAddress, match="lines of 20 bytes"):
        run(body, map_of(matrix[:, :5], (8, 2)), memory=[matrix])


def test_a_bulk_group_belongs_to_the_thread_that_committed_it():
    body = f"""
        {FIRST} {OWN_SHARED} st.shared.b32 [r9], tid; fence.proxy.async; bar.sync 0;
        @p0 cp.async.bulk.global.shared::cta.bulk_group [arg0], [smem], 128; @p0 cp.async.bulk.commit_group;
        @!p0 cp.async.bulk.wait_group 0;
    """
    with pytest.raises(BadAddress, match="exits without waiting"):
        run(body, words(32))


RELEASE_MAP = (
    "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned "
    "[arg1], [r7], 128;"
)
ACQUIRE_MAP = "fence.proxy.tensormap::generic.acquire.gpu [arg1], 128;"
EDIT_MAP = f"""
    {FIRST} add.u32 r7, smem, 1024; mad.lo.u32 r9, tid, 4, r7; {own_word("d0", "arg0")}
    {own_word("d1", "arg1")}
    ld.b32 r0, [d0]; st.shared.b32 [r9], r0; bar.warp.sync -1;
    @p0 tensormap.replace.tile.global_address.shared::cta.b1024.b64 [r7], arg2;
    @p0 tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [r7], 1, 3;
    @p0 tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [r7], 0, 64;
    bar.warp.sync -1; {RELEASE_MAP} {ACQUIRE_MAP} {load_box("arg1", 0, 0, 128)}
    @p0 cp.async.bulk.global.shared::cta.bulk_group [arg3], [smem], 128; {STORED}
"""


def edit_map(body):
    first, second, out = words(32).view(4, 8), torch.arange(48, dtype=torch.int32).view(3, 16), words(32, -1)
    run(body, map_of(first, (8, 4)), words(32), second, out)
    return out.view(4, 8), second


def test_a_tensor_map_can_be_pointed_at_another_tensor():
    out, second = edit_map(EDIT_MAP)
    assert torch.equal(out[:3], second[:, :8]) and not out[3].any()


@pytest.mark.parametrize(
    ("fence", "instead", "missing"),
    [
        (ACQUIRE_MAP, "", "acquire"),
        (RELEASE_MAP, "ld.shared.b32 r0, [r9]; st.global.b32 [d1], r0;", "release"),
    ],
)
def test_an_edited_map_needs_both_fences(fence, instead, missing):
    with pytest.raises(MissingFence, match=missing):
        edit_map(EDIT_MAP.replace(fence, instead))


ALLOCATE = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem], 32; ld.shared.b32 r7, [smem];"
FREE = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 r7, 32;"
THROUGH_TMEM = f"""
    {ALLOCATE} shl.b32 r0, tid, 4; add.u32 r1, r0, 1; add.u32 r2, r0, 2; add.u32 r3, r0, 3;
    add.u32 r4, r0, 4; add.u32 r5, r0, 5; add.u32 r6, r0, 6; add.u32 r8, r0, 7;
    tcgen05.st.sync.aligned.32x32b.x8.b32 [r7], {{r0, r1, r2, r3, r4, r5, r6, r8}};
    tcgen05.wait::st.sync.aligned;
    tcgen05.ld.sync.aligned.SHAPE.b32 {{r0, r1, r2, r3}}, [r7]; tcgen05.wait::ld.sync.aligned;
    mad.wide.u32 d0, tid, 16, arg0; st.global.v4.b32 [d0], {{r0, r1, r2, r3}}; {FREE}
"""


@pytest.mark.parametrize(
    ("shape", "of_thread_6"),  # as 0x<lane><column>
    [
        ("32x32b.x4", [0x60, 0x61, 0x62, 0x63]),
        ("16x256b.x1", [0x14, 0x15, 0x94, 0x95]),
        ("16x128b.x2", [0x12, 0x92, 0x16, 0x96]),
    ],
)
def test_tensor_memory_fragments(shape, of_thread_6):
    out = words(128)
    run(THROUGH_TMEM.replace("SHAPE", shape), out)
    assert out.view(32, 4)[6].tolist() == of_thread_6
    with pytest.raises(MissingFence, match="wait::st"):
        run(THROUGH_TMEM.replace("SHAPE", shape).replace("tcgen05.wait::st.sync.aligned;", ""), out)


# A and B are all ones, so each sum is 16.
FROM_REGISTERS = f"""
    {OWN_SHARED} mov.b32 r0, 0x3c003c00; st.shared.b32 [r9], r0; fence.proxy.async; bar.sync 0;
    shr.u32 r1, smem, 4; or.b32 r1, r1, 0x80000; mov.b64 d1, {{r1, 16}}; setp.eq.u32 p1, 0, 1;
    wgmma.fence.sync.aligned; BEFORE
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{r4, r5, r6, r7}}, {{r0, r0, r0, r0}}, d1, p1, 1, 1, 0;
    wgmma.commit_group.sync.aligned; DURING wgmma.wait_group.sync.aligned 0;
    mad.wide.u32 d0, tid, 16, arg0; st.global.v4.b32 [d0], {{r4, r5, r6, r7}};
"""


def from_registers(before="", during=""):
    out = torch.zeros(512)
    run(FROM_REGISTERS.replace("BEFORE", before).replace("DURING", during), out, arch="sm90", threads=128)
    return out


def test_wgmma_owns_its_registers_from_the_fence_to_the_wait():
    assert (from_registers() == 16).all()
    for hazard, words_ in [
        ({"before": "add.u32 r0, r0, tid;"}, "no wgmma.fence"),
        ({"during": "mov.b32 r0, 0;"}, "register of A was overwritten"),
        ({"during": "mov.b32 r5, 0;"}, "accumulator was overwritten"),
        ({"during": "add.f32 r1, r5, r5;"}, "used before wgmma.wait_group"),
    ]:
        with pytest.raises(MissingFence, match=words_):
            from_registers(**hazard)


@EVERY_SCHEDULE
def test_cancelled_clusters_of_two_sizes_cover_the_grid_once(seed):
    visits = words(24, 0)
    body = f"""
        {barrier_at(64)} mov.u32 r0, cta; mov.u32 r1, %cluster_ctarank; mov.u32 r2, 0;
        mov.u32 r3, %cluster_nctarank;
        setp.eq.and.u32 p1, r1, 0, p0; .reg .b128 answer;
        NEXT: mad.wide.u32 d0, r0, 4, arg0; @p0 red.global.add.u32 [d0], r3;
        @p0 mbarrier.arrive.expect_tx.shared.b64 _, [r8], 16; fence.proxy.async; {SYNC_CLUSTER}
        @p1
        clusterlaunchcontrol.try_cancel.async.mbarrier::complete_tx::bytes.multicast::cluster::all.b128
        [smem], [r8];
        {wait("r8", "r2")} xor.b32 r2, r2, 1; ld.shared.b128 answer, [smem];
        clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p2, answer;
        @p2 clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 r0, answer; add.u32 r0, r0, r1;
        @p2 bra NEXT;
    """
    run(body, visits, ctas=24, cluster=2, preferred_cluster=(4, 1, 1), sms=6, seed=seed)
    assert set(visits.tolist()) <= {2, 4} and (visits.view(-1, 2).diff() == 0).all()


def test_launches_in_a_row_see_each_others_results_only_after_the_wait():
    count, step = words(1), "ld.global.b32 r0, [arg0]; add.u32 r0, r0, 1; st.global.b32 [arg0], r0;"
    with simulating("sm90") as simulator:
        execute(simulator, step, count)
        execute(
            simulator,
            f"prefetch.global.L2 [arg0]; griddepcontrol.wait; {step}",
            count,
            overlaps_previous=True,
        )
        assert count.item() == 2
        with pytest.raises(MissingFence, match=r"griddepcontrol\.wait"):
            execute(simulator, f"{step} griddepcontrol.wait;", count, overlaps_previous=True)


def test_warps_that_write_alternate_bytes_do_not_race():
    out = torch.zeros(64, dtype=torch.uint8)
    body = """
        and.b32 r0, tid, 31; mad.lo.u32 r0, r0, 2, warp; add.u32 r0, r0, smem; st.shared.u8 [r0], warp;
        bar.sync 0;
        add.u32 r0, smem, tid; ld.shared.u8 r1, [r0]; mad.wide.u32 d0, tid, 1, arg0; st.global.u8 [d0], r1;
    """
    run(body, out, threads=64)
    assert out.tolist() == [0, 1] * 32


FINDINGS = {
    "ld.global.b32 r0, [arg0+128];": (BadAddress, r"bytes \[128, 132\) of one that has 128"),
    "st.global.b32 [arg0+-4], 0;": (BadAddress, r"bytes \[-4, 0\)"),
    "ld.global.v2.b32 {r0, r1}, [arg0+4];": (BadAddress, "not a multiple of 8"),
    "st.shared.b32 [smem+4096], 0;": (BadAddress, "outside the launch's shared memory"),
    "st.shared.u8 [smem], 0; ld.shared.b16 h0, [smem];": (Uninitialised, "shared memory 0x401 of CTA 0"),
    "st.shared.b32 [smem], tid;": (Race, "a write to shared memory 0x400"),
    "st.global.b32 [arg0], tid;": (Race, "a write near global"),
    "mbarrier.arrive.shared.b64 _, [smem];": (Uninitialised, "no initialised mbarrier"),
    f"{barrier_at(0)} @p0 st.shared.b32 [smem], 0;": (Race, "mbarrier.init"),
    f"{barrier_at(0)} @p0 mbarrier.arrive.shared.b64 _, [r8], 2;": (Forbidden, "too many arrivals"),
    f"{barrier_at(0)} @p0 mbarrier.expect_tx.shared.b64 [r8], 8;": (TransactionCount, "open transaction"),
    f"{barrier_at(0)} {wait('r8', 0)}": (Deadlock, "CTA 0 warp 1, PTX line .*mbarrier at 0x400"),
    "bar.sync 1, 96;": (Deadlock, r"named barrier 1 \(2 of 3 warps"),
    "mad.lo.u32 r0, warp, 32, 64; bar.sync 1, r0;": (Forbidden, "warps are expected"),
    f"{FIRST} @p0 bar.sync 0;": (Forbidden, "only some lanes"),
    f"setp.ne.u32 p0, warp, 1; @p0 ret; {ALLOCATE} tcgen05.ld.sync.aligned.32x32b.x1.b32 {{r0}}, [r7];": (
        BadAddress,
        "lanes from 32",
    ),
    f"setp.ne.u32 p0, warp, 0; @p0 ret; {ALLOCATE * 17}": (Forbidden, "pass 512"),
    f"tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; {ALLOCATE}": (Forbidden, "permit"),
    "wgmma.fence.sync.aligned;": (Forbidden, "sm_100a has no wgmma"),
    "frobnicate.b32 r0, r1;": (Unsupported, "frobnicate"),
    "add.cc.u32 r0, r1, r2;": (Unsupported, "add.cc"),
    "ld.global.sideways.b32 r0, [arg0];": (Unsupported, "sideways"),
}


@pytest.mark.parametrize("body", FINDINGS, ids=lambda body: FINDINGS[body][1])
def test_a_finding_names_the_place_and_the_ptx_line(body):
    kind, text = FINDINGS[body]
    with pytest.raises(kind, match=text) as caught:
        run(body, words(32), threads=64)
    assert "PTX line" in str(caught.value)


def test_a_store_between_a_tensors_rows_is_outside_it():
    matrix = words(32).view(4, 8)[:, :5]
    run("st.global.b32 [arg0+48], 1;", matrix)
    with pytest.raises(BadAddress, match="between the rows"):
        run("st.global.b32 [arg0+52], 1;", matrix)
    assert matrix.sum() == 1

"""Several devices with shared buffers."""

import pytest
import torch
from ptxsim import Deadlock, Race, Trap, simulating
from simulator.snippets import execute, own_word, words

# arg0 and arg1 are the multimem addresses of the data and of a counter. arg2 and arg3 are this rank's copies.
ALL_REDUCE = f"""
    {own_word("d0", "arg2")} {own_word("d1", "arg0")} {own_word("d2", "arg4")}
    cvt.u32.u64 r0, arg5; add.u32 r0, r0, tid; cvt.rn.f32.u32 r0, r0; st.global.b32 [d0], r0;
    bar.warp.sync -1;
    setp.eq.u32 p0, tid, 0;
    @p0 multimem.red.release.sys.global.add.u32 [arg1], 1;
    SPIN: ld.acquire.sys.global.u32 r1, [arg3];
    mov.u64 d3, %globaltimer; setp.gt.u64 p2, d3, arg7; @p2 trap;
    cvt.u32.u64 r2, arg6; setp.lt.u32 p1, r1, r2; @p1 bra SPIN;
    multimem.ld_reduce.weak.global.add.f32 r3, [d1];
    st.global.b32 [d2], r3;
"""


def all_reduce(count, seed, body=ALL_REDUCE, calls=1, buffers=2, absent=None, patience=2**63):
    with simulating("sm90", sms=1, seed=seed) as simulator:
        data = [[torch.zeros(32) for _ in range(count)] for _ in range(buffers)]
        counters = [[words(1) for _ in range(count)] for _ in range(calls)]
        addresses = [simulator.multicast(copies) for copies in (*data, *counters)]

        def host(rank):
            assert simulator.local_gpu().index == rank
            results = [torch.zeros(32) for _ in range(calls * (rank != absent))]
            for call, out in enumerate(results):
                shared = addresses[call % buffers], addresses[buffers + call]
                own = data[call % buffers][rank], counters[call][rank]
                execute(simulator, body, *shared, *own, out, rank + 100 * call, count, patience)
            return results

        return simulator.ranks(count, host)


@pytest.mark.parametrize(("count", "seed"), [(2, 0), (4, 1), (8, 2), (3, 3)])
def test_every_rank_gets_the_sum_over_repeated_calls(count, seed):
    for results in all_reduce(count, seed, calls=4):
        for call, result in enumerate(results):
            assert torch.equal(result, sum(torch.arange(32.0) + rank + 100 * call for rank in range(count)))


@pytest.mark.parametrize(
    "weakened", ["release.sys/release.gpu", "acquire.sys/acquire.gpu", "acquire/relaxed"]
)
def test_a_flag_orders_other_devices_only_at_system_scope(weakened):
    with pytest.raises(Race, match=r"device \d CTA 0 warp 0"):
        all_reduce(2, 0, ALL_REDUCE.replace(*weakened.split("/")))


def test_a_buffer_that_is_reused_at_once_races_with_the_slower_rank():
    with pytest.raises(Race):
        all_reduce(2, 0, calls=2, buffers=1)


def test_a_rank_that_never_comes_is_a_deadlock_or_the_kernels_own_timeout():
    with pytest.raises(Deadlock, match="waits for a flag"):
        all_reduce(2, 0, absent=1)
    with pytest.raises(Trap):
        all_reduce(2, 0, absent=1, patience=60 * 10**9)


def test_an_error_in_one_ranks_host_code_ends_them_all():
    def host(rank):
        if rank:
            raise KeyError(rank)
        execute(simulator, "SPIN: ld.volatile.global.u32 r0, [arg0]; bra SPIN;", words(1))

    with simulating("sm90") as simulator, pytest.raises(KeyError):
        simulator.ranks(2, host)

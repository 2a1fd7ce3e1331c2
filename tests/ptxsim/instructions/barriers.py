"""Named barriers, the cluster barrier, and fences."""

from ptxsim import ordering
from ptxsim.barriers import Barrier, Signal
from ptxsim.errors import require
from ptxsim.instructions import flags
from ptxsim.instructions.table import Execute, instruction
from ptxsim.lanes import FULL
from ptxsim.parser import Instruction
from ptxsim.warp import Warp


def meet(w: Warp, barrier: Barrier, live: int, waits: bool = True, orders: bool = True) -> Signal | None:
    """Arrive if the warp has not yet, and pass once the phase that it arrived in is complete."""
    if w.ticket is None:
        w.ticket, barrier.arrived = barrier.phase, barrier.arrived + 1
        barrier.gather(w.now() if orders else None)
        barrier.settle(live)
    if waits:
        if barrier.phase == w.ticket:
            return barrier
        w.acquire(barrier.completed)
    w.ticket = None
    return None


@instruction(
    r"bar(?:rier)?(?:\.cta)?\.(?:(sync|arrive)(?:\.aligned)?|red\.(popc|and|or)(?:\.aligned)?\.(?:u32|pred))",
    collective=True,
)
def _(ins: Instruction, mode: str | None, reduction: str | None) -> Execute:
    name, *threads = (x.slot() for x in (ins.operands[1:-1] if reduction else ins.operands))

    def execute(w: Warp) -> Signal | None:
        number = w.uniform(name)
        require(number < 16, "a CTA has 16 named barriers")
        barrier = w.cta.barrier(number, f"named barrier {number}")
        if w.ticket is None:
            expected, odd = divmod(w.uniform(threads[0]), 32) if threads else (None, 0)
            require(not odd and expected != 0, "a barrier's thread count is a positive multiple of 32")
            everyone = len(w.cta.warps)
            agrees = not barrier.arrived or (barrier.expected or everyone) == (expected or everyone)
            require(agrees, f"{expected} warps are expected at {barrier}")
            barrier.expected = expected
            if reduction:
                vote = ins.operands[-1]
                truth = w.regs[vote.slot(1)] ^ FULL * vote.negated
                barrier.votes += [truth >> lane & 1 for lane in w.lanes]
        if wait := meet(w, barrier, w.cta.live, mode != "arrive"):
            return wait
        if reduction:
            votes = barrier.result
            w.set(
                ins.operands[0].index,
                {"popc": sum(votes), "and": FULL * all(votes), "or": FULL * any(votes)}[reduction],
            )

    return execute


@instruction(r"barrier\.cluster\.arrive(?:\.release|(\.relaxed))?(?:\.aligned)?", collective=True)
def _(ins: Instruction, relaxed: str | None) -> Execute:
    def execute(w: Warp) -> None:
        cluster = w.cta.cluster
        require(w.cluster_ticket is None, "a warp arrives on the cluster barrier twice with no wait between")
        w.cluster_ticket, cluster.barrier.arrived = cluster.barrier.phase, cluster.barrier.arrived + 1
        cluster.barrier.gather(w.released(bool(relaxed)))
        cluster.barrier.settle(cluster.live)

    return execute


@instruction(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?", collective=True)
def _(ins: Instruction) -> Execute:
    def execute(w: Warp) -> Signal | None:
        barrier = w.cta.cluster.barrier
        if w.cluster_ticket in (None, barrier.phase):
            return barrier
        w.cluster_ticket = None
        w.acquire(barrier.completed)

    return execute


@instruction(
    r"fence(?:\.(sc|acq_rel|acquire|release))?(?:\.sync_restrict::shared::\w+)?\.(cta|cluster|gpu|sys)"
)
@instruction(r"fence\.mbarrier_init\.(release)\.(cluster)")
@instruction(r"membar()\.(cta|gl|sys)")
def _(ins: Instruction, order: str | None, scope: str) -> Execute:
    return lambda w: flags.fence(w, scope.replace("gl", "gpu"), order != "release", order != "acquire")


@instruction(r"fence\.proxy\.async(?:\.(global|shared)(?:::cta|::cluster)?)?")
def _(ins: Instruction, space: str | None) -> Execute:
    return lambda w: ordering.fence_proxy(w.now(), space != "global", space != "shared")


@instruction(r"fence\.proxy\.async::generic\.release\.sync_restrict::shared::cluster::read\.cluster")
def _(ins: Instruction) -> Execute:
    """PTX 9.4: it covers no write, and is not cumulative, so no other warp's read either."""
    return lambda w: w.learn(w.agent + ordering.FENCED_READ, w.world.time)


@instruction(r"fence\.proxy\.alias")
def _(ins: Instruction) -> Execute:
    """Not checked: a multimem address and a device's own address are taken for one proxy."""
    return lambda w: None

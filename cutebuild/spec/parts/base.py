"""What a part declares, and the kinds of part."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from cutebuild.spec.arch import Capability
from cutebuild.spec.errors import Violation

if TYPE_CHECKING:
    from cutebuild.spec.plan import Plan

SWIZZLE_ALIGNMENT = 1024  # the longest period of a swizzle, and the alignment of shared memory's start


class Buffer(NamedTuple):
    """A region of shared memory: `count` copies of `bytes`, or with `per_stage` one for each stage."""

    name: str
    bytes: int
    alignment: int = 16
    per_stage: bool = False
    count: int = 1  # type: ignore[assignment]


class Barriers(NamedTuple):
    """How many mbarriers, or other words of 8 bytes, a part takes from `ctx.barriers`."""

    fixed: int = 0
    per_stage: int = 0


class Warps(NamedTuple):
    """The warps of one role. The device class's `roles()` says what they run, under the same name."""

    role: str
    count: int  # type: ignore[assignment]
    does: str = ""
    after_loader: bool = False


class Number(NamedTuple):
    """A launch argument that the call gives as a keyword. `type` is "i32", "i64" or "f32"."""

    name: str
    type: str = "i32"


class Vector(NamedTuple):
    """A contiguous device vector that the call gives as a keyword.

    `along` is "m", "n" or "k" if it must have one value for each index of that axis of the caller's product.
    """

    name: str
    dtype: str = "s32"
    along: str | None = None
    written: bool = False


class Derived(NamedTuple):
    """A launch argument that the runtime works out. `spec.abi` has their meanings."""

    name: str
    type: str


Argument = Number | Vector | Derived


def index_arguments(name: str, along: str) -> tuple[Argument, ...]:
    """Those of an index vector. See `spec.indexing`."""
    return Vector(name, along=along), Derived(f"{name}_limit", "i32"), Derived("fault_word", "i64")


class Part:
    """A part of a kernel, as the selection sees it. Its attributes must not change once it is made.

    The methods are given the plan as it runs: with `swap_ab`, its A is the caller's B.
    """

    kind: ClassVar[str]
    device: Any  # the class that holds its device code, or "module:Class"
    needs: Capability = Capability(0)
    defaults: Mapping[str, Any] = {}  # for keywords that the request leaves out

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def summary(self) -> str:
        """What a plan's printout says of it: the first line of its class's docstring."""
        return inspect.cleandoc(type(self).__doc__ or "").partition("\n")[0]

    def check(self, plan: Plan) -> Iterable[Violation]:
        """The rules of this part that the plan breaks."""
        return ()

    def shared_memory(self, plan: Plan) -> Iterable[Buffer]:
        return ()

    def barriers(self, plan: Plan) -> Barriers:
        return _NO_BARRIERS

    def warps(self, plan: Plan) -> Iterable[Warps]:
        return ()

    def arguments(self, plan: Plan) -> Iterable[Argument]:
        return ()

    def device_class(self) -> Any:
        """Resolving one of ours imports the compiler."""
        return pkgutil.resolve_name(self.device) if isinstance(self.device, str) else self.device

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


_NO_BARRIERS = Barriers()
_AS_WRITTEN = {"swap_ab": False}  # so that a part's A is the caller's


class Loader(Part):
    """It fills the stages that the MMA reads."""

    kind = "loader"
    defaults = _AS_WRITTEN
    arrivals = 1  # on a stage's full barrier, beside TMA's bytes


class Mainloop(Part):
    """It runs the MMA over the pipeline, and hands each finished accumulator to a sink."""

    kind = "mainloop"
    defaults = _AS_WRITTEN
    hands_over = "registers"  # where the epilogue finds the accumulator

    def register_limits(self, plan: Plan) -> tuple[int, int] | None:
        """The registers of a thread outside and inside the first role, if the kernel moves them there."""
        return None


class Reduction(Part):
    """It sums accumulators on their way to the epilogue."""

    kind = "reduction"


class Store(Part):
    """It writes subtiles of D."""

    kind = "store"
    defaults = _AS_WRITTEN
    staged = False  # through the shared memory that the selection sets aside for TMA stores


class Order(Part):
    """It numbers the tiles."""

    kind = "order"


class Scheduler(Part):
    """It deals the tiles' numbers to the clusters."""

    kind = "scheduler"
    persistent = True  # the grid has as many clusters as are resident at once; otherwise one for each tile
    rising = False  # each cluster takes its numbers in rising order, which makes groups cheaper to find
    touches_memory = True  # global memory, so that `first` must wait for the stream's previous kernel
    pieces = 1  # that it may cut a tile's K into

"""The table of a request's keywords. Parsing, the command line, signatures and type checkers all read it.

A type's literals are the usual spellings, which an editor offers. Its `str` admits the others.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ForwardRef,
    Generic,
    Literal,
    NamedTuple,
    Never,
    Optional,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    TypeVar,
    get_args,
    get_origin,
)

from cutebuild.spec.arch import CHIPS
from cutebuild.spec.expression import Expr
from cutebuild.spec.parts.base import Loader, Mainloop, Scheduler, Store

if TYPE_CHECKING:
    import torch

_Many = TypeVar("_Many")  # what may stand for several values
_Function = TypeVar("_Function", bound=Callable[..., Any])

_Tag: TypeAlias = type | str | None
_Format: TypeAlias = Optional["torch.dtype"] | type | str
_Flag: TypeAlias = bool | None
_Count: TypeAlias = SupportsIndex | Literal["auto"] | None
_Extents: TypeAlias = Sequence[SupportsIndex] | str | None
_Layout: TypeAlias = Literal["row", "col"] | str | None


class _Table(TypedDict, Generic[_Many], total=False):
    """Each keyword has its type, the kind of value that the parser reads, and its help."""

    schedule: Annotated[
        _Tag | _Many, "kernel tag", "A CUTLASS kernel schedule, such as KernelTmaWarpSpecialized2SmSm100."
    ]
    epilogue_schedule: Annotated[_Tag | _Many, "epilogue tag", "A CUTLASS epilogue schedule: TMA or NoSmem."]
    arch: Annotated[
        str | int | tuple[int, int] | _Many | None,
        "chip",
        f"The chip: {', '.join(CHIPS)}. Default: the local GPU, else the schedule's chip.",
    ]
    a: Annotated[_Format | _Many, "operand format", "A's format, such as bf16, e4m3, nvfp4 or mxfp8."]
    b: Annotated[_Format | _Many, "operand format", "B's format. Default: A's."]
    c: Annotated[_Format | _Many, "addend format", "C's type. Default: no C."]
    d: Annotated[_Format | _Many, "format", "The result's format."]
    acc: Annotated[_Format | _Many, "format", "The accumulator's type."]
    fast_accum: Annotated[_Flag | _Many, "flag", "FP8 on SM89 and SM90 is summed without promotion to f32."]
    fast_fp32: Annotated[_Flag | _Many, "flag", "f32 and c64 keep f32's accuracy, as three bf16 terms each."]
    planar: Annotated[_Flag | _Many, "flag", "The matrices are complex, with their two parts stored apart."]
    conj_a: Annotated[_Flag | _Many, "flag", "A complex A is conjugated."]
    conj_b: Annotated[_Flag | _Many, "flag", "A complex B is conjugated."]
    layout_a: Annotated[_Layout | _Many, "layout", "A's layout, by default row."]
    layout_b: Annotated[_Layout | _Many, "layout", "B's layout, by default col."]
    layout_c: Annotated[_Layout | _Many, "layout", "C's layout, by default D's."]
    layout_d: Annotated[_Layout | _Many, "layout", "D's layout, by default row."]
    align_a: Annotated[_Count | _Many, "count", "A's alignment, in elements."]
    align_b: Annotated[_Count | _Many, "count", "B's alignment, in elements."]
    align_c: Annotated[_Count | _Many, "count or zero", "C's alignment, in elements."]
    align_d: Annotated[_Count | _Many, "count", "D's alignment, in elements."]
    tile: Annotated[_Extents | _Many, "tile", "The MMA tile: M,N,K."]
    cluster: Annotated[_Extents | _Many, "cluster", "The CTAs in a cluster: M,N."]
    stages: Annotated[_Count | _Many, "count", "The pipeline's stages. Default: as many as fit."]
    mma: Annotated[Literal["tcgen05", "wgmma", "warp"] | str | _Many | None, "an MMA", "The MMA family."]
    warp_policy: Annotated[
        Literal["square", "full_row", "full_col"] | str | _Many | None,
        "a warp policy",
        "How the math warps divide the tile.",
    ]
    sparse: Annotated[_Flag | _Many, "flag", "A is structured-sparse."]
    grouped: Annotated[_Flag | _Many, "flag", "The GEMM is grouped."]
    group_by: Annotated[
        Literal["m", "k", "list"] | str | _Many | None, "a form of grouped GEMM", "What the groups divide."
    ]
    scheduler: Annotated[
        Literal["data_parallel", "persistent", "clc", "stream_k"] | str | Scheduler | _Many | None,
        "a tile scheduler",
        "The tile scheduler, by our name or CUTLASS's.",
    ]
    split_k: Annotated[_Count | _Many, "count", "The number of parts to split K into."]
    reduction: Annotated[
        Literal["global", "cluster"] | str | _Many | None,
        "a place to sum a split K",
        "Where the parts of a split K meet.",
    ]
    raster: Annotated[
        Literal["m", "n"] | str | _Many | None, "a raster order", "The axis that tiles are walked along."
    ]
    swizzle: Annotated[_Count | _Many, "count", "How many lines of tiles are walked together."]
    fallback_cluster: Annotated[_Extents | _Many, "cluster", "A smaller cluster for the SMs left over: M,N."]
    batch_invariant: Annotated[_Flag | _Many, "flag", "A row's result must not depend on the rows around it."]
    valid_rows: Annotated[_Flag | _Many, "flag", "The call takes a count of valid rows on the device."]
    gather_a: Annotated[
        _Flag | _Many, "flag", "The call takes an index of A's rows; in groups of K, of its K."
    ]
    gather_b: Annotated[_Flag | _Many, "flag", "In groups of K, the call takes an index of B's K."]
    scatter_d: Annotated[_Flag | _Many, "flag", "The call takes an index of the rows of D to write."]
    swap_ab: Annotated[_Flag | _Many, "flag", "Compute the transposed product, which suits a small M."]
    all_reduce: Annotated[
        Literal["one_shot", "two_shot"] | str | _Many | None,
        "an all-reduce",
        "Sum the product over ranks in the epilogue.",
    ]
    ranks: Annotated[_Count | _Many, "count", "How many ranks the all-reduce has."]
    multimem: Annotated[_Flag | _Many, "flag", "The all-reduce goes through NVLink's multicast."]
    bias: Annotated[_Format | _Many, "addend format", "The type of a bias along N."]
    epilogue: Annotated[
        str | Expr | Mapping[str, Any] | _Many | None,
        "epilogue",
        "An activation, such as relu, gelu or swiglu; in Python, also an expression.",
    ]
    problem: Annotated[_Extents | _Many, "problem", "A typical M,N,K, which guides the automatic choices."]
    loader: Annotated[Loader | _Many | None, "part", "A loader of your own."]
    mainloop: Annotated[Mainloop | _Many | None, "part", "A mainloop of your own."]
    store: Annotated[Store | _Many | None, "part", "A store of your own."]


RequestKeywords: TypeAlias = _Table[Never]
"""The type of a dict that is a request. None leaves a choice to the builder."""

ExploreKeywords: TypeAlias = _Table[list[Any] | range | set[Any]]


class Keyword(NamedTuple):
    kind: str
    help: str
    choices: tuple[str, ...]
    annotation: str


def _type_name(member: Any) -> str:
    if isinstance(member, ForwardRef):
        return member.__forward_arg__
    if get_origin(member):
        return inspect.formatannotation(member).removeprefix("collections.abc.")
    return "None" if member is type(None) else member.__name__


def _keyword(entry: Any) -> Keyword:
    union, kind, text = get_args(entry)
    members = [member for member in get_args(union) if member is not _Many]
    choices = tuple(
        x for each in members if get_origin(each) is Literal for x in get_args(each) if x != "auto"
    )
    names = sorted(map(_type_name, members), key="None".__eq__)
    return Keyword(
        kind, f"{text} It is one of {', '.join(choices)}." if choices else text, choices, " | ".join(names)
    )


TABLE = {name: _keyword(entry) for name, entry in _Table.__annotations__.items()}


def takes_request(function: _Function) -> _Function:
    """Spell out a function's `**request` in its signature and its docstring, for `help` and completion.

    Variable keywords of another name stay, after the request's.
    """
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    listed = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=keyword.annotation)
        for name, keyword in TABLE.items()
    ]
    parameters = [*own, *listed] if rest.name == "request" else [*own, *listed, rest]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    lines = "\n".join(f"{name}: {keyword.help}" for name, keyword in TABLE.items())
    keywords = f"The request's keywords:\n{textwrap.indent(lines, '    ')}"
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{keywords}"
    return function

"""`linear(..., group=...)`: each rank has a slice of K, and all get the sum of their products."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from cutebuild.derivatives import origins
from cutebuild.derivatives.operators import Named
from cutebuild.epilogue import evaluate
from cutebuild.ops import autograd, kernel_cache, library, operands
from cutebuild.ops.product import copiers, for_operands, gpu_of, product, route_key
from cutebuild.ops.request import Options, infer, problem_of, result_format, typical_size
from cutebuild.ops.team import Team, Unfusable, team
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.peers import Peers
from cutebuild.runtime.problem import Problem
from cutebuild.schedules.select import choose, explain, select
from cutebuild.spec.formats import FORMATS

_log = logging.getLogger("cutebuild")
_ONE_SHOT_VALUES = 1 << 21  # that a rank sends; past this a second round trip costs less than the traffic


class Layer(NamedTuple):
    """What the ranks have agreed on. Each may have its own K, so kernels are chosen for the largest."""

    k: int
    unfusable: str | None


class Route(NamedTuple):
    path: str
    gemm: Gemm | None = None
    peers: Peers | None = None
    copiers: Mapping[str, Callable[[Any], Any]] = {}


def row_parallel(given: dict[str, Any], options: Options, group: Any) -> Tensor:
    """`given` is as for `product`."""
    d = result_format(given, options)
    if d not in ("bf16", "f16", "f32"):
        raise TypeError(f"a sum over a group is bf16, f16 or f32, not {d}: give one as out_dtype")
    ours, options = team(group), for_operands(given, options._replace(d=d))
    key, _ = route_key(given, options)
    if (route := ours.routes.get(key)) is None:
        route = ours.routes.keep(key, _route(ours, given, options))
    ours.path = route.path
    if route.gemm is None:
        return _unfused(given, options, group)
    given = _with_global_scales(given)
    return route.gemm(
        **given | {name: copy(given[name]) for name, copy in route.copiers.items()}, peers=route.peers
    )


def _unfused(given: dict[str, Any], options: Options, group: Any) -> Tensor:
    bias = given.pop("bias", None)
    total = product(given, options._replace(activation=None))
    if options.batch_invariant:  # the order in which the group would sum depends on the size
        parts = [torch.empty_like(total) for _ in range(group.size())]
        dist.all_gather(parts, total, group=group)
        total = sum(parts[1:], parts[0].float())
    else:
        dist.all_reduce(total, group=group)
    if bias is not None or options.activation:
        total = total.float() if bias is None else total.float() + bias
        total = evaluate(str(options.activation), total)["d"] if options.activation else total
    return total.to(STORAGE[str(options.d)])


def _route(ours: Team, given: dict[str, Any], options: Options) -> Route:
    device, problem = given["a"].device, problem_of(given["a"], given["b"], options.activation, None)
    scaled = _with_global_scales(given)
    request = infer(gpu_of(given["a"]).arch, scaled, problem, options) | {"ranks": ours.ranks}
    facts = request | {"N": problem.n, "result": problem.result}
    key = problem.n, *request.items()
    if first := key not in ours.layers:
        ours.agree(facts, device)
        refusals = explain(**request, all_reduce="two_shot").violations
        ours.layers[key] = Layer(
            max(ours.gather(problem.k, device)), refusals[0].message if refusals else None
        )
    try:
        if "scale_a" in scaled or "scale_b" in scaled:
            raise Unfusable(
                "only FP8, FP6, FP4 and 8-bit integer operands with no block scales take scale_a and scale_b"
            )
        if reason := ours.layers[key].unfusable:
            raise Unfusable(reason)
        route = _fused(ours, request, facts, problem, ours.layers[key].k, scaled)
    except Unfusable as reason:
        ours.layers[key] = ours.layers[key]._replace(unfusable=str(reason))
        route = Route(f"a GEMM and then the group's own all-reduce, because {reason}")
    if first:
        _log.log(
            logging.INFO if route.gemm else logging.WARNING, "linear, rank %d: %s", ours.rank, route.path
        )
    return route


def _fused(
    ours: Team,
    request: dict[str, Any],
    facts: dict[str, Any],
    problem: Problem,
    k: int,
    given: dict[str, Any],
) -> Route:
    """Tuning results play no part: they could differ from rank to rank."""
    rows, device = problem.m * math.prod(problem.batch), given["a"].device
    size = (*typical_size(problem, shares_b=True)[:2], max(k, 1))
    invariant = request.get("batch_invariant", False)  # two shots round the sum once more than one does
    one_shot = ours.ranks == 2 or (size[0] * size[1] * ours.ranks <= _ONE_SHOT_VALUES and not invariant)
    plan = choose(request | {"all_reduce": "one_shot" if one_shot else "two_shot"}, size)
    needed = max(Peers.buffer_bytes(plan, m, problem.n, rows // max(m, 1)) for m in (rows, problem.m))
    peers = ours.peers(needed, facts, device)
    multimem = bool(peers.multicast) and (one_shot or not invariant)  # a switch promises no order of its sum
    gemm = kernel_cache.built(select(**{**plan.keywords(), "multimem": multimem}))
    path = f"fused, {plan.all_reduce} through {'multimem' if multimem else 'peer pointers'}"
    return Route(path, gemm, peers, copiers(gemm, given, problem.k))


def _with_global_scales(given: dict[str, Any]) -> dict[str, Any]:
    """A rank's scale_a and scale_b must apply before the sum, as its operands' global scales do."""
    given = dict(given)
    for name in "ab":
        x, kind = given[name], FORMATS[operands.format_name(name, given[name])]
        if (
            f"scale_{name}" in given
            and kind.bits <= 8
            and not kind.scale
            and (isinstance(x, Tensor) or (isinstance(x, Quantized) and x.global_scale is None))
        ):
            scale = given.pop(f"scale_{name}").float()
            scale = scale.squeeze(-1 if name == "a" else -2) if scale.ndim > 1 else scale
            given |= (
                {f"{name}_global_scale": scale}
                if isinstance(x, Tensor)
                else {name: x._with(global_scale=scale)}
            )
    return given


def _row_parallel_matmul(group_name: Any, **named: Any) -> Tensor:
    return row_parallel(*library.call_of(**named), dist.distributed_c10d._resolve_process_group(group_name))


def _sum(named: Named) -> autograd.Product:
    kept = {name: named[name] for name in ("fast_accum", "batch_invariant", "group_name")}
    return lambda a, b, bias, dtype: operator(a, b, bias, out_dtype=dtype, **kept)


def _once(grad: Tensor) -> Tensor:
    """A second derivative with respect to the gradient would be this rank's term alone."""
    why = "linear with a group has no second derivative: use DTensor operands, which have"
    return origins.refuse(grad.detach().clone(), [grad], why) if torch.is_grad_enabled() else grad


# Every rank has the whole result, and so all of its gradient: only an activation's input is summed again.
operator = library.define_product(
    f"row_parallel_matmul(Tensor a, Tensor b, {library.OPTIONS}, bool batch_invariant=False, "
    'str group_name="")',
    _row_parallel_matmul,
    lambda named, grad, wanted: autograd.of_matmul(named, grad, wanted, None, _sum(named), _once),
    lambda named, tangents: autograd.along_matmul(named, tangents, _sum(named)),
)

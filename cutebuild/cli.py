"""The `cutebuild` command. It exits with 2 if a request is refused, and 1 if a kernel fails its check."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import cutebuild
from cutebuild.schedules import files
from cutebuild.schedules.kernel_names import read_kernel_name
from cutebuild.schedules.select import explain as explain_request
from cutebuild.spec.plan import KEYWORDS, Plan
from cutebuild.spec.request import TABLE
from cutebuild.spec.spelling import UnknownName

app = typer.Typer(
    help="CUTLASS's collective builder in Python: check a GEMM request, select its parts, compile and run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
)

_TRIAL_SHAPE = (2048, 2048, 2048)

BuildOnly = Annotated[
    str | None, typer.Option(metavar="ARCH", help="Only fill the kernel cache for that chip. Needs no GPU.")
]
RequestFile = Annotated[
    Path | None,
    typer.Option("--request", help="A request in JSON, or TensorRT-LLM's GemmOptions. Flags override it."),
]
KernelName = Annotated[
    str | None,
    typer.Option(
        "--kernel", metavar="NAME", help="A kernel's name in CUTLASS's profiler. Flags override it."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def _takes_a_request(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer an option for each keyword of a request, in the place of the command's `**request`."""
    annotations: dict[str, Any] = {"file": RequestFile, "kernel": KernelName}
    for keyword, entry in TABLE.items():
        if entry.kind == "part":
            continue
        flag = keyword.replace("_", "-")
        names = f"--{flag}/--no-{flag}" if entry.kind == "flag" else f"--{flag}"
        option = typer.Option(names, help=entry.help, show_default=False)
        kind: Any = bool | None if entry.kind == "flag" else str | None
        annotations[keyword] = Annotated[kind, option]
    *own, _ = inspect.signature(command).parameters.values()
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]
    command.__annotations__ |= annotations
    command.__signature__ = inspect.Signature([*own, *options])  # type: ignore[attr-defined]

    @functools.wraps(command)
    def with_file(file: Path | None, kernel: str | None, **given: Any) -> None:
        flags = {name: value for name, value in given.items() if value is not None}
        if file and kernel is not None:
            raise ValueError("--request and --kernel each give a whole request: leave one out")
        if file:
            given |= _read_request(file, given["arch"])
        elif kernel is not None:
            given |= read_kernel_name(kernel)
        command(**given | flags)

    return with_file


def _read_request(path: Path, arch: str | None) -> dict[str, Any]:
    text = files.read_text(path)
    if text.lstrip().startswith(("{", "[")):
        request = files.from_json(text, path)
        if unknown := [key for key in request if key not in KEYWORDS]:
            raise ValueError(f"{path}: {UnknownName('a keyword', unknown[0], KEYWORDS)}")
        return request
    from cutebuild.trtllm.reader import from_text

    options = from_text(text, path, arch)
    print(options, end="\n\n", file=sys.stderr)
    return options.request


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(cutebuild.__version__)
        raise typer.Exit


def _plan_or_exit(request: dict[str, Any], as_json: bool, refusals_to: Any) -> Plan:
    explanation = explain_request(**request)
    if explanation.plan is None:
        if as_json:
            _print_json(explanation.to_dict())
        else:
            print(explanation, file=refusals_to)
        raise typer.Exit(2)
    return explanation.plan


def _print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, default=str))


@app.command()
@_takes_a_request
def explain(
    cpp: Annotated[bool, typer.Option("--cpp", help="Print only the declaration in CUTLASS C++.")] = False,
    save: Annotated[Path | None, typer.Option(help="Write the request to this file, as JSON.")] = None,
    as_json: AsJson = False,
    **request: Any,
) -> None:
    """Say what a request selects and why, or which rules it breaks. Compiles nothing."""
    plan = _plan_or_exit(request, as_json, sys.stdout)
    if save:
        files.save_request(save, **{key: value for key, value in request.items() if value is not None})
    if as_json:
        _print_json({"legal": True, "plan": plan.to_json(), "violations": [], "fixes": []})
    else:
        print(plan.to_cpp() if cpp else plan.report())


@app.command()
@_takes_a_request
def explore(
    top: Annotated[int, typer.Option(min=0, help="How many rows to print; 0 is all. JSON has all.")] = 20,
    as_json: AsJson = False,
    **request: Any,
) -> None:
    """List the legal completions of a request, the fastest by the cost model's estimate first."""
    table = cutebuild.explore(**request)
    if table.empty:
        _plan_or_exit(request, as_json, sys.stderr)
    if as_json:
        _print_json(table.to_dict("records"))
        return
    shown = [name for name in table if name in ("tile", "stages") or table[name].nunique(dropna=False) > 1]
    columns = [name for name in shown if name not in ("mainloop", "align_c", "align_d")]
    print(table[columns][: top or None].to_string(index=False, float_format="%.1f"))
    size = "×".join(map(str, table["problem"][0])) if len(table) else "the problem"
    print(
        f"{len(table):,} legal completions. estimated_us is a model's figure for {size}, not a measurement."
    )


@app.command()
@_takes_a_request
def build(
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Export the kernel to this file.")
    ] = None,
    cpp: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write gemm.h and gemm.o there, for a C++ program.")
    ] = None,
    as_json: AsJson = False,
    **request: Any,
) -> None:
    """Select and compile a kernel, with or without a GPU. If the local GPU runs it, check it and time it."""
    plan = _plan_or_exit(request, as_json, sys.stderr)
    from cutebuild.runtime.gemm import build as build_plan

    gemm = build_plan(plan)
    if output:
        gemm.export(output)
    if cpp:
        gemm.export_cpp(cpp)
    run = _try_out(gemm)
    if as_json:
        facts = {"plan": plan.to_json(), "resources": asdict(gemm.resources), "output": output, "run": run}
        _print_json({"legal": True, **facts})
    else:
        print(plan, f"Compiled for {plan.target}: {gemm.resources}.", sep="\n")
        for place in filter(None, (output, cpp)):
            print(f"Exported to {place}.")
        print(_describe_run(run))
    if run.get("failure"):
        raise typer.Exit(1)


def _try_out(gemm: Any) -> dict[str, Any]:
    from cutebuild.bench.trial import trial
    from cutebuild.runtime import machine

    gpu, plan = machine.current().local_gpu(), gemm.plan
    if gpu is None:
        return {"ran": False, "why": "this machine has no GPU"}
    if plan.all_reduce:
        return {"ran": False, "why": "an all-reduce needs its other ranks"}
    if not gpu.runs(plan.target):
        return {"ran": False, "why": f"the local {gpu.name} ({gpu.arch}) does not run {plan.target}"}
    shape = plan.problem if plan.problem and all(plan.problem) else _TRIAL_SHAPE
    return {"ran": True, **trial(gemm, shape, gpu)}


def _describe_run(run: dict[str, Any]) -> str:
    if not run["ran"]:
        return f"Not checked or timed: {run['why']}."
    where = f"{'×'.join(map(str, run['shape']))} on {run['gpu']}"
    if run["failure"]:
        return f"WRONG at {where}: {run['failure']}."
    return f"Agrees with float64 at {where}: {run['us']:.1f} µs, {run['tflop_per_s']:.1f} TFLOP/s."


@app.command()
def bench(
    case: Annotated[
        list[str] | None, typer.Option(help="A case, such as bf16; repeatable. Default: all.")
    ] = None,
    group: Annotated[
        list[str] | None,
        typer.Option(help="A group of shapes, such as square; repeatable. Default: each case's."),
    ] = None,
    shape: Annotated[list[str] | None, typer.Option(help="A shape of your own, M,N,K; repeatable.")] = None,
    draw: Annotated[int | None, typer.Option(metavar="SEED", help="20 random shapes for each case.")] = None,
    tune: Annotated[int, typer.Option(min=0, metavar="CANDIDATES", help="Tune each product first.")] = 0,
    build_only: BuildOnly = None,
    as_json: AsJson = False,
) -> None:
    """Check and time kernels beside the strongest rivals that are installed, on the local GPU."""
    from cutebuild.bench import report, run

    choice = run.Choice.of(case or [], group or [], shape or [], tune, draw)
    if build_only:
        built = run.build_only(choice, build_only)
        text = f"{built['kernels']} kernels for {built['arch']} are in {built['cache']}."
        _print_json(built) if as_json else print(text)
        return
    results = run.run(choice, report.Printer(tables_to_stderr=as_json))
    if as_json:
        _print_json(results)
    if run.failed(results):
        raise typer.Exit(1)


@app.command()
@_takes_a_request
def tune(
    candidates: Annotated[
        int, typer.Option(min=1, help="How many of the most promising kernels to time.")
    ] = 16,
    rows: Annotated[
        str | None, typer.Option(help="Values of M to tune for instead, such as 1,16,256.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Export the fastest kernels as a bundle.")
    ] = None,
    build_only: BuildOnly = None,
    as_json: AsJson = False,
    **request: Any,
) -> None:
    """Time kernels for --problem on the local GPU, and store the fastest for matmul and linear to use."""
    request["arch"] = build_only or request["arch"]
    problem = _plan_or_exit(request, as_json, sys.stderr).problem
    if problem is None:
        raise ValueError("tuning needs a size: give --problem M,N,K")
    sizes: list[Any] = [(m, *problem[1:]) for m in rows.split(",")] if rows else [problem]
    requests = [request | {"problem": size} for size in sizes]
    for each in requests:
        _plan_or_exit(each, as_json, sys.stderr)
    with cutebuild.building_for(build_only) if build_only else nullcontext():
        results = [x for each in requests for x in cutebuild.tune(candidates=candidates, **each)]
    if output:
        cutebuild.export_bundle(output)
    if as_json:
        _print_json(
            [
                {"size": x.size, "plan": x.plan.to_json(), "us": x.us, "default_us": x.default_us}
                for x in results
            ]
        )
    else:
        print("\n".join(map(str, results)) or f"The candidates for {build_only} are in the kernel cache.")


def main() -> None:
    try:
        app()
    except (ValueError, OSError, RuntimeError) as error:
        print(f"cutebuild: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, RuntimeError) else 2)

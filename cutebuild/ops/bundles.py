"""One file with the kernels that `matmul` and its kin chose, for a host with no compiler."""

from __future__ import annotations

import io
import json
import os
import zipfile
from typing import Any

from cutebuild.collectives.quantize.job import ARGUMENTS, F32_SCALE_ARGUMENTS, SCALE_ARGUMENTS, Job
from cutebuild.collectives.routing.job import Combine, Sort
from cutebuild.ops import kernel_cache
from cutebuild.ops.tuning_results import TuningKey, from_format_1
from cutebuild.runtime import files, gemm, jobs
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.program import JobProgram
from cutebuild.spec import storage
from cutebuild.spec.formats import FORMATS

VERSION = 2
_MANIFEST = "bundle.json"
_QUANTIZER_ARGUMENTS = (*ARGUMENTS, *SCALE_ARGUMENTS, *F32_SCALE_ARGUMENTS, "fault_word", "row_warps")
_KINDS = {Job: "quantizer", Sort: "sort", Combine: "combine"}


def export_bundle(path: str | os.PathLike[str]) -> None:
    """Write every kernel that this process has used, tuned or built ahead for the torch operators."""
    if not kernel_cache.chosen and not jobs.kernels:
        raise ValueError("there is nothing to export: first call matmul, linear, tune or build_ahead")
    names = {each: f"gemm{i}.cbk" for i, each in enumerate(dict.fromkeys(kernel_cache.chosen.values()))}
    members = {name: each._exported() for each, name in names.items()}
    manifest: dict[str, Any] = {"version": VERSION, "quantizers": [], "routing": []}
    manifest["gemms"] = [{**key._asdict(), "file": names[each]} for key, each in kernel_cache.chosen.items()]
    for i, (job, kernel) in enumerate(jobs.kernels.items()):
        kind = _KINDS[type(job)]
        manifest["quantizers" if kind == "quantizer" else "routing"].append(name := f"{kind}{i}.cbk")
        members[name] = kernel.to_bytes(
            {"kind": kind, "job": job._asdict(), "arguments": jobs.arguments_of(job)}
        )
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in {_MANIFEST: json.dumps(manifest, indent=1).encode(), **members}.items():
            archive.writestr(name, member)
    storage.write(path, content.getvalue())


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Serve later calls from a bundle. The file holds machine code: load only what you trust.

    With no compiler, a size that the bundle lacks runs on its kernel for the nearest size.
    """

    def program_of(description: dict[str, Any]) -> JobProgram:
        fields, arguments = description["job"], tuple(description["arguments"])
        kind: Any = {name: kind for kind, name in _KINDS.items()}[description["kind"]]
        job = _job_of_format_1(**fields) if kind is Job and "step" not in fields else kind(**fields)
        if unknown := set(arguments) - set(_QUANTIZER_ARGUMENTS if kind is Job else job.arguments):
            raise files.DamagedKernel(
                f"{path} has a {'quantiser' if kind is Job else 'routing kernel'} that takes "
                f"{', '.join(sorted(unknown))}, which this release lacks: upgrade cutebuild"
            )
        return JobProgram(job, arguments)

    with (
        open(path, "rb") as file,
        files.opened(file, path, "bundle", _MANIFEST, VERSION) as (read, manifest),
    ):
        entries = {
            TuningKey(*map(entry.get, TuningKey._fields)): entry["file"] for entry in manifest["gemms"]
        }
        gemms = {name: gemm.from_bytes(read(name), f"{path}/{name}") for name in set(entries.values())}
        if manifest["version"] == 1:
            entries = {from_format_1(key, gemms[name].plan): name for key, name in entries.items()}
        kernels: list[Any] = [
            Kernel.from_bytes(read(name), f"{path}/{name}", program_of)
            for name in (*manifest["quantizers"], *manifest.get("routing", ()))
        ]
    kernel_cache.bundled |= {key: gemms[name] for key, name in entries.items()}
    jobs.kernels |= {kernel.program.job: kernel for kernel in kernels}
    kernel_cache.reconsider()


def _job_of_format_1(target: str, source: str, aligned: bool, format: str | None) -> Job:
    """In format 1 a job with no format found NVFP4's global scale, and no other had one."""
    name, step = format or "nvfp4", "convert" if format else "find_scale"
    return Job(target, source, aligned, name, step, FORMATS[name].has_global_scale)

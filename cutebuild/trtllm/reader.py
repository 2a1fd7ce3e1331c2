"""`read_gemm_options`: TensorRT-LLM's description of a kernel, as a request for ours."""

from __future__ import annotations

import os
import textwrap
from dataclasses import dataclass, field
from typing import Any

from cutebuild.schedules.files import MOST_BYTES, read_text
from cutebuild.spec.errors import describe_fix
from cutebuild.spec.formats import FORMATS
from cutebuild.trtllm import dump, mapping
from cutebuild.trtllm.options import OPTIONS


@dataclass(frozen=True)
class GemmOptions:
    """The product is tokens times weight, shaped as their C: A·Bᵀ, or B·Aᵀ with transposed output."""

    request: dict[str, Any]
    ignored: dict[str, str]  # the hints that were given, each with what it is about
    notes: list[str]  # on tuning that the rules here did not allow
    _values: dict[str, Any] = field(repr=False)

    def arguments(
        self,
        *,
        a: Any = None,
        b: Any = None,
        sf_a: Any = None,
        sf_b: Any = None,
        sparsity_info_a: Any = None,
        bias: Any = None,
        per_token_sf_a: Any = None,
        per_token_sf_b: Any = None,
        scale_c: Any = None,
        scale_act: Any = None,
    ) -> dict[str, Any]:
        """Keywords for the kernel's call, from any of the tensors of their KernelParams, in their layouts.

        A shuffled or BlockMajorK weight is copied, so convert the weight's tensors once and keep the result.
        """
        from cutebuild.trtllm import tensors

        o, found = self._values, {"output_scale": scale_c, "activation_scale": scale_act}
        if sparsity_info_a is not None and (a is None or o["mSparsityA"] == "Dense"):
            cause = "without a: pass them together" if a is None else "but mSparsityA is Dense: leave it out"
            raise TypeError(f"sparsity_info_a was given {cause}")
        for name, data, scales, per_row in (("A", a, sf_a, per_token_sf_a), ("B", b, sf_b, per_token_sf_b)):
            is_weight = name == mapping.weight(o)
            if data is not None:
                operand = tensors.operand(o, name, data, scales, sparsity_info_a)
                found |= {"b": operand.T} if is_weight else {"a": operand}
            elif scales is not None:
                raise TypeError(f"sf_{name.lower()} was given without {name.lower()}: pass them together")
            if per_row is not None:
                found["channel_scales" if is_weight else "token_scales"] = tensors.vector(o, name, per_row)
        if a is not None and FORMATS[self.request["d"]].has_global_scale:
            found["out_global_scale"] = 1.0  # their kernels have none, and leave it to scale_c
        if bias is not None:
            found["bias"] = tensors.bias(o, bias)
        return {keyword: value for keyword, value in found.items() if value is not None}

    def __str__(self) -> str:
        request = {key: str(value) if key == "epilogue" else value for key, value in self.request.items()}
        lines = [f"The request: {describe_fix(request)}", *self.notes]
        if self.ignored:
            lines.append(f"Ignored, as hints that cannot change the result: {', '.join(self.ignored)}")
        return "\n".join(textwrap.fill(line, 110, subsequent_indent="  ") for line in lines)


def from_text(text: str, source: object, arch: Any = None, kernel: str | None = None) -> GemmOptions:
    try:
        given, chip = dump.parse(text, kernel)
    except ValueError as error:
        raise ValueError(f"{source} is not a dump of GemmOptions: {error}") from None
    values = mapping.completed(given)
    request, notes = mapping.to_request(values, arch or chip)
    ignored = {name: OPTIONS[name].meaning for name in given if OPTIONS[name].fate == "ignored"}
    return GemmOptions(request, ignored, notes, values)


def read_gemm_options(
    source: str | os.PathLike[str], *, arch: Any = None, kernel: str | None = None
) -> GemmOptions:
    """Read what `dumpOptions` printed, or a generated header's entry, from a file or from the text itself.

    `kernel` names one entry of a header that lists several. An entry names its chip.
    A dump names no chip, so `arch` is by default the first from "sm100" on with its MMA. A debugging aid, a
    hook into TensorRT-LLM's runtime, or a product that has no kernel here raises `IllegalConfig`.
    """
    if isinstance(source, str) and ("=" in source or "/*" in source) and not os.path.exists(source):
        if len(source) > MOST_BYTES:
            raise ValueError(f"the text is longer than {MOST_BYTES:,} characters, which no dump is")
        return from_text(source, "the text", arch, kernel)
    return from_text(read_text(source), source, arch, kernel)

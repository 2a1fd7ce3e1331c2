"""A machine that does what `cutebuild.spec.abi` says a GEMM's arguments mean, with no kernel.

It tests the runtime's half of that contract in milliseconds. It reaches memory only through the addresses
and pitches that it is given, and only inside the tensors that the launch names.
"""

import contextlib
import functools
from unittest import mock

import torch

import cutebuild as cb
from cutebuild.epilogue import evaluate
from cutebuild.ops import kernel_cache
from cutebuild.quantization import elements, prepared
from cutebuild.runtime import cache, jobs, machine
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.program import GemmProgram
from cutebuild.runtime.resources import Resources
from cutebuild.spec import abi, sums
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import aux_tensors, fusion, gating


def uncompiled(**request):
    return _without_kernel.__wrapped__(cb.select(**request))


def without_arguments(prefixes, **request):
    """As an older release built it, whose kernels did not take these."""
    plan = cb.select(**request)
    arguments = {name: kind for name, kind in abi.arguments(plan).items() if not name.startswith(prefixes)}
    return Gemm(
        plan, Kernel(GemmProgram(plan), Resources(0, 0, 0, 0, 0), " ".join(arguments), b"", b""), arguments
    )


@functools.cache
def _without_kernel(plan):
    kernel = Kernel(GemmProgram(plan), Resources(0, 0, 0, 0, 0), "", b"", b"")
    return Gemm(plan, kernel, abi.arguments(plan))


def forget():
    """As a new process would."""
    for memory in (kernel_cache.chosen, kernel_cache.bundled, jobs.kernels, cache._loaded):
        memory.clear()
    kernel_cache._built.cache_clear()
    kernel_cache.reconsider()


@contextlib.contextmanager
def following_the_abi(arch):
    """In the block `matmul` and its kin compile nothing."""
    with (
        machine.using(stand_in := AbiMachine(arch)),
        mock.patch("cutebuild.ops.kernel_cache._built", lambda plan, folder: _without_kernel(plan)),
        mock.patch("cutebuild.ops.kernel_cache.chosen", {}),
    ):
        yield stand_in


class AbiMachine:
    def __init__(self, arch):
        self.arch, self.launches, self.plans, self.elsewhere = arch, [], [], {}

    def gpu(self, index):
        return machine.Gpu(index, self.arch, 4, "a stand-in", 1 << 20)

    def local_gpu(self):
        return self.gpu(0)

    def gpu_of(self, tensor):
        return self.gpu(self.elsewhere.get(tensor.data_ptr(), 0))

    def stream(self, gpu):
        return 0

    def max_clusters(self, kernel, gpu, ctas_per_cluster):
        return 2

    def launch(self, kernel, gpu, arguments, tensors):
        plan = kernel.program.plan
        lacks = len(arguments) < len(abi.arguments(plan))  # see `without_arguments`
        named = dict(zip(kernel.ptx.split() if lacks else abi.arguments(plan), arguments, strict=True))
        self.launches.append(named)
        self.plans.append(plan)
        assert min(named.get(name, 1) for name in ("m", "n", "k", "batches", "clusters", "band")) >= 1
        for batch in range(named["batches"]):
            if plan.group_by == "list":
                own = {name.split(".")[0]: x for name, x in named.items() if name.endswith(f".{batch}")}
                _Batch(plan, named | own, tensors, 0).run()
            else:
                _Batch(plan, named, tensors, batch).run()


class _Batch:
    def __init__(self, plan, named, tensors, index):
        self.plan, self.named, self.tensors, self.index = plan, named, tensors, index

    def lines(self, name, count, size, pitch=None, first=False):
        """`count` lines of `size` bytes, as a view."""
        address = self.named[name] + (0 if first else self.index * self.named[f"{name}_batch_pitch"])
        pitch = self.named[f"{name}_pitch"] if pitch is None else pitch
        for storage in (tensor.untyped_storage() for tensor in self.tensors):
            start = address - storage.data_ptr()
            if 0 <= start <= storage.nbytes() - (count - 1) * pitch - size:
                return torch.empty(0, dtype=torch.uint8).set_(storage, start, (count, size), (pitch, 1))
        raise AssertionError(f"{name} reaches outside the launch's tensors")

    def storage(self, name, rows, columns):
        format = FORMATS[getattr(self.plan, name)]
        row_major = getattr(self.plan, f"layout_{name}") == "row"
        count, length = (rows, columns) if row_major else (columns, rows)
        alignment = min(16, getattr(self.plan, f"align_{name}") * format.bits // 8)
        assert all(self.named[name + part] % alignment == 0 for part in ("", "_pitch", "_batch_pitch"))
        return format, row_major, length, self.lines(name, count, length * format.bits // 8)

    def matrix(self, name, rows, columns):
        format, row_major, length, lines = self.storage(name, rows, columns)
        element = format.element
        if format.is_dynamic:
            (element,) = (x for x, code in abi.FORMAT_CODES.items() if code == self.named[f"{name}_format"])
        if format.is_prepared:
            lines = prepared.restore(lines, element)
        if format.bits < 8:
            values = elements.decode(elements.unpack(lines, format.bits, length), element)
        else:
            values = _as(lines, element)
        return values.double() if row_major else values.double().T

    def vector(self, name, count, element):
        return _as(self.lines(name, count, FORMATS[element].bits // 8), element).double()[:, 0]

    def scaled(self, name, values):
        """`values` are [rows, K]."""
        format, (rows, k) = FORMATS[getattr(self.plan, name)], values.shape
        if not format.scale:
            return values
        r, block = torch.arange(rows)[:, None], torch.arange(k) // format.block
        if format.is_blockwise:
            pitch, step = (self.named[f"{name}_scales_{x}"] for x in ("pitch", "block_pitch"))
            first, size = r // format.block_rows * pitch + block * step, 4
            length = int(first.max()) + size
        else:
            size, tiles = format.scale_bytes, -(-k // format.atom_k)
            c, length = block * size, -(-rows // 128) * tiles * 512
            first = (r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        codes = self.lines(f"{name}_scales", 1, length, pitch=0)[0][first[..., None] + torch.arange(size)]
        if format.zero_points:
            values, codes = values - (codes[..., 2].int() - 2 ** (format.bits - 1)), codes[..., :2]
        return values * elements.decode(codes.contiguous(), format.scale)[..., 0]

    def input(self, aux, m, n):
        columns = aux.columns_at(n // 2 if gating(self.plan.epilogue) else n)
        if aux.axes != "mn":
            return self.vector(aux.name, {"": 1, "m": m, "n": columns}[aux.axes], aux.dtype)
        if aux.name != "c":
            return _as(self.lines(aux.name, m, columns * FORMATS[aux.dtype].bits // 8), aux.dtype).double()
        return self.matrix("c", m, columns) if self.named["c"] else 0

    def output(self, aux, values, rows):
        """Row-major, or one amax, or a sum. That of a group's columns is of its rows alone."""
        if aux.op == "sum":
            values = values.reshape(-1)
            before = 0 if sums.is_stored(aux) else self.vector(aux.name, len(values), "f32")
            values, rows = (values + before)[:, None], rows if aux.axes == "m" else slice(None)
        if aux.op == "amax":
            values, rows = values.maximum(self.vector(aux.name, 1, "f32"))[None], slice(None)
        data = values.to(elements.STORAGE[aux.dtype]).contiguous().view(torch.uint8)
        self.lines(aux.name, *data.shape)[rows] = data[rows]

    def group(self, axis):
        """The part of M or K that this batch covers."""
        if self.plan.group_by != axis:
            return slice(None)
        ends = [
            0,
            *self.lines("offs", self.named["batches"], 4, first=True).contiguous().view(torch.int32)[:, 0],
        ]
        return slice(ends[self.index], ends[self.index + 1])

    def run(self):
        plan, named = self.plan, self.named
        m, n, k = named["m"], named["n"], named["k"]
        a, b = self.scaled("a", self.matrix("a", m, k)), self.scaled("b", self.matrix("b", k, n).T)
        inputs = named | {
            name: self.input(aux, m, n) if name in named else 1.0 for name, aux in aux_tensors(plan).items()
        }
        depth, rows = self.group("k"), self.group("m")
        outputs = evaluate(fusion(plan), a[:, depth] @ b[:, depth].T, **inputs)
        result = outputs.pop("d")
        if plan.group_by == "m" and (over_rows := [x.name for x in sums.sums_of(plan) if x.axes != "m"]):
            own = inputs | {x: inputs[x][rows] for x, aux in aux_tensors(plan).items() if aux.axes[:1] == "m"}
            of_group = evaluate(fusion(plan), a[rows] @ b.T, **own)
            outputs |= {name: of_group[name] for name in over_rows}
        for name, values in outputs.items():
            self.output(aux_tensors(plan)[name], values, rows)
        format, row_major, _, lines = self.storage("d", *result.shape)
        result = (result if row_major else result.T).to(elements.STORAGE[format.element])
        result = result.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        lines[rows] = result.view(lines.shape)[rows]
        if named.get("zero_rest") and self.index == named["batches"] - 1:
            lines[rows.stop :] = 0


def _as(lines, element):
    return lines.contiguous().view(-1).clone().view(elements.STORAGE[element]).view(len(lines), -1)

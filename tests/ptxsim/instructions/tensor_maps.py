"""Finding the tensor map that an operand points to, editing it, and the fences that publish an edit."""

from dataclasses import replace

import numpy as np

from ptxsim import tensor_map
from ptxsim.errors import BadAddress, MissingFence, Unsupported, require
from ptxsim.instructions import flags, places
from ptxsim.instructions.table import CTA, Execute, instruction
from ptxsim.lanes import in_lane
from ptxsim.parser import Instruction
from ptxsim.tensor_map import MAP_BYTES, TensorMap
from ptxsim.warp import Warp

# As tensormap.replace numbers them, which is not as the driver does.
_ELEMENTS = (*tensor_map.ELEMENTS[:8], "f32.ftz", "f64", "bf16", *tensor_map.ELEMENTS[11:])
_LISTS = {"global_dim": "shape", "global_stride": "strides", "box_dim": "box"}


def _storage(w: Warp, ins: Instruction, space: str | None, address: int, verb: str) -> np.ndarray:
    if space is None:
        space, address = places.from_generic(address)
    if address % 64:
        raise BadAddress(f"a tensor map at {address:#x}, which is not a multiple of 64")
    if space == "global":
        return places.global_bytes(w, address, MAP_BYTES, verb, w.stamp(ins), 0)
    if space == "param":
        if address + MAP_BYTES > w.program.parameter_bytes or verb == "write":
            raise BadAddress(f"a {verb} of a tensor map at byte {address} of the parameters")
        return w.grid.parameters[address : address + MAP_BYTES]
    offset = places.own_offset(w, address)
    places.touch(w, w.cta, w.program.shared.span(offset, MAP_BYTES), verb, w.stamp(ins))
    return w.cta.bytes[offset : offset + MAP_BYTES]


def find(w: Warp, ins: Instruction, address: int) -> TensorMap:
    """The map that a copy uses. One in global memory that a kernel wrote needs both tensormap fences."""
    space = places.from_generic(address)[0]
    require(space in ("param", "global"), "a copy's tensor map must be a parameter or in global memory")
    data = _storage(w, ins, None, address, "read").tobytes()
    if space == "global" and (writer := w.world.memory.last_write(address)):
        released = w.world.map_releases.get(writer.warp, 0)
        if released < writer.time:
            raise MissingFence(
                f"no fence.proxy.tensormap::generic.release follows the map's edit\n  by {writer}"
            )
        if w.cta.map_acquires.get(address, 0) < writer.time:
            raise MissingFence(
                f"no fence.proxy.tensormap::generic.acquire follows the map's edit\n  by {writer}"
            )
    return tensor_map.from_bytes(data)


@instruction(r"prefetch(?:\.param|\.const)?\.tensormap")
def _(ins: Instruction) -> Execute:
    """A hint."""
    return lambda w: None


@instruction(rf"tensormap\.replace\.tile\.(\w+)(?:\.(global|{CTA}))?\.b1024\.b(32|64)")
def _(ins: Instruction, name: str, space: str | None, bits: str) -> Execute:
    source = ins.operands[-1].slot(int(bits))
    if name not in (*_LISTS, "global_address", "elemtype", "swizzle_mode"):
        raise Unsupported(f"replacing a tensor map's {name}")

    def changes(old: TensorMap, value: int) -> dict[str, object]:
        if name in _LISTS:
            values = getattr(old, _LISTS[name])
            return {
                _LISTS[name]: tuple(value if i == ins.operands[1].number else x for i, x in enumerate(values))
            }
        if name == "global_address":
            return {"address": value}
        return {"element": _ELEMENTS[value]} if name == "elemtype" else {"span": (0, 32, 64, 128)[value]}

    def execute(w: Warp) -> None:
        for lane in w.lanes:
            data = _storage(w, ins, space, w.address(ins.operands[0], lane), "write")
            old = tensor_map.from_bytes(data.tobytes(), False)
            data[:] = np.frombuffer(
                replace(old, **changes(old, in_lane(w.regs[source], lane))).to_bytes(), np.uint8
            )

    return execute


def _release(w: Warp, scope: str) -> None:
    w.world.map_releases[w] = w.world.time
    flags.fence(w, scope, acquires=False)


@instruction(
    r"tensormap\.cp_fenceproxy\.global\.shared::cta\.tensormap::generic\.release\.(cta|cluster|gpu|sys)\.sync\.aligned",
    collective=True,
)
def _(ins: Instruction, scope: str) -> Execute:
    def execute(w: Warp) -> None:
        to, source = (w.address(x, w.lanes[0]) for x in ins.operands[:2])
        _storage(w, ins, "global", to, "write")[:] = _storage(w, ins, "shared", source, "read")
        _release(w, scope)

    return execute


@instruction(r"fence\.proxy\.tensormap::generic\.(release|acquire)\.(cta|cluster|gpu|sys)")
def _(ins: Instruction, order: str, scope: str) -> Execute:
    def acquire(w: Warp) -> None:
        for lane in w.lanes:
            w.cta.map_acquires[w.address(ins.operands[0], lane)] = w.world.time

    return acquire if order == "acquire" else lambda w: _release(w, scope)

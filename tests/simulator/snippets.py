"""Small kernels written in PTX, for the tests of the machine itself."""

import struct

import torch
from ptxsim import simulating
from ptxsim.launch import Launch
from ptxsim.tensor_map import TensorMap


def kernel(body, parameters, arch):
    """`arg<i>`, `tid`, `warp`, `cta` and `smem` are set. r<n>, d<n>, h<n> and p<n> are free registers."""
    declarations, loads = [], []
    for i, parameter in enumerate(parameters):
        if isinstance(parameter, TensorMap):
            declarations.append(f".param .align 64 .b8 param{i}[128]")
            loads.append(f"cvta.param.u64 arg{i}, param{i};")
        else:
            declarations.append(f".param .u64 param{i}")
            loads.append(f"ld.param.b64 arg{i}, [param{i}];")
    return f"""
        .version 8.8
        .target sm_{arch[2:]}a
        .address_size 64
        .extern .shared .align 1024 .b8 dynamic[];
        .visible .entry snippet({", ".join(declarations)}) {{
        .reg .b32 r<200>, tid, warp, cta, smem; .reg .b64 d<40>, arg<8>; .reg .b16 h<8>; .reg .pred p<8>;
        {" ".join(loads)}
        mov.u32 tid, %tid.x; shr.u32 warp, tid, 5; mov.u32 cta, %ctaid.x; mov.u32 smem, dynamic;
        {body}
        }}"""


def _packed(parameter):
    if isinstance(parameter, TensorMap):
        return parameter.to_bytes()
    return struct.pack("<Q", parameter.data_ptr() if isinstance(parameter, torch.Tensor) else parameter)


def execute(simulator, body, *parameters, threads=32, ctas=1, cluster=1, smem=4096, memory=(), **options):
    """`memory` is what the kernel may touch beside the tensors among its parameters."""
    shapes = (ctas, 1, 1), (threads, 1, 1), tuple(map(_packed, parameters)), smem, (cluster, 1, 1)
    tensors = [*memory, *(x for x in parameters if isinstance(x, torch.Tensor))]
    simulator.execute(kernel(body, parameters, simulator.arch), Launch(*shapes, **options), tensors)


def run(body, *parameters, arch="sm100", seed=0, strict=True, sms=4, **options):
    with simulating(arch, sms=sms, seed=seed, strict=strict) as simulator:
        execute(simulator, body, *parameters, **options)


def words(count, value=0):
    return torch.full((count,), value, dtype=torch.int32)


def wait(barrier, parity):
    test = f"mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {parity};"
    return f"{{ .reg .pred done; AGAIN: {test} @!done bra AGAIN; }}"


def own_word(register, base):
    """Sets `register` to the address of this thread's word of a tensor."""
    return f"mad.wide.u32 {register}, tid, 4, {base};"

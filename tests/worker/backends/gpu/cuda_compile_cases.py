"""Compiles the CUDA kernels for real cards, without one. test_cuda.py runs this file with TRITON_INTERPRET unset.

The launches are those of a real recording, at the shapes of Qwen3-30B-A3B, on tensors that have no memory.
"""

from dataclasses import replace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from numoe.checkpoint.config import Clamp, Delta, Routing
from numoe.checkpoint.weight_types import F16, F32, NATIVE, Q4_0, Q8_0
from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu.cuda import kernels
from numoe_worker.backends.gpu.cuda.launches import OPTIONS, Launcher
from numoe_worker.backends.gpu.device import Scratch, Sizes
from numoe_worker.checks import plain_attention

# The most shared memory that one program may have, from CUDA's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
POINTERS = {torch.uint8: "*u8", torch.int32: "*i32", torch.float16: "*fp16", torch.float32: "*fp32"}
MEMORY = torch.empty(64, dtype=torch.uint8, device="meta")


class NoDevice:
    def allocate(self, size):
        return MEMORY

    def write(self, memory, offset, data):
        pass


def rows(width):
    return ops.DeviceRows(MEMORY, width, False)


def project(kind):
    return ops.Project(rows(2048), rows(4096), ops.Slab(MEMORY, kind, 4096, 2048, 0))


def attend(size, heads, group):
    queries, keys = rows(heads * group * size), rows(heads * size)
    return ops.Attend(
        queries, keys, keys, queries, ops.Cache(MEMORY, MEMORY, range(heads)), plain_attention(size), MEMORY
    )


def block():
    x, gate, down = (
        rows(2048),
        (ops.Slab(MEMORY, Q4_0, 768, 2048, 0, 128),),
        (ops.Slab(MEMORY, Q4_0, 2048, 768, 0, 128),),
    )
    yield from (ops.Norm(x, x, MEMORY, 2048, 1e-6), ops.Add(x, x, 1.0), ops.KeepOutputs(x, x), attend(128, 4, 8))
    yield from (project(F32), ops.Choose(rows(128), rows(16), Routing(8), MEMORY))
    yield ops.Experts(x, rows(16), x, gate, gate, down, 128, MEMORY, MEMORY)
    yield from (ops.Gate(x, x, True), ops.Splice(x, x, 16, 64, 0, 64))
    yield ops.Recur(rows(8256), rows(4096), Delta(16, 32, 128, 4, True), MEMORY, MEMORY, MEMORY, MEMORY)


def compile_all(recorded, architecture):
    """Returns the compiled kernels, by name."""
    launcher, compiled = Launcher(Sizes(2048, 4096, MEMORY), Scratch(NoDevice())), {}
    for launch in (launch for op in recorded for launch in launcher.of(op)):
        pointers = dict(zip(launch.kernel.arg_names, (POINTERS[x.dtype] for x in launch.tensors), strict=False))
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
        source = ASTSource(
            launch.kernel, pointers | dict.fromkeys(launch.constants, "constexpr"), launch.constants, aligned
        )
        kernel = triton.compile(source, GPUTarget("cuda", architecture, 32), OPTIONS)
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES[architecture], launch.constants
        compiled[kernel.name] = kernel
    return compiled


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_kernel_of_a_block(architecture):
    compiled = compile_all(block(), architecture)
    modules = (kernels.attention, kernels.delta, kernels.products, kernels.routing, kernels.rows)
    every = {
        name for m in modules for name, x in vars(m).items() if isinstance(x, triton.JITFunction) and name[0] != "_"
    }
    assert set(compiled) == every - {"decode"}
    assert all("mma" in compiled[name].asm["ptx"] for name in ("matrix_matrix", "attend"))


@pytest.mark.parametrize(
    ("turn", "kind"), list(enumerate(NATIVE.values())), ids=lambda value: getattr(value, "name", "")
)
def test_every_weight_type(turn, kind):
    """A type changes only the decoding, so the architectures take turns."""
    assert len(compile_all([project(kind)], list(SHARED_BYTES)[turn % 4])) == 2


@pytest.mark.parametrize("kind", [F16, Q8_0], ids=lambda kind: kind.name)
def test_the_largest_head_fits_the_smallest_shared_memory(kind):
    """DeepSeek-V3's."""
    op = attend(576, 1, 128)
    latent = replace(plain_attention(576, True, 64), rope_at=512, latent_size=512)
    cache = replace(op.cache, key_type=kind, value_type=kind)
    assert compile_all([replace(op, attention=latent, out=rows(128 * 512), cache=cache)], 120)


def test_what_only_some_families_have():
    op, gate = attend(64, 8, 8), (ops.Slab(MEMORY, F32, 64, 64, 0, 32),)
    cache, x = replace(op.cache, key_type=Q4_0), rows(64)
    recorded = [
        replace(op, attention=replace(op.attention, window=128), sinks=MEMORY, cache=cache),
        ops.Choose(rows(256), rows(16), Routing(8, True, True, 2.5, 8, 4), MEMORY, MEMORY),
        ops.Experts(x, rows(8), x, gate, gate, (), 32, MEMORY, MEMORY, (MEMORY,) * 3, Clamp(7, 1.7)),
    ]
    assert compile_all(recorded, 89)

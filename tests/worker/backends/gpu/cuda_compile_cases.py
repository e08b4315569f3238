"""Compiles the CUDA kernels for real cards, without a card. test_cuda.py runs this file with the interpreter off.

The launches are those of a real recording, at the shapes of Qwen3-30B-A3B, on tensors that have no memory.
"""

import inspect
import re
import subprocess
import tempfile
from array import array
from dataclasses import replace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.shape_files import write_shape
from numoe.checkpoint.weight_types import F16, F32, NATIVE, Q4_0, Q8_0
from numoe.graph.parameters import Activation, ActivationKind, Routing, Scoring
from numoe.models.reading import open_model
from numoe.partition import whole_graph
from numoe_native import ffi
from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu.backend import GpuBackend
from numoe_worker.backends.gpu.cuda import launches, placed_launches
from numoe_worker.backends.gpu.cuda.launches import Launcher
from numoe_worker.backends.gpu.device import Scratch, Sizes
from numoe_worker.backends.host.recorder import Recorder
from numoe_worker.backends.protocol import CacheSettings
from numoe_worker.checks.sequences import plain_attention

# The most shared memory that one program may have, from CUDA's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
ARCHITECTURES = list(SHARED_BYTES)
POINTER_TYPES = {torch.uint8: "*u8", torch.int32: "*i32", torch.float16: "*fp16", torch.float32: "*fp32"}
MEMORY = torch.empty(64, dtype=torch.uint8, device="meta")


class NoDevice:
    largest = 1 << 40

    def __init__(self):
        self.recorded = []

    def prepare(self, submission, sizes):
        self.recorded += submission.ops

    def allocate(self, size):
        return MEMORY

    def write(self, memory, offset, data):
        pass


def rows(width):
    return ops.DeviceRows(MEMORY, width, only_outputs=False)


def project(kind):
    return ops.Project(rows(2048), rows(4096), ops.Slab(MEMORY, kind, columns=4096, depth=2048, first=0))


def attend(head_size, kv_heads, group):
    queries = rows(kv_heads * group * head_size)
    keys = rows(kv_heads * head_size)
    cache = ops.Cache(MEMORY, MEMORY, range(kv_heads))
    return ops.Attend(queries, keys, keys, queries, cache, plain_attention(head_size), MEMORY)


def every_operation():
    hidden = rows(2048)
    gate = (ops.Slab(MEMORY, Q4_0, columns=768, depth=2048, first=0, capacity=128),)
    down = (ops.Slab(MEMORY, Q4_0, columns=2048, depth=768, first=0, capacity=128),)
    return [
        ops.Norm(hidden, hidden, MEMORY, 2048, 1e-6),
        ops.Add(hidden, hidden, 1.0),
        ops.KeepOutputs(hidden, hidden),
        attend(head_size=128, kv_heads=4, group=8),
        project(F32),
        ops.Route(rows(128), rows(16), Routing(8), MEMORY),
        ops.Experts(hidden, rows(16), hidden, gate, gate, down, 128, MEMORY, MEMORY),
        ops.Gate(hidden, hidden, is_silu=True),
        ops.Splice(hidden, hidden, runs=16, size=64, x_at=0, out_at=64),
    ]


def operations_of(shape, layers, folder):
    """Records some blocks of a published model's shape."""
    write_shape(folder / "m.gguf", shape, layers, lambda *_: None, has_weights=False)
    model = open_model(folder / "m.gguf")
    divisors = model.checkpoint.tensors.get("rope_freqs.weight")
    if divisors:
        with open(folder / "m.gguf", "r+b") as file:
            file.seek(divisors.extents[0].offset)
            file.write(array("f", [1] * divisors.shape[0]))
    device = NoDevice()
    recorder = Recorder(ffi.new("NmStep *", {"pages": 1}), step_rows=64)
    backend = GpuBackend(device, recorder, model.checkpoint, CacheSettings(pages=128, slots=2))
    with recorder.program():
        for operation in backend.start_graph(whole_graph(model, range(layers))).operations:
            backend.record(operation)
    return [op for op in device.recorded if not isinstance(op, ops.Project)]


def compile_launch(launch, architecture):
    signature = {}
    alignments = {}
    for index, tensor in enumerate(launch.tensors):
        signature[launch.kernel.arg_names[index]] = POINTER_TYPES[tensor.dtype]
        alignments[(index,)] = [["tt.divisibility", 16]]
    for name in launch.constants:
        signature[name] = "constexpr"
    source = ASTSource(launch.kernel, signature, launch.constants, alignments)
    kernel = triton.compile(source, GPUTarget("cuda", architecture, 32), launch.options)
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= SHARED_BYTES[architecture], launch.constants
    if kernel.name == "matrix_matrix" and launch.constants["TYPE"] != "F32":
        assert multiplies_halves(kernel)
        assert not spilled_bytes(kernel), launch.constants
    return kernel


def multiplies_halves(kernel):
    return re.search(r"mma\S*\.f32\.f16\.f16|tcgen05\.mma\S*kind::f16", kernel.asm["ptx"])


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_all(recorded, architecture):
    """Returns the compiled kernels, by name."""
    launcher = Launcher(Sizes(2048, 4096, MEMORY, slots=2), Scratch(NoDevice()))
    compiled = {}
    for op in recorded:
        for launch in launcher.launches_for(op):
            kernel = compile_launch(launch, architecture)
            compiled[kernel.name] = kernel
    return compiled


def names_of_all_kernels():
    names = set()
    for module in (launches, placed_launches):
        names.update(re.findall(r"Launch\(\s*(?:\w+\.)+(\w+),", inspect.getsource(module)))
    return names


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_of_a_block(architecture):
    compiled = compile_all(every_operation(), architecture)
    assert "mma" in compiled["matrix_matrix"].asm["ptx"]
    assert multiplies_halves(compiled["attend"])
    assert not spilled_bytes(compiled["attend"])


def test_the_layers_of_published_models(tmp_path):
    """The architectures take turns, and those with the least shared memory get the largest heads."""
    cases = [("qwen4", 4, 80), ("nemotron", 6, 90), ("gemma4", 6, 89), ("deepseek4", 3, 120), ("glm5next", 4, 120)]
    compiled = compile_all(every_operation(), 80)
    for shape, layers, architecture in cases:
        compiled |= compile_all(operations_of(shape, layers, tmp_path), architecture)
    assert set(compiled) >= names_of_all_kernels() > {"recur", "pool", "attend_to_entries"}


@pytest.mark.parametrize("kind", NATIVE.values(), ids=lambda kind: kind.name)
def test_every_weight_type(kind):
    """A type changes only the decoding, so the architectures take turns."""
    turn = list(NATIVE.values()).index(kind)
    assert len(compile_all([project(kind)], ARCHITECTURES[turn % len(ARCHITECTURES)])) == 2


@pytest.mark.parametrize("kind", [F16, Q8_0], ids=lambda kind: kind.name)
def test_the_largest_head_fits_the_smallest_shared_memory(kind):
    """The head is DeepSeek-V3's."""
    op = attend(head_size=576, kv_heads=1, group=128)
    latent = replace(plain_attention(576, True, 64), rope_at=512, latent_size=512)
    cache = replace(op.cache, key_type=kind, value_type=kind)
    assert compile_all([replace(op, attention=latent, out=rows(128 * 512), cache=cache)], 120)


def test_what_only_some_families_have():
    op = attend(head_size=64, kv_heads=8, group=8)
    cache = replace(op.cache, key_type=Q4_0)
    hidden = rows(64)
    gate = (ops.Slab(MEMORY, F32, columns=64, depth=64, first=0, capacity=32),)
    biases = (MEMORY, MEMORY, MEMORY)
    recorded = [
        replace(op, attention=replace(op.attention, window=128), sinks=MEMORY, cache=cache),
        ops.Route(rows(256), rows(16), Routing(8, True, Scoring.SIGMOID, 2.5, 8, 4), MEMORY, MEMORY),
        ops.Experts(
            hidden,
            rows(8),
            hidden,
            gate,
            gate,
            (),
            32,
            MEMORY,
            MEMORY,
            biases,
            Activation(ActivationKind.CLAMPED_SWIGLU, 7, 1.7),
        ),
    ]
    assert compile_all(recorded, 89)

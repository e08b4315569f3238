"""The GPU part of `make hardware-check`. It needs only numpy, and torch and triton or wgpu.

There are no workers here, so a backend runs the model's graph directly.
"""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.report import Report
from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.checkpoint.weight_types import Q4_0
from numoe.errors import InputError
from numoe.graph.builder import GraphBuilder
from numoe.graph.parameters import Rope, Routing
from numoe.graph.rows import Rows
from numoe.models.model import LanguageModel
from numoe.models.sublayers.attention import GroupedQueryAttention, HeadNorms
from numoe.models.sublayers.base import Module, RmsNorm
from numoe.models.sublayers.feed_forward import MixtureOfExperts, RoutedExperts, Router
from numoe.models.sublayers.residual import PreNorm
from numoe.models.sublayers.vocabulary import OutputLayer, OutputProjection, TokenEmbedding
from numoe.plan import OUTPUT
from numoe.step import Sampler, SequenceRows
from numoe_worker.backends.gpu.device import Found, backend_named
from numoe_worker.checks.harness import CACHE, Array, Harness, Stored, open_gpu, stored_floats
from numoe_worker.checks.reference import error_of
from numoe_worker.checks.suite import check_kernels
from numoe_worker.checks.tolerances import INT8_ERROR

PROMPT = 512
GENERATED = 128
_HOST_TRIALS = 21
_EPSILON = 1e-6
_ROPE = Rope(tuple(1e6 ** (-i / 64) for i in range(64)))
_BLOCK_BYTES = 360 << 20  # A block of Qwen3-30B-A3B takes this much, with its KV cache.
_SPARE_BYTES = 2 << 30


@dataclass(frozen=True)
class ModelSizes:
    """The defaults are Qwen3-30B-A3B's."""

    layers: int = 48
    hidden: int = 2048
    heads: int = 32
    kv_heads: int = 4
    experts: int = 128
    top_k: int = 8
    width: int = 768
    vocabulary: int = 151936


# Every row uses every expert, so that rounding flips no router.
SMALL = ModelSizes(layers=2, hidden=128, heads=4, kv_heads=2, experts=3, top_k=3, width=64, vocabulary=403)


def gpus_of(kind: str, report: Report, software: bool) -> Iterator[tuple[str, Found]]:
    try:
        found = backend_named(kind).find_gpus()
    except InputError as error:
        report.say(f"No {kind}: {error}")
        return
    for number, gpu in enumerate(found):
        if gpu.obstacle or (gpu.is_software and not software):
            report.say(f"Not checking {gpu.name}: {gpu.obstacle or 'it is software'}.")
        else:
            yield f"{kind}:{number}", gpu


def check_gpu(name: str, gpu: Found, report: Report) -> int:
    """Returns how many checks failed."""
    report.heading(f"{name}: {gpu.name}")
    checks = [(check.operation, check.error, check.allowed) for check in check_kernels(name)]
    report.errors([*checks, ("two blocks and the output layer, against the CPU", _model_error(name), 2 * INT8_ERROR)])
    layers = min(ModelSizes.layers, (gpu.free_bytes - _SPARE_BYTES) // _BLOCK_BYTES)
    if layers > 0 and not gpu.is_software:
        _time(name, ModelSizes(layers), gpu.bandwidth, report)
    if name.startswith("webgpu"):
        _time_host(name, report)
    return report.failures


def _model_of(sizes: ModelSizes) -> LanguageModel:
    """Its checkpoint has no tensors. The output layer is tied to the embeddings."""
    hidden = sizes.hidden
    attention = GroupedQueryAttention(
        hidden, sizes.heads, sizes.kv_heads, _ROPE.size, _ROPE, _ROPE.size**-0.5, norms=HeadNorms(_EPSILON)
    )
    router = Router(hidden, sizes.experts, Routing(sizes.top_k))
    mixture = MixtureOfExperts(router, None, RoutedExperts(hidden, sizes.experts, sizes.width))
    block = (
        PreNorm(RmsNorm("attn_norm", hidden, _EPSILON), attention),
        PreNorm(RmsNorm("ffn_norm", hidden, _EPSILON), mixture),
    )
    embedding = TokenEmbedding(hidden, sizes.vocabulary)
    output = OutputLayer(RmsNorm("output_norm", hidden, _EPSILON), OutputProjection(hidden, sizes.vocabulary, True))
    return LanguageModel("qwen3moe", Checkpoint(Path(), {}), 40960, embedding, (block,) * sizes.layers, output)


def _random_weights(sizes: ModelSizes) -> dict[str, Stored]:
    """All blocks have the same values. A backend gives each block memory of its own."""
    rng = np.random.default_rng(0)
    by_stem: dict[str, Stored] = {}
    weights = {}
    for name, shape in _model_of(sizes).shapes().items():
        stem = name.split(".")[-2]
        if stem not in by_stem:
            by_stem[stem] = _random_tensor(rng, stem, shape)
        weights[name] = by_stem[stem]
    return weights


def _random_tensor(rng: np.random.Generator, stem: str, shape: tuple[int, ...]) -> Stored:
    deviation = shape[-1] ** -0.5
    if len(shape) == 1:
        return stored_floats(np.ones(shape))
    if stem == "ffn_gate_inp":
        return stored_floats(rng.normal(0, deviation, shape))
    blocks = rng.integers(0, 256, (int(np.prod(shape)) // Q4_0.block_weights, Q4_0.block_bytes), np.uint8)
    blocks.view(np.float16)[:, 0] = rng.choice([-0.2, 0.2], len(blocks)) * deviation
    return Stored(Q4_0, shape, blocks.tobytes())


def _harness(name: str, sizes: ModelSizes, weights: dict[str, Stored]) -> Harness:
    """It goes from embedded rows to the last row's logits."""
    tensors = {key: Tensor(stored.shape, stored.type, stored.type, ()) for key, stored in weights.items()}
    model = replace(_model_of(sizes), checkpoint=Checkpoint(Path(), tensors))

    def build(graph: GraphBuilder, x: Rows) -> Rows:
        def run_whole(layer: int, modules: Sequence[Module], inputs: Sequence[Rows]) -> list[Rows]:
            return [model.build_shard(graph, model.whole_shard(module.kind, layer), inputs) for module in modules]

        residual = model.build_layers(graph, range(model.layers), x, run_whole)
        assert residual
        normed = graph.norm(residual, "output_norm.weight", _EPSILON)
        return model.build_shard(graph, model.whole_shard(OUTPUT, model.layers), [normed])

    return Harness(name, weights, [sizes.hidden], build)


def _step(harness: Harness, rows: Array, position: int) -> Array:
    sequence = SequenceRows([0] * len(rows), position, range(CACHE.pages), sampler=Sampler())
    return harness.run(rows, sequences=[sequence])


def _model_error(name: str) -> float:
    """It runs a prompt, and then tokens. CUDA captures the first token as a graph, and the others replay it."""
    rows = np.random.default_rng(1).normal(size=(43, SMALL.hidden))
    weights = _random_weights(SMALL)
    gpu = _harness(name, SMALL, weights)
    cpu = _harness("portable", SMALL, weights)
    steps = [(rows[:40], 0), *((rows[at : at + 1], at) for at in range(40, 43))]
    return max(error_of(_step(gpu, *step), _step(cpu, *step)) for step in steps)


def _time_host(name: str, report: Report) -> None:
    """Measures the processor time that a generated token costs the thread which drives WebGPU, whatever its widths."""
    sizes = replace(SMALL, layers=ModelSizes.layers)
    harness = _harness(name, sizes, _random_weights(sizes))
    device: Any = open_gpu(name)
    row = np.random.default_rng(3).normal(size=(1, sizes.hidden))
    trials = []
    for position in range(_HOST_TRIALS):
        device.overlapped_seconds = 0
        started = time.thread_time()
        _step(harness, row, position)
        trials.append((time.thread_time() - started - device.overlapped_seconds, device.overlapped_seconds))
    exposed, overlapped = 1000 * np.median(trials, axis=0)
    report.say(
        f"At {sizes.layers} blocks, the host adds {exposed:.1f} ms to a token, and works {overlapped:.1f} ms more "
        "while the GPU does."
    )


def _time(name: str, sizes: ModelSizes, bandwidth: float, report: Report) -> None:
    weights = _random_weights(sizes)
    rows = np.random.default_rng(2).normal(size=(PROMPT, sizes.hidden))
    harness = _harness(name, sizes, weights)

    def seconds(rows: Array, position: int) -> float:
        started = time.perf_counter()
        _step(harness, rows, position)
        return time.perf_counter() - started

    prompt_seconds = statistics.median(seconds(rows, 0) for _ in range(4))
    token_seconds = statistics.median(seconds(rows[at : at + 1], at) for at in range(GENERATED))
    read_bytes = 0.0
    for stored in weights.values():
        read_bytes += len(stored.data) * (sizes.top_k / sizes.experts if len(stored.shape) == 3 else 1)
    rate = read_bytes / token_seconds
    fraction = f", {rate / bandwidth:.0%} of its memory's bandwidth" if bandwidth else ""
    report.say(
        f"{sizes.layers} blocks of Qwen3-30B-A3B's shape in Q4_0: {PROMPT / prompt_seconds:.0f} tokens/s for a prompt "
        f"of {PROMPT}, and {1 / token_seconds:.1f} generated. That reads {rate / 1e9:.0f} GB/s{fraction}."
    )

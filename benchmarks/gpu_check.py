"""The GPU part of `make hardware-check`. It needs only numpy, and torch and triton or wgpu.

There are no workers here: a backend runs the model's own code directly.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, cast

import numpy as np

from benchmarks.report import Report
from numoe.checkpoint import Checkpoint, Config
from numoe.checkpoint.config import Rope, Routing
from numoe.checkpoint.families.qwen3moe import FAMILY
from numoe.checkpoint.shapes import expected_shapes
from numoe.checkpoint.weight_types import F32, Q4_0
from numoe.errors import InputError
from numoe.plan import Shard, ShardKind
from numoe_worker.backends.gpu.device import Found, backend_named
from numoe_worker.backends.host.step import Segment
from numoe_worker.backends.protocol import Backend, R
from numoe_worker.checks import INT8_ERROR, check_kernels
from numoe_worker.checks.harness import ROOM, Array, Harness, Stored
from numoe_worker.checks.reference import error_of
from numoe_worker.models.decoder import Decoder

_ROPE = Rope(tuple(1e6 ** (-i / 64) for i in range(64)))
QWEN3 = Config("qwen3moe", 48, 2048, 32, 4, 128, 151936, 40960, 1e-6, 128**-0.5, _ROPE)
QWEN3 = replace(QWEN3, experts=128, expert_width=768, routing=Routing(8))
# Every row uses every expert, so that rounding flips no router.
SMALL = replace(
    QWEN3, layers=2, hidden=128, heads=4, kv_heads=2, experts=3, routing=Routing(3), expert_width=64, vocabulary=403
)
PROMPT, GENERATED = 512, 128
_BLOCK_BYTES = 360 << 20  # of QWEN3, with its KV cache
_SPARE_BYTES = 2 << 30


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
    layers = min(QWEN3.layers, (gpu.free_bytes - _SPARE_BYTES) // _BLOCK_BYTES)
    if layers > 0 and not gpu.is_software:
        _time(name, replace(QWEN3, layers=layers), gpu.bandwidth, report)
    return report.failures


class _WholeShares(Generic[R]):
    def __init__(self, model: Decoder[R]) -> None:
        self._model = model

    def send(self, kind: ShardKind, layer: int, *inputs: R) -> Callable[[], list[R]]:
        c = self._model.config
        sizes = {"attention": [c.kv_heads], "experts": [c.expert_width] * c.experts, "output": [c.vocabulary]}[kind]
        shard = Shard(0, layer, kind, tuple(map(range, sizes)))
        return lambda: [getattr(self._model, f"{kind}_share")(shard, *inputs)]


def _random_weights(config: Config) -> dict[str, Stored]:
    """All blocks have the same values, each in memory of its own."""
    rng, made = np.random.default_rng(0), dict[str, Stored]()

    def make(role: str, shape: tuple[int, ...]) -> Stored:
        if len(shape) == 1 or role == "ffn_gate_inp":
            values = np.ones(shape) if len(shape) == 1 else rng.normal(0, shape[-1] ** -0.5, shape)
            return Stored(F32, shape, values.astype(np.float32).tobytes())
        blocks = rng.integers(0, 256, (int(np.prod(shape)) // Q4_0.block_weights, Q4_0.block_bytes), np.uint8)
        blocks.view(np.float16)[:, 0] = rng.choice([-0.2, 0.2], len(blocks)) * shape[-1] ** -0.5
        return Stored(Q4_0, shape, blocks.tobytes())

    shapes = expected_shapes(config, FAMILY)  # The output layer is tied to the embeddings.
    for name, shape in shapes.items():
        if (role := name.split(".")[-2]) not in made:
            made[role] = make(role, shape)
    return {name: made[name.split(".")[-2]] for name in shapes}


def _harness(name: str, config: Config, weights: dict[str, Stored]) -> Harness:
    """From embedded rows to the last one's logits."""

    def blocks(b: Backend[R], x: R) -> R:
        shards = _WholeShares(model := Decoder(Checkpoint(Path(), config, cast(Any, weights)), b))
        for layer in range(config.layers):
            x = model.feed_forward(shards, model.attention(shards, x, layer), layer)
        return shards.send("output", config.layers, b.norm(b.keep_outputs(x), "output_norm.weight", 1e-6))()[0]

    return Harness(name, weights, [config.hidden], blocks, only_outputs=True)


def _step(harness: Harness, rows: Array, position: int) -> Array:
    return harness.run(rows, segments=[Segment([0] * len(rows), position, range(ROOM.pages), sampling={})])


def _model_error(name: str) -> float:
    """A prompt, and then tokens: the first of them is captured as a graph, and the others replay it."""
    rows, weights = np.random.default_rng(1).normal(size=(43, SMALL.hidden)), _random_weights(SMALL)
    gpu, cpu = _harness(name, SMALL, weights), _harness("portable", SMALL, weights)
    steps = [(rows[:40], 0), *((rows[at : at + 1], at) for at in range(40, 43))]
    return max(error_of(_step(gpu, *step), _step(cpu, *step)) for step in steps)


def _time(name: str, config: Config, bandwidth: float, report: Report) -> None:
    weights, rows = _random_weights(config), np.random.default_rng(2).normal(size=(PROMPT, config.hidden))
    harness = _harness(name, config, weights)

    def seconds(rows: Array, position: int) -> float:
        started = time.perf_counter()
        _step(harness, rows, position)
        return time.perf_counter() - started

    prompt = statistics.median(seconds(rows, 0) for _ in range(4))
    token = statistics.median(seconds(rows[at : at + 1], at) for at in range(GENERATED))
    read = sum(len(t.data) * (config.top_k / config.experts if len(t.shape) == 3 else 1) for t in weights.values())
    part = f", {read / token / bandwidth:.0%} of its memory's bandwidth" if bandwidth else ""
    report.say(
        f"{config.layers} blocks of Qwen3-30B-A3B's shape in Q4_0: {PROMPT / prompt:.0f} tokens/s for a prompt of "
        f"{PROMPT}, and {1 / token:.1f} generated. That reads {read / token / 1e9:.0f} GB/s{part}."
    )

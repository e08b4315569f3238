"""The plan: which worker runs which part of which model. worker.proto explains each field."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

# The kernels are built with the same limits.
PAGE_TOKENS = 32
PANEL_COLUMNS = 32
MAX_STEP_ROWS = 16384
MAX_OUTPUTS = 128
MAX_RECENT = 1024
MAX_TOP = 20
MAX_BIASES = 320
RING_ROWS = 16

MAX_UNSETTLED = 12  # rows that a recurrent state may lag by. The rest of its ring feeds its convolution.
MAX_SLOTS = 512
MAX_WORKERS = 64

ShardKind = Literal["embeddings", "attention", "dense", "experts", "output"]
Buffer = Literal["packed", "host", "mapped", "device"]
BUFFERS: tuple[Buffer, ...] = ("packed", "host", "mapped", "device")


@dataclass(frozen=True)
class WorkerPlan:
    name: str
    cpus: tuple[int, ...]
    threads: int
    exclusive: bool
    memory_nodes: tuple[int, ...] = ()
    isa: str | None = None
    kind: str = "cpu"
    device: int = 0
    address: str = ""

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def numa_node(self) -> int | None:
        return self.memory_nodes[0] if self.memory_nodes else None


@dataclass(frozen=True)
class Stage:
    worker: int
    first: int
    end: int


@dataclass(frozen=True)
class Shard:
    worker: int
    layer: int
    kind: ShardKind
    parts: tuple[range, ...]  # one of tokens or head groups, or one of columns for each expert
    streamed: bool = False

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.parts))


@dataclass(frozen=True)
class ModelPlan:
    path: str
    quantize: str
    pages: int
    step_rows: int
    stages: tuple[Stage, ...]
    shards: tuple[Shard, ...]
    buffer: Buffer = "packed"
    offload_rows: int = 0
    slots: int = 0
    key_type: str = "f16"
    value_type: str = "f16"

    def shards_of(self, kind: ShardKind, layer: int) -> list[Shard]:
        return self._shares_by_sublayer.get((kind, layer), [])

    def sublayer(self, kind: ShardKind, layer: int, gpus: Container[int], streams: bool) -> list[Shard]:
        """The shares that run together. In a step that streams, a streamed share stands in for the CPU workers'."""
        if kind not in ("dense", "experts"):
            return self.shards_of(kind, layer)
        shards = self.shards_of("experts", layer)
        if any(shard.streamed for shard in shards):
            shards = [shard for shard in shards if (shard.worker in gpus if streams else not shard.streamed)]
        return self.shards_of("dense", layer) + shards

    def stage_of(self, layer: int) -> Stage:
        return next(stage for stage in self.stages if stage.first <= layer < stage.end)

    @cached_property
    def _shares_by_sublayer(self) -> dict[tuple[ShardKind, int], list[Shard]]:
        groups: dict[tuple[ShardKind, int], list[Shard]] = {}
        for shard in self.shards:
            groups.setdefault((shard.kind, shard.layer), []).append(shard)
        return groups


@dataclass(frozen=True)
class Plan:
    epoch: int
    workers: tuple[WorkerPlan, ...]
    models: tuple[ModelPlan, ...]  # the one that is served, then any draft

    def later_hosts(self, model: int) -> list[int]:
        """The remote workers that a step goes to after the first stage's host."""
        first, *others = dict.fromkeys(stage.worker for stage in self.models[model].stages)
        return [worker for worker in others if self.workers[worker].address != self.workers[first].address]


def even_part(total: int, parts: int, index: int) -> range:
    return range(total * index // parts, total * (index + 1) // parts)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def table_room(pages: int) -> int:
    """Entries in all the page tables of a step. A page that sequences share is in each one's."""
    return max(pages, min(MAX_OUTPUTS * pages, 1 << 20))


def mask_bytes(vocabulary: int) -> int:
    return -(-vocabulary // 32) * 4

"""The plan, which says which worker runs which layers and shards of which model. It is plain data."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from numoe.checkpoint.changes import UNCHANGED, Changes

# These kinds of module have placement rules of their own. Every other kind goes where its block goes.
EMBEDDINGS = "embeddings"
EXPERTS = "experts"
OUTPUT = "output"

Buffer = Literal["packed", "host", "mapped", "device"]
CacheItem = Literal["page", "window", "state"]  # Layers that have a window may have pages of their own.
BUFFERS: tuple[Buffer, ...] = ("packed", "host", "mapped", "device")


@dataclass(frozen=True)
class WorkerPlan:
    """One worker process."""

    name: str
    cpus: tuple[int, ...]  # If there is a CPU for each thread, the threads are pinned to them.
    threads: int
    exclusive: bool  # No other worker uses these CPUs, so the threads may spin.
    memory_nodes: tuple[int, ...] = ()  # Its own NUMA node comes first. With no node, memory is not bound.
    isa: str | None = None  # The default is the best that the CPU has.
    kind: str = "cpu"  # This is "cpu", or a GPU's backend.
    device: int = 0  # This counts the GPUs of that backend.
    address: str = ""  # Only a remote worker has an address. It holds one stage, and all of that stage's shards.
    generation_threads: int = 0  # If this is set, only so many threads take part in a step of one row.
    batch_threads: int = 0  # This is the same for a step of more rows.
    spare_cpus: tuple[int, ...] = ()  # No compute thread is pinned to these, so Python need not interrupt any.

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def numa_node(self) -> int | None:
        return self.memory_nodes[0] if self.memory_nodes else None


@dataclass(frozen=True)
class Stage:
    """A run of layers on one worker: their residual stream, norms and routers. The output layer follows the blocks."""

    worker: int
    first: int
    end: int

    @property
    def layers(self) -> range:
        return range(self.first, self.end)

    def blocks(self, block_count: int) -> range:
        """Returns the stage's layers without the output layer, in a model that has so many blocks."""
        return range(self.first, min(self.end, block_count))


class ContextPart(NamedTuple):
    """Where several workers hold the same heads, each attends to one part of every context."""

    number: int = 0
    parts: int = 1


WHOLE_CONTEXT = ContextPart()


@dataclass(frozen=True)
class Shard:
    """One worker's slice of a module, as in tensor parallelism. It gives a partial result to the layer's stage."""

    worker: int
    layer: int  # The embeddings belong to layer 0.
    kind: str  # This names the module within its layer.
    slices: tuple[range, ...]  # This is one slice of tokens, heads or columns, or a slice for each routed expert.
    streamed: bool = False  # The weights stay in the host's memory, and go to the worker's GPU for each long step.
    context: ContextPart = WHOLE_CONTEXT
    # If this is set, the shard is a GPU's cache of experts. It starts with these, and always holds as many.
    cached: tuple[int, ...] = ()

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.slices))


@dataclass(frozen=True)
class ShardCall:
    """The shards of one sublayer that one worker runs together. It returns the sum of their results."""

    worker: int
    shards: tuple[Shard, ...]


@dataclass(frozen=True)
class Replica:
    """A stage's blocks on another worker of its team, with a residual stream, norms and routers of its own."""

    worker: int
    stage: Stage


Callee = Stage | ShardCall | Replica  # One worker can ask another to run any of these.


@dataclass(frozen=True)
class ModelPlan:
    path: str
    quantize: str
    pages: int  # This is the size of the KV cache.
    step_rows: int
    stages: tuple[Stage, ...]  # The first is on a CPU worker. It embeds the tokens, and calls the others in turn.
    shards: tuple[Shard, ...]  # A sublayer's partial results add up in this order.
    buffer: Buffer = "packed"  # This is how CPU workers keep their weights.
    offload_rows: int = 0  # Steps of this many rows or more use the streamed shards, if there are any.
    slots: int = 0  # This is the number of recurrent states.
    key_type: str = "f16"
    value_type: str = "f16"
    changes: Changes = UNCHANGED
    # If these are set, layers that have a window take their pages from a smaller pool, and give old ones back.
    window_pages: int = 0
    window: int = 0  # This is the longest of those windows.
    is_predictor: bool = False  # This draft model is its checkpoint's block for multi-token prediction.
    # For each block, these are the experts that its stage's GPU caches at first. It swaps them as the routes change.
    cached_experts: tuple[tuple[int, ...], ...] = ()
    resident_fraction: float = 1.0  # CPU workers keep this much of their experts in memory, and read others as needed.

    @property
    def block_count(self) -> int:
        return self.stages[-1].end - 1  # The stages count the output layer as one more block.

    def shards_of(self, kind: str, layer: int) -> list[Shard]:
        return self._shards_by_module.get((kind, layer), [])

    def stage_of(self, layer: int) -> Stage:
        return next(stage for stage in self.stages if layer in stage.layers)

    def caller_of(self, shard: Shard) -> Stage:
        if shard.kind == EMBEDDINGS:
            return self.stages[0]
        return self.stage_of(shard.layer)

    def team_of(self, stage: Stage, gpus: set[int]) -> tuple[int, ...]:
        """Returns the workers that run a stage's blocks as equals, or nothing if the stage calls its shards.

        A team is the stage's worker and all that have shards of its blocks, if those are several and all are CPUs.
        """
        workers = {stage.worker}
        for layer in stage.layers:
            workers |= self._workers_by_block.get(layer, set())
        if len(workers) == 1 or not workers.isdisjoint(gpus):
            return ()
        return tuple(sorted(workers))

    def calls_for(self, kinds: Iterable[str], layer: int, gpus: set[int], streams: bool) -> list[ShardCall]:
        """Groups the shards of modules that run side by side by their workers. `gpus` has the GPU workers."""
        by_worker: dict[int, list[Shard]] = {}
        for kind in kinds:
            for shard in self._active_shards(kind, layer, gpus, streams):
                by_worker.setdefault(shard.worker, []).append(shard)
        return [ShardCall(worker, tuple(shards)) for worker, shards in by_worker.items()]

    def _active_shards(self, kind: str, layer: int, gpus: set[int], streams: bool) -> list[Shard]:
        """In a step that streams, a streamed shard stands in for the shards of the CPU workers."""
        shards = self.shards_of(kind, layer)
        if streams and any(shard.streamed for shard in shards):
            return [shard for shard in shards if shard.worker in gpus]
        active = [shard for shard in shards if not shard.streamed]
        if kind == EXPERTS and layer in self.cache_shards:
            active.append(self.cache_shards[layer])
        return active

    @cached_property
    def cache_shards(self) -> dict[int, Shard]:
        """For each block with a cache of experts, this has a shard that spans all that the CPU workers hold."""
        caches = {}
        for layer, cached in enumerate(self.cached_experts):
            if cached:
                gpu = self.stage_of(layer).worker
                by_expert = zip(*(shard.slices for shard in self.shards_behind_cache(layer)), strict=True)
                slices = tuple(range(max(columns.stop for columns in of_expert)) for of_expert in by_expert)
                caches[layer] = Shard(gpu, layer, EXPERTS, slices, cached=cached)
        return caches

    def shards_behind_cache(self, layer: int) -> list[Shard]:
        """Returns the shards that run an expert while the block's cache lacks it."""
        gpu = self.stage_of(layer).worker
        return [shard for shard in self.shards_of(EXPERTS, layer) if shard.worker != gpu and not shard.streamed]

    @cached_property
    def _workers_by_block(self) -> dict[int, set[int]]:
        workers: dict[int, set[int]] = {}
        for shard in self.shards:
            if shard.kind not in (EMBEDDINGS, OUTPUT):
                workers.setdefault(shard.layer, set()).add(shard.worker)
        return workers

    @cached_property
    def _shards_by_module(self) -> dict[tuple[str, int], list[Shard]]:
        groups: dict[tuple[str, int], list[Shard]] = {}
        for shard in self.shards:
            groups.setdefault((shard.kind, shard.layer), []).append(shard)
        return groups


@dataclass(frozen=True)
class EncoderPlan:
    """An image encoder. It runs on the worker that has the served model's first stage."""

    path: str
    quantize: str
    most_rows: int  # A picture has at most this many rows.
    # Every worker needs these, to build its part of the served model. models/vision/encoder.py explains them.
    deepstack: int
    has_axes: bool
    sees_ahead: bool

    def stored_rows(self, step_rows: int) -> int:
        """Returns how many rows of encoded pictures the worker may keep."""
        return 2 * self.most_rows + step_rows


@dataclass(frozen=True)
class Plan:
    epoch: int  # It tells this plan's steps and calls from those of an earlier plan.
    workers: tuple[WorkerPlan, ...]  # Stages and shards name a worker by its index here.
    models: tuple[ModelPlan, ...]  # The model that is served comes first, and then any draft model.
    encoder: EncoderPlan | None = None

    @property
    def gpu_workers(self) -> set[int]:
        return {index for index, worker in enumerate(self.workers) if worker.is_gpu}

    def later_hosts(self, model: int) -> list[int]:
        """Returns the remote workers that a step goes to after the first stage's host."""
        first, *others = dict.fromkeys(stage.worker for stage in self.models[model].stages)
        return [worker for worker in others if not self.share_host(worker, first)]

    def share_host(self, worker: int, other: int) -> bool:
        return self.workers[worker].address == self.workers[other].address


def even_slice(total: int, count: int, index: int) -> range:
    """Returns one of `count` nearly equal slices of `range(total)`."""
    return range(total * index // count, total * (index + 1) // count)

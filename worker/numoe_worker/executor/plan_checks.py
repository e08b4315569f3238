"""The kernels trust what is recorded, so every size and index of a plan is checked against the checkpoint."""

from collections.abc import Iterator

from numoe.checkpoint import Checkpoint
from numoe.checkpoint.validity import LIMITS
from numoe.checkpoint.weight_types import CACHE_TYPES
from numoe.errors import InputError
from numoe.plan import (
    BUFFERS,
    MAX_SLOTS,
    MAX_STEP_ROWS,
    MAX_WORKERS,
    PANEL_COLUMNS,
    ModelPlan,
    Plan,
    Shard,
    WorkerPlan,
    pages_for,
)

_MOST_CPUS = 1 << 16
_KINDS = ("cpu", "cuda", "webgpu")


def check_workers(plan: Plan, worker: int) -> None:
    if not 0 <= worker < len(plan.workers) <= 2 * MAX_WORKERS or not 1 <= len(plan.models) <= 2:
        raise InputError("The plan's workers or models are out of range.")
    if not all(map(_can_start, plan.workers)):
        raise InputError("The plan has a worker of an unknown kind, or whose threads, CPUs or device are out of range.")


def _can_start(worker: WorkerPlan) -> bool:
    has_cpus = 1 <= worker.threads <= _MOST_CPUS and all(0 <= cpu < _MOST_CPUS for cpu in worker.cpus)
    return has_cpus and worker.kind in _KINDS and worker.device >= 0


def check_model(model: ModelPlan, checkpoint: Checkpoint, plan: Plan) -> None:
    if broken := next((name for name, holds in _rules(model, checkpoint, plan) if not holds), None):
        raise InputError(f"The plan's {broken} do not fit the model.")


def _rules(model: ModelPlan, checkpoint: Checkpoint, plan: Plan) -> Iterator[tuple[str, bool]]:
    """Each may rely on those before it."""
    c, stages = checkpoint.config, model.stages
    yield "pages", 1 <= model.pages <= pages_for(LIMITS["context_length"][-1])
    yield "slots", bool(c.recurrent) <= model.slots <= MAX_SLOTS
    yield "cache types", {model.key_type, model.value_type} <= CACHE_TYPES.keys()
    yield "rows", 1 <= model.step_rows <= MAX_STEP_ROWS and model.offload_rows >= 0
    yield "buffers", model.buffer in BUFFERS[:3]
    yield (
        "workers",
        all(
            0 <= worker < len(plan.workers) for worker in {s.worker for s in stages} | {s.worker for s in model.shards}
        ),
    )
    starts, ends = [stage.first for stage in stages], [stage.end for stage in stages]
    yield "stages", [*starts, c.layers + 1] == [0, *ends] and ends == sorted(set(ends))
    sublayers = {("embeddings", 0), ("output", c.layers)}
    sublayers |= {("attention", layer) for layer in range(c.layers)} | {("experts", layer) for layer in c.routed}
    sublayers |= {("dense", layer) for layer in range(c.layers) if c.unrouted_width(layer)}
    yield "sublayers", {(shard.kind, shard.layer) for shard in model.shards} == sublayers
    yield "shares", len({(s.worker, s.kind, s.layer, s.streamed) for s in model.shards}) == len(model.shards)
    yield "shares", all(_fits(shard, checkpoint) for shard in model.shards)
    bounds = [
        end for shard in model.shards_of("output", c.layers) for end in (shard.parts[0].start, shard.parts[0].stop)
    ]
    yield "output shares", [*bounds[::2], c.vocabulary] == [0, *bounds[1::2]]
    callers = (stages[0] if shard.kind == "embeddings" else model.stage_of(shard.layer) for shard in model.shards)
    pairs = zip(model.shards, callers, strict=True)
    yield "hosts", all(plan.workers[a.worker].address == plan.workers[b.worker].address for a, b in pairs)


def _fits(shard: Shard, checkpoint: Checkpoint) -> bool:
    c = checkpoint.config
    count, whole, granule = 1, c.vocabulary, PANEL_COLUMNS
    if shard.kind == "attention":
        whole, granule = c.head_groups(shard.layer), checkpoint.head_granule(shard.layer)
    elif shard.kind == "dense":
        whole, granule = c.unrouted_width(shard.layer), checkpoint.granule(checkpoint.unrouted(shard.layer, "down"))
    elif shard.kind == "experts":
        count, whole, granule = c.experts, c.expert_width, checkpoint.granule(f"blk.{shard.layer}.ffn_down_exps.weight")
    ends = [end for part in shard.parts for end in (part.start, part.stop)]
    is_aligned = all(0 <= end <= whole and (end == whole or end % granule == 0) for end in ends)
    is_aligned &= all(part.start <= part.stop for part in shard.parts)
    return (
        len(shard.parts) == count and shard.size > 0 and is_aligned and (shard.kind == "experts" or not shard.streamed)
    )

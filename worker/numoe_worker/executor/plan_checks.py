"""The kernels trust what is recorded, so every size and index of a plan is checked against the model."""

from numoe.checkpoint.weight_types import CACHE_TYPES
from numoe.errors import InputError
from numoe.limits import MAX_SLOTS, MAX_STEP_ROWS, MAX_WORKERS, pages_for
from numoe.models.bounds import BOUNDS
from numoe.models.model import LanguageModel
from numoe.plan import EXPERTS, OUTPUT, WHOLE_CONTEXT, ContextPart, ModelPlan, Plan, Shard, WorkerPlan

_MAX_CPUS = 1 << 16
_WORKER_KINDS = ("cpu", "cuda", "webgpu")


def check_workers(plan: Plan, worker: int) -> None:
    if not 0 <= worker < len(plan.workers) <= 2 * MAX_WORKERS or not 1 <= len(plan.models) <= 2:
        raise InputError("The plan's workers or models are out of range.")
    if not all(map(_can_start, plan.workers)):
        raise InputError("The plan has a worker of an unknown kind, or whose threads, CPUs or device are out of range.")


def check_model_plan(model_plan: ModelPlan, model: LanguageModel, plan: Plan) -> None:
    """Each check may rely on those before it."""
    _check_sizes(model_plan, model)
    stages = model_plan.stages
    shards = model_plan.shards
    workers = {stage.worker for stage in stages} | {shard.worker for shard in shards}
    _require("workers", workers <= set(range(len(plan.workers))))

    ends = [stage.end for stage in stages]
    _require("stages", _are_consecutive([stage.layers for stage in stages], model.layers + 1))
    _require("stages", len(set(ends)) == len(ends))

    _require("sublayers", {(shard.kind, shard.layer) for shard in shards} == model.all_modules.keys())
    places = {(shard.worker, shard.kind, shard.layer, shard.streamed) for shard in shards}
    _require("shards", len(places) == len(shards) and all(_fits(shard, model) for shard in shards))
    _require("streamed shards", all(shard.worker in plan.gpu_workers for shard in shards if shard.streamed))
    _require("context parts", all(_has_all_parts(shard, model_plan, model, plan) for shard in shards))
    output_slices = [shard.slices[0] for shard in model_plan.shards_of(OUTPUT, model.layers)]
    _require("output shards", _are_consecutive(output_slices, model.vocabulary))
    _require("hosts", all(plan.share_host(shard.worker, model_plan.caller_of(shard).worker) for shard in shards))
    _require("cached experts", len(model_plan.cached_experts) in (0, model.layers))
    cached_layers = [layer for layer, experts in enumerate(model_plan.cached_experts) if experts]
    _require("cached experts", all(_can_cache(layer, model_plan, model, plan) for layer in cached_layers))
    is_packed = model_plan.buffer == "packed"
    can_read_experts = is_packed and model.can_read_experts and 0 < model_plan.resident_fraction < 1
    _require("resident experts", model_plan.resident_fraction == 1 or can_read_experts)


def _can_cache(layer: int, model_plan: ModelPlan, model: LanguageModel, plan: Plan) -> bool:
    """A GPU caches whole experts, each at most once, and CPU workers must be there to run those that it lacks."""
    behind = {shard.worker for shard in model_plan.shards_behind_cache(layer)}
    if model_plan.stage_of(layer).worker not in plan.gpu_workers or not behind or behind & plan.gpu_workers:
        return False
    shard = model_plan.cache_shards[layer]
    whole = range(model.division(EXPERTS, layer).size)
    cacheable = {expert for expert, columns in enumerate(shard.slices) if columns == whole}
    is_each_whole = shard.size == len(cacheable) * len(whole)
    return is_each_whole and len(cacheable.intersection(shard.cached)) == len(shard.cached)


def _can_start(worker: WorkerPlan) -> bool:
    has_cpus = 1 <= worker.threads <= _MAX_CPUS and all(0 <= cpu < _MAX_CPUS for cpu in worker.cpus)
    has_threads = all(0 <= some <= worker.threads for some in (worker.generation_threads, worker.batch_threads))
    return has_cpus and has_threads and worker.kind in _WORKER_KINDS and worker.device >= 0


def _check_sizes(model_plan: ModelPlan, model: LanguageModel) -> None:
    least_slots = 1 if model.is_recurrent else 0
    _require("pages", 1 <= model_plan.pages <= pages_for(BOUNDS["context_length"][-1]))
    _require("window pages", 0 <= model_plan.window_pages <= pages_for(BOUNDS["context_length"][-1]))
    _require("window", not model_plan.window_pages or model_plan.window == model.longest_window)
    _require("slots", least_slots <= model_plan.slots <= MAX_SLOTS)
    _require("cache types", model_plan.key_type in CACHE_TYPES and model_plan.value_type in CACHE_TYPES)
    _require("rows", 1 <= model_plan.step_rows <= MAX_STEP_ROWS and model_plan.offload_rows >= 0)
    _require("buffers", model_plan.buffer in ("packed", "host", "mapped"))


def _are_consecutive(slices: list[range], total: int) -> bool:
    """Says whether the slices cover `range(total)`, in order."""
    position = 0
    for each in slices:
        if each.start != position or each.stop < each.start:
            return False
        position = each.stop
    return position == total


def _fits(shard: Shard, model: LanguageModel) -> bool:
    division = model.division(shard.kind, shard.layer)

    def is_cut(position: int) -> bool:
        return position == division.size or position in range(0, division.size, division.granule)

    if len(shard.slices) != division.experts or shard.size == 0:
        return False
    if shard.streamed and shard.kind != EXPERTS:
        return False
    return all(each.start <= each.stop and is_cut(each.start) and is_cut(each.stop) for each in shard.slices)


def _has_all_parts(shard: Shard, model_plan: ModelPlan, model: LanguageModel, plan: Plan) -> bool:
    """Only a team can divide a context, and all shards of a module must divide it alike."""
    siblings = model_plan.shards_of(shard.kind, shard.layer)
    if all(sibling.context == WHOLE_CONTEXT for sibling in siblings):
        return True
    parts = [sibling.context for sibling in siblings if sibling.slices == shard.slices]
    return (
        len(parts) > 1
        and parts == [ContextPart(number, len(parts)) for number in range(len(parts))]
        and model.module(shard.kind, shard.layer).can_divide_context
        and bool(model_plan.team_of(model_plan.caller_of(shard), plan.gpu_workers))
    )


def _require(what: str, holds: bool) -> None:
    if not holds:
        raise InputError(f"The plan's {what} do not fit the model.")

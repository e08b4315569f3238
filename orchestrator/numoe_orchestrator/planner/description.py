"""Says where a plan puts things, and how two plans differ."""

from collections.abc import Iterator
from typing import Any

from numoe.limits import PAGE_TOKENS
from numoe.plan import EMBEDDINGS, OUTPUT, ModelPlan, Plan
from numoe_orchestrator.hardware.number_lists import format_list


def holders_by_part(model: ModelPlan, names: list[str]) -> dict[str, Any]:
    def holders(kind: str, layer: int, streamed: bool = False) -> list[str]:
        return [names[shard.worker] for shard in model.shards_of(kind, layer) if shard.streamed == streamed]

    block_count = model.block_count
    layers = []
    for layer in range(block_count):
        entry: dict[str, Any] = {"attention": holders("attention", layer), "experts": holders("experts", layer)}
        dense = holders("dense", layer)
        if dense:
            entry["dense"] = dense
        if layer in model.cache_shards:
            entry["cached_experts"] = len(model.cached_experts[layer])
        streamed_to = holders("experts", layer, streamed=True)
        if streamed_to:
            entry["streamed_to"] = streamed_to
        layers.append(entry)
    return {"layers": layers, "embeddings": holders("embeddings", 0), "output": holders("output", block_count)}


def moves_between(old: Plan, new: Plan) -> list[str]:
    """Returns a sentence for each difference. Both plans are for the same model."""
    return [*_worker_changes(old, new), *_setting_changes(old, new), *_module_moves(old, new)]


def _worker_changes(old: Plan, new: Plan) -> Iterator[str]:
    before = {worker.name: worker for worker in old.workers}
    after = {worker.name: worker for worker in new.workers}
    for name in before | after:
        if name not in after:
            yield f"Worker {name} stops."
        elif name not in before:
            yield f"Worker {name} starts."
        elif before[name] != after[name]:
            yield f"Worker {name} starts again, with {after[name].threads} threads."


def _setting_changes(old: Plan, new: Plan) -> Iterator[str]:
    before = _settings_of(old)
    for name, value in _settings_of(new).items():
        if value != before[name]:
            yield f"The {name} changes from {before[name]} to {value}."


def _settings_of(plan: Plan) -> dict[str, Any]:
    model = plan.models[0]
    return {
        "context": model.pages * PAGE_TOKENS,
        "number of rows in a step": model.step_rows,
        "number of recurrent states": model.slots,
        "type of the KV cache": f"{model.key_type}/{model.value_type}",
        "quantisation": model.quantize,
        "buffer of the CPU's weights": model.buffer,
        "shortest step that streams": model.offload_rows,
        "number of cached experts": sum(map(len, model.cached_experts)),
        "fraction of the CPU's experts in memory": round(model.resident_fraction, 2),
        "draft model": _draft_of(plan),
    }


def _module_moves(old: Plan, new: Plan) -> Iterator[str]:
    layers_by_move: dict[tuple[str, str, str], list[int]] = {}
    for kind, layer in dict.fromkeys((shard.kind, shard.layer) for shard in new.models[0].shards):
        before = _slices_by_holder(old, kind, layer)
        after = _slices_by_holder(new, kind, layer)
        if before != after:
            layers_by_move.setdefault((kind, ", ".join(before), ", ".join(after)), []).append(layer)
    for (kind, source, target), layers in layers_by_move.items():
        subject = f"The {kind}" if kind in (EMBEDDINGS, OUTPUT) else f"The {kind} of blocks {format_list(layers)}"
        if source == target:
            yield f"{subject}: divided anew among {target}."
        else:
            yield f"{subject}: from {source} to {target}."


def _slices_by_holder(plan: Plan, kind: str, layer: int) -> dict[str, tuple[range, ...]]:
    slices = {}
    for shard in plan.models[0].shards_of(kind, layer):
        name = plan.workers[shard.worker].name
        holder = f"{name} (streamed)" if shard.streamed else name
        slices[holder] = shard.slices
    return slices


def _draft_of(plan: Plan) -> str:
    if len(plan.models) == 1:
        return "none"
    draft = plan.models[1]
    return f"the predictor in {draft.path}" if draft.is_predictor else draft.path

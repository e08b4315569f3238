"""Cuts each module into shards for the workers that hold it, and joins the layers into stages."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from numoe.limits import divide_up
from numoe.plan import EMBEDDINGS, EXPERTS, Buffer, ContextPart, ModelPlan, Shard, Stage
from numoe_orchestrator.planner.dealing import Dealer, runs_within, spans
from numoe_orchestrator.planner.layer_placement import LayerPlacement
from numoe_orchestrator.planner.pins import WorkerGroup
from numoe_orchestrator.planner.problem import Problem

_NOTHING = range(0)
_IDLE_LOAD = 0.1  # An idle expert still takes memory, and other texts may need it. All of them count as this many rows.


class Sharder:
    """`proportions` has each worker's weight in whatever it divides with others."""

    def __init__(self, problem: Problem, placement: LayerPlacement, split: str, proportions: Sequence[float]) -> None:
        self._problem = problem
        self._model = problem.model
        self._workers = problem.workers
        self._placement = placement
        self._split = split
        self._proportions = proportions
        self._dealers: dict[tuple[str, WorkerGroup], Dealer] = {}
        self._turns = self._take_turns() if split == "layers" else {}

    def make_plan(self, buffer: Buffer) -> ModelPlan:
        groups = [self._takers(group, layer) for layer, group in enumerate(self._placement.layers)]
        cpus = self._workers.cpus
        first_worker = groups[0][0] if groups[0][0] in cpus else cpus[0]

        shards = []
        for kind, layer in self._model.all_modules:
            if kind == EMBEDDINGS:
                shards += self._cut(kind, layer, self._embedding_group(first_worker, groups[-1]))
            elif kind == EXPERTS:
                shards += self._cut_experts(layer, groups[layer][0], buffer)
            else:
                shards += self._cut(kind, layer, groups[layer])

        settings = self._problem.settings
        return ModelPlan(
            path=str(self._model.checkpoint.path.absolute()),
            quantize=settings.quantize,
            pages=self._placement.pages,
            step_rows=self._problem.step_rows,
            stages=_stages(first_worker, [group[0] for group in groups]),
            shards=tuple(shards),
            buffer=buffer,
            slots=self._problem.slots,
            key_type=settings.cache_type_k,
            value_type=settings.cache_type_v,
            changes=settings.changes,
            cached_experts=self._placement.cached_experts,
            resident_fraction=self._problem.resident_fraction,
        )

    def divide_contexts(self, plan: ModelPlan) -> ModelPlan:
        """Where a team has at least two workers for each KV head, those hold the same heads and divide the context."""
        shards = []
        for kind, layer in self._model.all_modules:
            shards += self._context_shards(plan, kind, layer) or plan.shards_of(kind, layer)
        return replace(plan, shards=tuple(shards))

    def _context_shards(self, plan: ModelPlan, kind: str, layer: int) -> list[Shard]:
        group = self._takers(self._placement.layers[layer], layer)
        if not self._model.module(kind, layer).can_divide_context or self._has_gpu(group):
            return []
        size, granule, _ = self._model.division(kind, layer)
        all_heads = spans([1] * divide_up(size, granule), granule, size)
        parts = len(group) // len(all_heads)
        if parts < 2 or not plan.team_of(plan.stage_of(layer), set(self._workers.gpus)):
            return []
        # The workers that are left over change from layer to layer.
        takers = itertools.islice(itertools.cycle(group), layer % len(group), None)
        return [
            Shard(next(takers), layer, kind, (heads,), context=ContextPart(number, parts))
            for heads in all_heads
            for number in range(parts)
        ]

    def _takers(self, group: WorkerGroup, layer: int) -> WorkerGroup:
        return self._turns.get((group, layer), group)

    def _take_turns(self) -> dict[tuple[WorkerGroup, int], WorkerGroup]:
        """With `split: layers`, one worker stands for a group of CPU workers in each layer."""
        profiled = self._problem.profiled
        sizes: dict[WorkerGroup, dict[int, float]] = {}
        for layer, layer_group in enumerate(self._placement.layers):
            sizes.setdefault(layer_group, {})[layer] = profiled.unrouted_bytes(layer)
            expert_groups = self._placement.experts[layer] if layer < self._model.layers else ()
            for group in dict.fromkeys(expert_groups):
                own_sizes = sizes.setdefault(group, {})
                expert_bytes = expert_groups.count(group) * profiled.routed_bytes(layer) / len(expert_groups)
                own_sizes[layer] = own_sizes.get(layer, 0) + expert_bytes

        turns: dict[tuple[WorkerGroup, int], WorkerGroup] = {}
        for group, by_layer in sizes.items():
            if self._has_gpu(group):
                continue
            takers = runs_within(list(by_layer.values()), self._proportions_of(group))
            for layer, taker in zip(by_layer, takers, strict=True):
                turns[group, layer] = (group[taker],)
        return turns

    def _embedding_group(self, first_worker: int, output_group: WorkerGroup) -> WorkerGroup:
        """A tied table is held once, in the same slices for both uses. A GPU's output layer is a copy."""
        if self._model.output.projection.is_tied and output_group[0] in self._workers.cpus:
            return output_group
        return (first_worker,) if self._split == "layers" else self._workers.cpus

    def _cut(self, kind: str, layer: int, group: WorkerGroup) -> list[Shard]:
        """Each kind of module has one dealer over all layers, so that the odd units go round."""
        if (kind, group) not in self._dealers:
            self._dealers[kind, group] = Dealer(self._proportions_of(group))
        size, granule, _ = self._model.division(kind, layer)
        slices = spans(self._dealers[kind, group].deal(divide_up(size, granule)), granule, size)
        return [Shard(worker, layer, kind, (own,)) for worker, own in zip(group, slices, strict=True) if own]

    def _cut_experts(self, layer: int, stage_worker: int, buffer: Buffer) -> list[Shard]:
        held: dict[int, tuple[range, ...]] = {}
        for group in dict.fromkeys(self._placement.experts[layer]):
            for worker, slices in self._expert_slices(layer, group).items():
                if worker in held:
                    slices = tuple(earlier or new for earlier, new in zip(held[worker], slices, strict=True))
                held[worker] = slices
        shards = [Shard(worker, layer, EXPERTS, slices) for worker, slices in sorted(held.items()) if any(slices)]

        on_cpus = [shard.slices for shard in shards if shard.worker in self._workers.cpus]
        if buffer == "host" and on_cpus:
            whole = range(self._model.division(EXPERTS, layer).size)
            streamed = tuple(whole if any(of_expert) else _NOTHING for of_expert in zip(*on_cpus, strict=True))
            gpu = stage_worker if stage_worker in self._workers.gpus else min(self._workers.gpus)
            shards.append(Shard(gpu, layer, EXPERTS, streamed, streamed=True))
        return shards

    def _expert_slices(self, layer: int, group: WorkerGroup) -> dict[int, tuple[range, ...]]:
        """Returns each worker's columns of the layer's experts that this group holds."""
        width, granule, _ = self._model.division(EXPERTS, layer)
        takers = self._takers(group, layer)
        cuts_width = self._split == "width" and not self._has_gpu(takers)
        chances = self._problem.profiled.chances[layer]
        holders = self._placement.experts[layer]
        loads = tuple(chance if holder == group else None for chance, holder in zip(chances, holders, strict=True))
        # Equal takers take turns at being first, or the first would get every block's odd expert.
        first = layer % len(takers)
        takers = takers[first:] + takers[:first]
        slices = _deal_experts(loads, width, granule if cuts_width else width, self._proportions_of(takers))
        return dict(zip(takers, slices, strict=True))

    def _proportions_of(self, group: WorkerGroup) -> tuple[float, ...]:
        return tuple(self._proportions[worker] for worker in group)

    def _has_gpu(self, group: WorkerGroup) -> bool:
        return any(worker in self._workers.gpus for worker in group)


def _stages(first_worker: int, layer_workers: list[int]) -> tuple[Stage, ...]:
    """The first stage embeds, so it is on `first_worker` even if that leaves it no layer."""
    stages = []
    if layer_workers[0] != first_worker:
        stages.append(Stage(first_worker, 0, 0))
    first = 0
    for worker, run in itertools.groupby(layer_workers):
        end = first + len(list(run))
        stages.append(Stage(worker, first, end))
        first = end
    return tuple(stages)


@lru_cache(maxsize=4096)
def _deal_experts(
    loads: tuple[float | None, ...], width: int, unit: int, proportions: tuple[float, ...]
) -> tuple[tuple[range, ...], ...]:
    """Returns each taker's columns of each expert that has a load. Uneven slices rotate, the busiest expert first."""
    if len(proportions) == 1:
        return (tuple(_NOTHING if load is None else range(width) for load in loads),)
    dealer = Dealer(proportions)
    by_expert = [[_NOTHING] * len(proportions) for _ in loads]
    held = {expert: load for expert, load in enumerate(loads) if load is not None}
    for expert in sorted(held, key=lambda expert: -held[expert]):
        cost = max(held[expert], _IDLE_LOAD / len(loads))
        by_expert[expert] = spans(dealer.deal(divide_up(width, unit), cost), unit, width)
    return tuple(zip(*by_expert, strict=True))

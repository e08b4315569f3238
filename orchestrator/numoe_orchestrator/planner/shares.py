"""Cuts each sublayer into shares for the workers of its home, and joins the blocks into stages."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from numoe.plan import PANEL_COLUMNS, Buffer, ModelPlan, Shard, ShardKind, Stage
from numoe_orchestrator.planner.dealing import Dealer, runs_within, spans
from numoe_orchestrator.planner.homes import Homes
from numoe_orchestrator.planner.pins import Home
from numoe_orchestrator.planner.problem import Problem

_NOTHING = range(0)


class Cutter:
    """`weights` has each worker's part of whatever it shares with others."""

    def __init__(self, problem: Problem, homes: Homes, split: str, weights: Sequence[float]) -> None:
        self._problem, self._homes, self._split, self._weights = problem, homes, split, weights
        self._config, self._crew, self._checkpoint = problem.config, problem.crew, problem.subject.checkpoint
        self._dealers: dict[tuple[ShardKind, Home], Dealer] = {}
        self._turns = self._take_turns() if split == "layers" else {}

    def cut(self, buffer: Buffer) -> ModelPlan:
        last = self._config.layers
        blocks = [self._turns.get((home, layer), home) for layer, home in enumerate(self._homes.blocks)]
        first = blocks[0][0] if blocks[0][0] in self._crew.cpus else self._crew.cpus[0]
        # Tied tables are held once, in the same slices for both uses. A GPU's output layer is a copy.
        is_shared = self._problem.subject.is_tied and blocks[last][0] in self._crew.cpus
        table = blocks[last] if is_shared else (first,) if self._split == "layers" else self._crew.cpus
        shards = self._vocabulary("embeddings", 0, table)
        for layer in range(last):
            shards += self._unrouted(layer, blocks[layer])
            shards += [] if layer in self._config.dense else self._experts(layer, blocks[layer][0], buffer)
        shards += self._vocabulary("output", last, blocks[last])
        stages = [] if blocks[0][0] == first else [Stage(first, 0, 0)]
        for worker, run in itertools.groupby(range(last + 1), key=lambda layer: blocks[layer][0]):
            layers = list(run)
            stages.append(Stage(worker, layers[0], layers[-1] + 1))
        path, model, rows = str(self._checkpoint.path.absolute()), self._problem.model, self._problem.step_rows
        plan = ModelPlan(path, model.quantize, self._homes.pages, rows, tuple(stages), tuple(shards), buffer)
        return replace(plan, slots=self._problem.slots, key_type=model.cache_type_k, value_type=model.cache_type_v)

    def _take_turns(self) -> dict[tuple[Home, int], Home]:
        """For `split: layers`: the one worker that stands for a home in each block."""
        groups, costs = self._problem.subject.groups, dict[Home, dict[int, float]]()
        for layer, block in enumerate(self._homes.blocks):
            experts = self._homes.experts[layer] if layer < self._config.layers else ()
            for home in dict.fromkeys((block, *experts)):
                size = (home == block) * self._problem.subject.unrouted_bytes(layer)
                part = experts.count(home) * groups["experts", layer].bytes / len(experts) if experts else 0
                costs.setdefault(home, {})[layer] = size + part
        return {
            (home, layer): (home[taker],)
            for home, sizes in costs.items()
            for layer, taker in zip(sizes, runs_within([*sizes.values()], self._of(home)), strict=True)
            if self._crew.gpus.keys().isdisjoint(home)
        }

    def _of(self, home: Home) -> tuple[float, ...]:
        return tuple(self._weights[worker] for worker in home)

    def _vocabulary(self, kind: ShardKind, layer: int, home: Home) -> list[Shard]:
        size = self._config.vocabulary
        parts = spans(Dealer(self._of(home)).deal(-(-size // PANEL_COLUMNS)), PANEL_COLUMNS, size)
        return [Shard(worker, layer, kind, (part,)) for worker, part in zip(home, parts, strict=True) if part]

    def _unrouted(self, layer: int, home: Home) -> list[Shard]:
        """Attention, and any dense or shared expert. They are cut only between the blocks of their last matrix."""
        c, checkpoint = self._config, self._checkpoint
        shards = self._dealt("attention", layer, home, c.head_groups(layer), checkpoint.head_granule(layer))
        if width := c.unrouted_width(layer):
            shards += self._dealt("dense", layer, home, width, checkpoint.granule(checkpoint.unrouted(layer, "down")))
        return shards

    def _dealt(self, kind: ShardKind, layer: int, home: Home, whole: int, unit: int) -> list[Shard]:
        dealer = self._dealers.setdefault((kind, home), Dealer(self._of(home)))
        parts = spans(dealer.deal(-(-whole // unit)), unit, whole)
        return [Shard(worker, layer, kind, (part,)) for worker, part in zip(home, parts, strict=True) if part]

    def _experts(self, layer: int, stage: int, buffer: Buffer) -> list[Shard]:
        width, homes, gpus = self._config.expert_width, self._homes.experts[layer], self._crew.gpus
        granule = self._checkpoint.granule(f"blk.{layer}.ffn_down_exps.weight")
        held: dict[int, tuple[range, ...]] = {}
        for home in dict.fromkeys(homes):
            takers = self._turns.get((home, layer), home)
            unit = granule if self._split == "width" and gpus.keys().isdisjoint(takers) else width
            chances = self._problem.subject.chances[layer]
            loads = tuple(chance if own == home else None for chance, own in zip(chances, homes, strict=True))
            # Equal takers take turns at being first, or the first would get every block's odd expert.
            turn = layer % len(takers)
            takers = takers[turn:] + takers[:turn]
            for worker, parts in zip(takers, _slices(loads, width, unit, self._of(takers)), strict=True):
                held[worker] = (
                    tuple(a or b for a, b in zip(held[worker], parts, strict=True)) if worker in held else parts
                )
        shards = [Shard(worker, layer, "experts", parts) for worker, parts in sorted(held.items()) if any(parts)]
        on_cpus = [shard.parts for shard in shards if shard.worker in self._crew.cpus]
        if buffer == "host" and on_cpus:
            whole = tuple(range(width) if any(parts) else _NOTHING for parts in zip(*on_cpus, strict=True))
            shards.append(Shard(stage if stage in gpus else min(gpus), layer, "experts", whole, streamed=True))
        return shards


@lru_cache(maxsize=4096)
def _slices(
    loads: tuple[float | None, ...], width: int, unit: int, weights: tuple[float, ...]
) -> tuple[tuple[range, ...], ...]:
    """For each taker, its columns of each expert that has a load. Uneven slices rotate, the busiest expert first."""
    if len(weights) == 1:
        return (tuple(_NOTHING if load is None else range(width) for load in loads),)
    dealer, parts = Dealer(weights), [[_NOTHING] * len(weights)] * len(loads)
    busiest = sorted((-load, expert) for expert, load in enumerate(loads) if load is not None)
    for load, expert in busiest:
        # An idle expert still takes memory, and may be needed for other texts.
        parts[expert] = spans(dealer.deal(-(-width // unit), max(-load, 0.1 / len(loads))), unit, width)
    return tuple(zip(*parts, strict=True))

"""The cost model, which estimates a step's time from bandwidth, arithmetic, serial time, barriers and hand-offs.

Groups of modules follow one another. The shards of a group run side by side, so it takes as long as its slowest worker.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numoe.graph.costs import GraphCosts
from numoe.graph.rows import FLOAT_BYTES
from numoe.limits import LEAST_PARTITION_TOKENS, PAGE_TOKENS
from numoe.plan import EXPERTS, ModelPlan, Shard
from numoe_orchestrator.planner.problem import Problem
from numoe_orchestrator.planner.profiled_model import ModuleGroup
from numoe_orchestrator.planner.rates import Rates

# `numoe bench` measures these lengths.
PROMPT = 512
GENERATED = 128
# `auto` makes a request of these lengths fastest.
_TYPICAL_PROMPT = 2048
_TYPICAL_REPLY = 512

_FLOAT_COST = 3  # A CPU's float32 multiply-add takes as long as this many in int8.
_ROW_PASSES = 12  # Norms, additions and quantising pass over a block's rows this often.
_STATE_MACS = 3  # A row does this many multiply-adds with each float of a recurrent state.
# Packing a panel for every product leaves these fractions of a CPU's rates.
_UNPACKED_BANDWIDTH = 0.55
_UNPACKED_ARITHMETIC = 0.85
# A cache of some fraction of the experts is hit at that fraction to this power. That holds for a quarter of Granite's,
# and is too low for a half.
_LOCALITY = 0.5
_DISK_BANDWIDTH = 2e9
# The largest of n random loads is about this many deviations above their mean, times the root of log2(n).
_UNLUCKY_DEVIATIONS = 0.8


@dataclass(frozen=True)
class Estimate:
    """Tokens a second."""

    pp: float
    tg: float


class _Step(NamedTuple):
    rows: int
    context: int
    streams: bool


class _ColumnsPerRow(NamedTuple):
    """How many of a shard's columns a row is routed to."""

    mean: float
    deviation: float


class CostModel:
    def __init__(self, problem: Problem, plan: ModelPlan, rates: Sequence[Rates] | None = None) -> None:
        self._problem = problem
        self._profiled = problem.profiled
        self._plan = plan
        self._rates = rates or problem.workers.rates
        self._gpus = set(problem.workers.gpus)
        self._layers_of_teams: set[int] = set()
        for stage in plan.stages:
            if plan.team_of(stage, self._gpus):
                self._layers_of_teams.update(stage.blocks(problem.model.layers))
        # These go by identity, because hashing a shard of many experts is slow.
        shards = (*plan.shards, *plan.cache_shards.values())
        self._costs = {id(shard): self._profiled.shard_costs(shard) for shard in shards}
        self._columns = {id(shard): self._columns_per_row(shard) for shard in shards if shard.kind == EXPERTS}
        self._cached_fractions = {
            layer: len(cache.cached) / sum(map(bool, cache.slices)) for layer, cache in plan.cache_shards.items()
        }

    def estimate(self) -> Estimate:
        return Estimate(PROMPT / self._prompt_seconds(PROMPT), 1 / self.step_seconds(1, GENERATED // 2))

    def request_seconds(self) -> float:
        return self._prompt_seconds(_TYPICAL_PROMPT) + _TYPICAL_REPLY * self.step_seconds(1, _TYPICAL_PROMPT)

    def step_seconds(self, rows: int, context: int, streams: bool | None = None) -> float:
        """The step is of one sequence. By default it streams if the plan says so."""
        if streams is None:
            streams = 0 < self._plan.offload_rows <= rows
        step = _Step(rows, context, streams)
        first_worker = self._plan.stages[0].worker
        seconds = 0.0
        for stage in self._plan.stages:
            width = self._problem.model.residual_shape(stage.first).width
            seconds += self._hand_off_seconds(first_worker, stage.worker, 2 * rows * width)
            seconds += sum(self._layer_seconds(layer, stage.worker, step) for layer in stage.layers)
        return seconds

    def _prompt_seconds(self, tokens: int) -> float:
        rows = min(tokens, self._plan.step_rows)
        return tokens / rows * self.step_seconds(rows, tokens // 2)

    def _layer_seconds(self, layer: int, worker: int, step: _Step) -> float:
        work = self._profiled.stage_work(layer)
        seconds = sum(self._group_seconds(group, layer, worker, step) for group in work.groups)
        residual = self._problem.model.residual_shape(layer)
        if residual.only_outputs:
            return seconds  # What a stage does to one row is too little to count.
        rates = self._rates[worker]
        entry_bytes, entry_macs = _entry_work(work.costs, step)
        float_macs = step.rows * work.costs.float_count + entry_macs
        quantised_macs = step.rows * (work.costs.weight_count - work.costs.float_count)
        seconds += self._compute_seconds(worker, work.costs.weight_bytes + entry_bytes, quantised_macs, float_macs)
        return seconds + rates.block + _ROW_PASSES * FLOAT_BYTES * step.rows * residual.width / rates.bandwidth

    def _group_seconds(self, group: ModuleGroup, layer: int, stage_worker: int, step: _Step) -> float:
        if group.only_outputs:
            step = step._replace(rows=1)
        calls = self._plan.calls_for(group.kinds, layer, self._gpus, step.streams)
        shard_counts = Counter(shard.kind for call in calls for shard in call.shards)
        input_width = sum(shape.width for shape in group.inputs)
        slowest = 0.0
        for call in calls:
            first = call.shards[0]
            result_width = self._problem.model.module(first.kind, layer).result_width(first)
            if layer in self._layers_of_teams:
                seconds = self._exchange_seconds(call.worker, (len(calls) - 1) * step.rows * result_width)
                if first.context.parts > 1:
                    seconds += self._exchange_seconds(call.worker, 0)
            else:
                seconds = self._hand_off_seconds(stage_worker, call.worker, step.rows * (input_width + result_width))
            seconds += sum(self._shard_seconds(shard, step, shard_counts[shard.kind]) for shard in call.shards)
            slowest = max(slowest, seconds)
        return slowest

    def _shard_seconds(self, shard: Shard, step: _Step, shard_count: int) -> float:
        costs = self._costs[id(shard)]
        used = 1.0  # Each row meets this fraction of the weights.
        if shard.kind == EXPERTS:
            # Routing is random, and the wait is for the unluckiest worker.
            mean, deviation = self._columns[id(shard)]
            excess = _UNLUCKY_DEVIATIONS * math.sqrt(math.log2(shard_count) / step.rows) * deviation
            used = (mean + excess) / shard.size
        expert_fraction, row_fraction = self._fractions_beside_cache(shard)
        used *= row_fraction
        weight_bytes = costs.weight_bytes * min(expert_fraction, step.rows * used)
        read_bytes = weight_bytes + FLOAT_BYTES * costs.state_floats
        float_macs = _STATE_MACS * step.rows * costs.state_floats
        entry_bytes, entry_macs = _entry_work(costs, step)
        read_bytes += entry_bytes
        float_macs += entry_macs
        for cache in costs.kv_caches:
            seen = min(step.context, cache.most_seen or step.context)
            seen = min(seen, max(LEAST_PARTITION_TOKENS, seen // shard.context.parts))
            read_bytes += seen * self._problem.cache_page_bytes(cache) / PAGE_TOKENS
            float_macs += step.rows * seen * 2 * cache.query_heads * cache.key_size

        seconds = self._compute_seconds(shard.worker, read_bytes, step.rows * costs.weight_count * used, float_macs)
        if shard.streamed:
            return max(seconds, costs.weight_bytes / self._rates[shard.worker].link)
        if shard.kind == EXPERTS and shard.worker not in self._gpus:
            resident = self._plan.resident_fraction
            missed = max(1 - _hit_rate(resident), weight_bytes / costs.weight_bytes - resident)
            return seconds + shard_count * missed * weight_bytes / _DISK_BANDWIDTH
        return seconds

    def _fractions_beside_cache(self, shard: Shard) -> tuple[float, float]:
        """Returns the fractions of its experts, and of their rows, that a shard runs where a GPU has a cache."""
        cached = self._cached_fractions.get(shard.layer, 0) if shard.kind == EXPERTS else 0
        if shard.cached:
            return cached, _hit_rate(cached)
        if shard.worker in self._gpus:
            return 1, 1
        return 1 - cached, 1 - _hit_rate(cached)

    def _columns_per_row(self, shard: Shard) -> _ColumnsPerRow:
        top_k = self._profiled.stage_work(shard.layer).top_k
        mean = 0.0
        mean_square = 0.0
        for chance, columns in zip(self._profiled.chances[shard.layer], map(len, shard.slices), strict=True):
            mean += chance * columns
            mean_square += chance * columns * columns
        variance = max(0, mean_square - mean * mean / top_k) * (1 - top_k / len(shard.slices))
        return _ColumnsPerRow(mean, math.sqrt(variance))

    def _compute_seconds(self, worker: int, read_bytes: float, macs: float, float_macs: float) -> float:
        rates = self._rates[worker]
        reading = read_bytes / rates.bandwidth
        if worker in self._gpus:
            return max(reading, 2 * (macs + float_macs) / rates.arithmetic)
        computing = 2 * (macs + _FLOAT_COST * float_macs) / rates.arithmetic
        if self._plan.buffer != "packed":
            return max(reading / _UNPACKED_BANDWIDTH, computing / _UNPACKED_ARITHMETIC)
        return max(reading, computing)

    def _exchange_seconds(self, worker: int, floats: int) -> float:
        """A worker of a team hears from its peers, which is half a round trip, and reads their partial results."""
        rates = self._rates[worker]
        return rates.call / 2 + FLOAT_BYTES * floats / rates.link

    def _hand_off_seconds(self, caller: int, callee: int, floats: int) -> float:
        """`floats` go there and back in all."""
        if caller == callee:
            return 0
        ends = (self._rates[caller], self._rates[callee])
        return max(end.call for end in ends) + FLOAT_BYTES * floats / min(end.link for end in ends)


def _hit_rate(cached_fraction: float) -> float:
    return float(cached_fraction**_LOCALITY)


def _entry_work(costs: GraphCosts, step: _Step) -> tuple[int, int]:
    """Returns the bytes of entries that a step reads, and its multiply-adds with them."""
    read_bytes = 0
    macs = 0
    for reading in costs.entry_readings:
        seen = min(step.context // reading.entries.ratio, reading.most_seen or step.context)
        read_bytes += 2 * seen * reading.entries.size
        macs += step.rows * seen * reading.macs
    return read_bytes, macs

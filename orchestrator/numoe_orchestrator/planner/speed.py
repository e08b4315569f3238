"""The cost model: a step's time, from bandwidth, arithmetic and hand-offs.

Sublayers follow one another. The shares of one run side by side, so it takes as long as the slowest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from numoe.plan import PAGE_TOKENS, ModelPlan, Shard, ShardKind
from numoe_orchestrator.planner.context import page_bytes, slot_bytes
from numoe_orchestrator.planner.memory import FLOAT
from numoe_orchestrator.planner.problem import Problem
from numoe_orchestrator.planner.rates import Rates

PROMPT, GENERATED = 512, 128  # what `numoe bench` measures
_TYPICAL_PROMPT, _TYPICAL_REPLY = 2048, 512  # what `auto` makes fastest
_FLOAT_COST = 3  # of a CPU's float32 multiply-add, in int8 ones
_ROW_PASSES = 12  # over a block's rows, by norms, additions and quantising
_UNPACKED_BANDWIDTH, _UNPACKED_ARITHMETIC = 0.55, 0.85  # what packing a panel for every product leaves


@dataclass(frozen=True)
class Estimate:
    pp: float  # tokens a second
    tg: float


class CostModel:
    def __init__(self, problem: Problem, model: ModelPlan, rates: Sequence[Rates] | None = None) -> None:
        self._problem, self._subject, self._config, self._model = problem, problem.subject, problem.config, model
        self._rates, self._gpus = rates or problem.crew.rates, problem.crew.gpus
        self._moments = {id(s): self._columns_per_row(s) for s in model.shards if s.kind == "experts"}

    def estimate(self) -> Estimate:
        return Estimate(PROMPT / self._prompt_seconds(PROMPT), 1 / self.step_seconds(1, GENERATED // 2))

    def request_seconds(self) -> float:
        return self._prompt_seconds(_TYPICAL_PROMPT) + _TYPICAL_REPLY * self.step_seconds(1, _TYPICAL_PROMPT)

    def step_seconds(self, rows: int, context: int, streams: bool | None = None) -> float:
        model, groups, total = self._model, self._subject.groups, 0.0
        streams = 0 < model.offload_rows <= rows if streams is None else streams
        for index, stage in enumerate(model.stages):
            rates = self._rates[stage.worker]
            total += self._hand_off(model.stages[0].worker, stage.worker, rows) if index else 0
            for layer in range(stage.first, min(stage.end, self._config.layers)):
                router = groups["stage", layer]
                total += self._work(stage.worker, router.bytes, 0, rows * router.weights) + rates.block
                total += _ROW_PASSES * FLOAT * rows * self._config.hidden / rates.bandwidth
                total += self._sublayer("attention", layer, stage.worker, rows, context, streams)
                kept = 1 if layer == self._config.layers - 1 else rows
                total += self._sublayer("experts", layer, stage.worker, kept, context, streams)
        return total + self._sublayer("output", self._config.layers, model.stages[-1].worker, 1, context, streams)

    def _prompt_seconds(self, tokens: int) -> float:
        rows = min(tokens, self._model.step_rows)
        return tokens / rows * self.step_seconds(rows, tokens // 2)

    def _sublayer(self, kind: ShardKind, layer: int, stage: int, rows: int, context: int, streams: bool) -> float:
        shards = self._model.sublayer(kind, layer, self._gpus, streams)
        times: dict[int, float] = {}
        for shard in shards:
            before = times.get(shard.worker) or self._hand_off(stage, shard.worker, rows)
            times[shard.worker] = before + self._share(
                shard, rows, context, sum(other.kind == shard.kind for other in shards)
            )
        return max(times.values())

    def _share(self, shard: Shard, rows: int, context: int, rivals: int) -> float:
        c, layer = self._config, shard.layer
        group, units = self._subject.groups[shard.kind, layer], self._subject.units(shard.kind, layer)
        read = used = float(shard.size)
        cache = floats = 0.0
        if shard.kind == "attention" and layer in c.recurrent:
            cache = slot_bytes(self._problem, layer, shard.size)
            floats = 3 * rows * cache / FLOAT
        elif shard.kind == "attention":
            context = min(context, c.window) if layer in c.windowed else context
            cache = context * page_bytes(self._problem, layer, shard.size) / PAGE_TOKENS
            floats = rows * context * 2 * c.heads * shard.size / units * c.cached_size
        elif shard.kind == "experts":
            # Routing is random, and the wait is for the unluckiest worker.
            mean, deviation = self._moments[id(shard)]
            used = mean + 0.8 * math.sqrt(math.log2(rivals) / rows) * deviation
            read = min(shard.size, rows * used)
        seconds = self._work(
            shard.worker, group.bytes * read / units + cache, rows * group.weights * used / units, floats
        )
        if shard.streamed:
            return max(seconds, group.bytes * shard.size / units / self._rates[shard.worker].link)
        return seconds

    def _columns_per_row(self, shard: Shard) -> tuple[float, float]:
        """The mean and the standard deviation."""
        c, chances = self._config, self._subject.chances[shard.layer]
        mean = square = 0.0
        for chance, columns in zip(chances, map(len, shard.parts), strict=True):
            mean += chance * columns
            square += chance * columns * columns
        return mean, math.sqrt(max(0, square - mean * mean / c.top_k) * (1 - c.top_k / c.experts))

    def _work(self, worker: int, size: float, macs: float, float_macs: float) -> float:
        rates = self._rates[worker]
        if worker in self._gpus:
            return max(size / rates.bandwidth, 2 * (macs + float_macs) / rates.arithmetic)
        reading, computing = size / rates.bandwidth, 2 * (macs + _FLOAT_COST * float_macs) / rates.arithmetic
        if self._model.buffer != "packed":
            return max(reading / _UNPACKED_BANDWIDTH, computing / _UNPACKED_ARITHMETIC)
        return max(reading, computing)

    def _hand_off(self, caller: int, callee: int, rows: int) -> float:
        if caller == callee:
            return 0
        ends = self._rates[caller], self._rates[callee]
        return max(end.call for end in ends) + 2 * FLOAT * rows * self._config.hidden / min(end.link for end in ends)

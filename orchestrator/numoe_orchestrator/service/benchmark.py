"""llama-bench's measurement: independent random tokens, through the scheduler and the workers."""

import asyncio
import random
import time
from collections import defaultdict
from dataclasses import dataclass, field

from numoe.errors import InputError
from numoe.plan import PAGE_TOKENS, pages_for
from numoe.v1 import worker_pb2 as pb
from numoe.v1.inference_pb2 import Sampling
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.requests import sampling
from numoe_orchestrator.service.service import Service

_TOTALS = [total.name for total in pb.OperationTotals.DESCRIPTOR.fields]


@dataclass(frozen=True)
class Workload:
    prompts: tuple[int, ...]
    generated: int
    depth: int  # tokens that are in the context already
    repetitions: int
    parallel: int  # sequences that generate together

    @property
    def pages(self) -> int:
        first = pages_for(self.depth + max((*self.prompts, self.generated)))
        return first + (self.parallel - 1) * pages_for(self.depth + self.generated)


@dataclass
class Measurement:
    rates: list[float] = field(default_factory=list)  # tokens a second, for each repetition
    seconds: float = 0
    # For each worker and operation, what the repetitions added to its totals.
    operations: dict[tuple[str, str], dict[str, float]] = field(default_factory=lambda: defaultdict(dict))


class Benchmark:
    def __init__(self, service: Service, workload: Workload) -> None:
        self._service, self._workload = service, workload
        self._sampling = sampling.resolve(Sampling(temperature=0))
        self._vocabulary = range(service.setup.checkpoint.config.vocabulary)
        self._prefixes = [self._random(workload.depth) for _ in range(workload.parallel)]
        self._pages: list[list[int]] = [[] for _ in range(workload.parallel)]

    async def run(self) -> dict[str, Measurement]:
        """The keys are like "pp512" and "tg128"."""
        w = self._workload
        if w.pages > self._service.cluster.plan.models[0].pages:
            raise InputError(f"This benchmark needs -c {w.pages * PAGE_TOKENS}.")
        if w.depth:
            await self._complete([self._sequence(index, 0, 1, cached=0) for index in range(w.parallel)])
        results = {f"pp{prompt}": await self._measure(1, prompt, 1) for prompt in w.prompts}
        if w.generated:
            results[f"tg{w.generated}" + f" x{w.parallel}" * (w.parallel > 1)] = await self._measure(
                w.parallel, 1, w.generated
            )
        return results

    async def _measure(self, sequences: int, prompt: int, steps: int) -> Measurement:
        async def repetition() -> float:
            batch = [self._sequence(index, prompt, steps, self._workload.depth) for index in range(sequences)]
            started = time.perf_counter()
            await self._complete(batch)
            return time.perf_counter() - started

        await repetition()  # The first warms up.
        measurement = Measurement()
        await self._add_totals(measurement, -1)
        times = [await repetition() for _ in range(self._workload.repetitions)]
        await self._add_totals(measurement, +1)
        measurement.rates, measurement.seconds = [sequences * prompt * steps / taken for taken in times], sum(times)
        return measurement

    async def _add_totals(self, measurement: Measurement, sign: int) -> None:
        cluster = self._service.cluster
        await cluster.refresh_reports()
        for worker, report in zip(cluster.plan.workers, cluster.reports, strict=True):
            for operation, totals in report.operations.items():
                sums = measurement.operations[worker.name, operation]
                sums |= {name: sums.get(name, 0) + sign * getattr(totals, name) for name in _TOTALS}

    async def _complete(self, sequences: list[Sequence]) -> None:
        await asyncio.gather(*map(self._service.engine.complete, sequences))

    def _sequence(self, index: int, prompt: int, steps: int, cached: int) -> Sequence:
        """Every repetition starts from the same cached prefix: rolling back only lowers a length."""
        tokens = self._prefixes[index] + self._random(prompt)
        forced = tokens + self._random(steps)
        return Sequence(
            tokens,
            self._sampling,
            len(forced),
            cached=cached,
            pages=self._pages[index],
            forced=forced,
            keeps_pages=True,
        )

    def _random(self, count: int) -> list[int]:
        return random.choices(self._vocabulary, k=count)

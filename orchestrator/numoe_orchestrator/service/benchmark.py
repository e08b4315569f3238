"""llama-bench's measurement: independent random tokens, through the scheduler and the workers."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from numoe.errors import InputError
from numoe.limits import PAGE_TOKENS, pages_for
from numoe.step_proto import sampler_from_proto
from numoe.v1 import worker_pb2 as pb
from numoe.v1.inference_pb2 import Sampling
from numoe_orchestrator.engine.policies.diffusing import Diffusing
from numoe_orchestrator.engine.policies.generating import Generating
from numoe_orchestrator.engine.sequence import CacheState, Sequence
from numoe_orchestrator.requests import sampling
from numoe_orchestrator.requests.diffusion import CanvasPolicies
from numoe_orchestrator.service.service import Service

_TOTALS = [total.name for total in pb.OperationTotals.DESCRIPTOR.fields]


@dataclass(frozen=True)
class Workload:
    prompts: tuple[int, ...]  # These are lengths.
    generated: tuple[int, ...]
    pairs: tuple[tuple[int, int], ...]  # Each is a prompt and its reply, timed together.
    depth: int  # This many tokens are in the context already.
    repetitions: int
    parallel: int  # This many sequences generate together.

    @property
    def pages(self) -> int:
        """The pages of KV cache that the workload needs. Only the first sequence runs the prompts."""
        longest_test = max((*self.prompts, *self.generated, *map(sum, self.pairs)))
        pages_of_first = pages_for(self.depth + longest_test)
        pages_of_each_other = pages_for(self.depth + max(self.generated, default=0))
        return pages_of_first + (self.parallel - 1) * pages_of_each_other


@dataclass
class Measurement:
    prompt_tokens: int
    generated_tokens: int  # This counts those of all sequences.
    rates: list[float] = field(default_factory=list)  # Each repetition has its tokens a second.
    seconds: float = 0
    canvas_steps: int = 0  # This counts a diffusion model's steps, over all sequences and repetitions.
    # For each worker and operation, this has what the repetitions added to its totals.
    operations: dict[tuple[str, str], dict[str, float]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def step_milliseconds(self) -> float | None:
        return 1000 * self.seconds / self.canvas_steps if self.canvas_steps else None


class Benchmark:
    def __init__(self, service: Service, workload: Workload) -> None:
        self._service = service
        self._workload = workload
        self._sampler = sampler_from_proto(sampling.resolve(Sampling(temperature=0)))
        self._vocabulary = range(service.setup.model.vocabulary)
        # Each of the parallel sequences keeps its prefix and its pages through all the tests.
        self._prefixes = [self._random_tokens(workload.depth) for _ in range(workload.parallel)]
        self._pages: list[list[int]] = [[] for _ in range(workload.parallel)]

    async def run(self) -> dict[str, Measurement]:
        """The keys are like "pp512" and "tg128"."""
        workload = self._workload
        if workload.pages > self._service.cluster.plan.models[0].pages:
            raise InputError(f"This benchmark needs -c {workload.pages * PAGE_TOKENS}.")
        if workload.depth:
            prefixes = [self._sequence(index, prompt=0, steps=1, computed=0) for index in range(workload.parallel)]
            await self._complete(prefixes)

        results = {}
        for prompt in workload.prompts:
            results[f"pp{prompt}"] = await self._measure(batch_size=1, prompt_tokens=prompt, generated=0)
        for generated in workload.generated:
            name = f"tg{generated}"
            if workload.parallel > 1:
                name += f" x{workload.parallel}"
            results[name] = await self._measure(workload.parallel, prompt_tokens=0, generated=generated)
        for prompt, generated in workload.pairs:
            results[f"pp{prompt}+tg{generated}"] = await self._measure(1, prompt, generated)
        return results

    async def _measure(self, batch_size: int, prompt_tokens: int, generated: int) -> Measurement:
        """Each generated token counts as the step that reads it. Without a prompt, the first token is made up."""
        prompt = prompt_tokens or 1
        measurement = Measurement(prompt_tokens, batch_size * generated)
        canvases = self._service.inference.parser.canvases
        if canvases and generated:
            await self._repeat(measurement, lambda: self._canvas_batch(canvases, batch_size, prompt, generated))
            return measurement

        steps = generated + 1 if prompt_tokens else generated

        def make_batch() -> list[Sequence]:
            return [self._sequence(index, prompt, steps, self._workload.depth) for index in range(batch_size)]

        await self._complete(make_batch())  # This warms up.
        await self._repeat(measurement, make_batch)
        return measurement

    async def _repeat(self, measurement: Measurement, make_batch: Callable[[], list[Sequence]]) -> None:
        """Times a new batch for each repetition, and adds the results to the measurement."""
        await self._add_totals(measurement, sign=-1)
        for _ in range(self._workload.repetitions):
            batch = make_batch()
            started = time.perf_counter()
            await self._complete(batch)
            seconds = time.perf_counter() - started

            tokens = len(batch) * measurement.prompt_tokens + measurement.generated_tokens
            measurement.rates.append(tokens / seconds)
            measurement.seconds += seconds
            for sequence in batch:
                if isinstance(sequence.policy, Diffusing):
                    measurement.canvas_steps += sequence.policy.steps_taken
        await self._add_totals(measurement, sign=+1)

    async def _add_totals(self, measurement: Measurement, sign: int) -> None:
        cluster = self._service.cluster
        await cluster.refresh_reports()
        for worker, report in zip(cluster.plan.workers, cluster.reports, strict=True):
            for operation, totals in report.operations.items():
                sums = measurement.operations[worker.name, operation]
                for name in _TOTALS:
                    sums[name] = sums.get(name, 0) + sign * getattr(totals, name)

    async def _complete(self, sequences: list[Sequence]) -> None:
        await asyncio.gather(*map(self._service.engine.complete, sequences))

    def _sequence(self, index: int, prompt: int, steps: int, computed: int) -> Sequence:
        """Every repetition starts from the same cached prefix, since rolling back only lowers a length."""
        tokens = self._prefixes[index] + self._random_tokens(prompt)
        forced = tokens + self._random_tokens(steps)
        policy = Generating(self._sampler, max_length=len(forced), forced=forced)
        return Sequence(tokens, policy, cache=CacheState(self._pages[index], computed=computed, is_pinned=True))

    def _canvas_batch(self, canvases: CanvasPolicies, batch_size: int, prompt: int, generated: int) -> list[Sequence]:
        """For a diffusion model, any depth is part of the prompt, and is timed with it."""
        limits = self._service.inference.parser.limits
        length = self._workload.depth + prompt
        policies = [canvases.make(length, self._sampler, generated, frozenset(), limits) for _ in range(batch_size)]
        if policies[0].max_length < length + generated:
            raise InputError(f"This benchmark needs -c and -ub of {length + generated}.")
        return [Sequence(self._random_tokens(length), policy) for policy in policies]

    def _random_tokens(self, count: int) -> list[int]:
        return random.choices(self._vocabulary, k=count)

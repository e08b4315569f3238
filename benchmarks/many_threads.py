"""Bounds the speed-up that more threads than this machine has would give. The result is a bound, and never a speed.

One real thread runs each step, cut as it would be for so many threads, and times every piece. Each piece counts with
its best of several runs. The pieces are then dealt to imagined threads by the pool's own rules, with barriers and
memory free.
"""

import argparse
import json
import random
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from benchmarks.report import print_table
from numoe.errors import NumoeError
from numoe.limits import pages_for
from numoe.platform.memory import shared_memory
from numoe.step import Sampler, SequenceRows, StateSlots, Step
from numoe_native import ffi, lib
from numoe_orchestrator.config.deployment import Deployment, Model, Placement, Worker
from numoe_orchestrator.service.planning import Planning, PlanningOptions, this_machine
from numoe_worker.executor.executor import Executor

MAX_THREADS = 1024
GENERATED_AT = (16, 48, 80, 112)  # These positions stand for the 128 tokens that `numoe bench` generates.
_MAX_STRETCHES = 1 << 24
_OUTSIDE_BLOCKS = ("embed", "output", "token_embd", "soft cap", "sample")


@dataclass
class Timing:
    """These are sums over some steps, by the labels of their operations."""

    nanoseconds: Counter[str] = field(default_factory=Counter)
    barriers: Counter[str] = field(default_factory=Counter)
    serial_nanoseconds: int = 0

    def add(self, other: "Timing") -> None:
        self.nanoseconds.update(other.nanoseconds)
        self.barriers.update(other.barriers)
        self.serial_nanoseconds += other.serial_nanoseconds


class Trial:
    """Runs one step again and again, for one number of threads. Each run's timing uses the best times so far."""

    def __init__(self, executor: Executor, step: Step, threads: int) -> None:
        self._executor = executor
        self._step = step
        self._threads = threads
        self._best = ffi.new("int64_t[]", _MAX_STRETCHES)

    def run(self) -> Timing:
        counters = self._executor.models[0].recorder.counters
        for counter in counters.values():
            counter.nanoseconds = 0
            counter.barriers = 0
        imagination = ffi.new("NmImagination *", (self._threads, self._best, _MAX_STRETCHES))
        lib.nm_imagine(self._executor.runtime.handle, imagination)
        list(self._executor.run(self._step))
        return Timing(
            nanoseconds=Counter({label: counter.nanoseconds for label, counter in counters.items()}),
            barriers=Counter({label: counter.barriers for label, counter in counters.items()}),
            serial_nanoseconds=imagination.serial_ns,
        )


def compare(executor: Executor, steps: list[Step], threads: int, runs: int) -> dict[str, Any]:
    """One thread and the imagined threads take turns."""
    alone = Timing()
    together = Timing()
    for step in steps:
        trials = [Trial(executor, step, 1), Trial(executor, step, threads)]
        rounds = [[trial.run() for trial in trials] for _ in range(runs)]
        alone.add(rounds[-1][0])
        together.add(rounds[-1][1])

    blocks = executor.models[0].model.layers * len(steps)
    block_barriers = sum(count for label, count in together.barriers.items() if label not in _OUTSIDE_BLOCKS)
    total = together.nanoseconds.total()
    operations = {}
    for label, nanoseconds in together.nanoseconds.most_common():
        if nanoseconds:
            operations[label] = {
                "fraction": nanoseconds / total,
                "speed_up": alone.nanoseconds[label] / nanoseconds,
                "barriers": together.barriers[label] / len(steps),
            }
    return {
        "speed_up": alone.nanoseconds.total() / total,
        "barriers": block_barriers / blocks,
        "serial_fraction": together.serial_nanoseconds / total,
        "serial_seconds_per_block": together.serial_nanoseconds / blocks / 1e9,
        "operations": operations,
    }


def measure(source: str, threads: int, prompt_tokens: int, runs: int, isa: str | None = None) -> dict[str, Any]:
    context = max(prompt_tokens, GENERATED_AT[-1] + 1)
    deployment = Deployment(
        model=Model(source=source, context=context, step_rows=context),
        workers=(Worker(),),
        placement=Placement(threads=1).changed(isa=isa),
    )
    plan = Planning(PlanningOptions(gpu="none"), this_machine())(deployment).plan
    with shared_memory() as descriptor:
        executor = Executor(plan, 0, descriptor)
    list(executor.load())
    tokens = random.Random(0).choices(range(executor.models[0].model.vocabulary), k=context)

    def step_of(start: int, end: int) -> Step:
        state = StateSlots(source=0, slot=0, settled=start, settles=end)
        rows = SequenceRows(tokens[start:end], start, range(pages_for(context)), sampler=Sampler(), state=state)
        return Step([rows], epoch=plan.epoch)

    list(executor.run(step_of(0, context)))  # This fills the caches, and touches all the memory.
    prompt = compare(executor, [step_of(0, prompt_tokens)], threads, runs)
    # A generated token is quick, and its pieces are short enough for one interrupt to matter. So it gets more runs.
    generation = compare(executor, [step_of(at, at + 1) for at in GENERATED_AT], threads, 4 * runs)
    return {
        "threads": threads,
        "isa": executor.runtime.isa,
        "pp": prompt["speed_up"],
        "tg": generation["speed_up"],
        "barriers": generation["barriers"],
        "prompt": prompt,
        "generation": generation,
    }


def _print_remainder(title: str, result: dict[str, Any]) -> None:
    rows = []
    for label, operation in result["operations"].items():
        cells = [f"{operation['fraction']:.1%}", f"{operation['speed_up']:.1f}x", f"{operation['barriers']:.0f}"]
        rows.append([label, *cells])
    print_table(
        f"{title}: at most {result['speed_up']:.1f}x. Serial work is {result['serial_fraction']:.0%} of what remains.",
        ["Operation", "Of what remains", "Speed-up", "Barriers in a step"],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-t", "--threads", type=int, default=64)
    parser.add_argument("-p", "--prompt", type=int, default=512, help="tokens in the prompt")
    parser.add_argument("-r", "--runs", type=int, default=3)
    parser.add_argument("--isa")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not (1 <= args.threads <= MAX_THREADS and 1 <= args.prompt <= lib.NM_MAX_ROWS and args.runs >= 1):
        parser.error(f"give 1 to {MAX_THREADS} threads, 1 to {lib.NM_MAX_ROWS} tokens, and at least one run")

    try:
        result = measure(args.model, args.threads, args.prompt, args.runs, args.isa)
    except NumoeError as error:
        sys.exit(str(error))
    if args.json:
        print(json.dumps(result))
        return
    print(f"Bounds for {args.threads} imagined threads, against one real thread with {result['isa']}.")
    print(f"A generated token crosses {result['barriers']:.1f} barriers in each block.")
    _print_remainder("A prompt", result["prompt"])
    _print_remainder("A generated token", result["generation"])


if __name__ == "__main__":
    main()

"""`numoe load` measures a running service. Each client sends its next request as soon as it has its last reply."""

import math
import random
import time
from argparse import Namespace
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from numoe import rpc
from numoe.client import Client
from numoe.errors import BusyError
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.keys import client_key

PERCENTILES = (50, 90, 99)
_RATES = ("requests", "prompt_tokens", "cached_tokens", "generated_tokens")


@dataclass
class _LoadSamples:
    first_token_seconds: list[float] = field(default_factory=list)
    inter_token_seconds: list[float] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # The keys are "refused" and those of _RATES.

    def add(self, other: "_LoadSamples") -> None:
        self.first_token_seconds += other.first_token_seconds
        self.inter_token_seconds += other.inter_token_seconds
        self.counts.update(other.counts)


def main(args: Namespace) -> None:
    samples = _LoadSamples()
    with (
        ThreadPoolExecutor(args.parallel) as pool,
        Client(str(args.grpc or rpc.DEFAULT_ADDRESS), token=client_key(args), model=args.model) as client,
    ):
        vocabulary = range(client.status().vocabulary)
        prefix = random.choices(vocabulary, k=args.shared)
        started = time.perf_counter()
        for client_samples in pool.map(lambda _: _run_client(client, args, prefix, vocabulary), range(args.parallel)):
            samples.add(client_samples)
    seconds = time.perf_counter() - started
    if args.json:
        _print_json(samples, seconds)
    else:
        _print_tables(samples, seconds, args.parallel)


def _run_client(client: Client, args: Namespace, prefix: list[int], vocabulary: range) -> _LoadSamples:
    samples = _LoadSamples()
    for _ in range(args.requests):
        prompt = prefix + random.choices(vocabulary, k=args.n_prompt)
        try:
            _time_request(client, prompt, args.n_gen, samples)
        except BusyError:
            samples.counts["refused"] += 1
    return samples


def _time_request(client: Client, prompt: list[int], max_tokens: int, samples: _LoadSamples) -> None:
    previous = time.perf_counter()
    for index, piece in enumerate(client.stream(token_ids=prompt, max_tokens=max_tokens, ignore_eos=True)):
        now = time.perf_counter()
        if index == 0:
            samples.first_token_seconds.append(now - previous)
        else:
            # Tokens that arrive together divide their time evenly.
            count = len(piece.token_ids)
            samples.inter_token_seconds += [(now - previous) / count] * count
        previous = now
    samples.counts.update(
        requests=1,
        prompt_tokens=piece.usage.prompt_tokens,
        cached_tokens=piece.usage.cached_tokens,
        generated_tokens=piece.usage.completion_tokens,
    )


def _print_json(samples: _LoadSamples, seconds: float) -> None:
    result: dict[str, object] = {"seconds": seconds, "refused": samples.counts["refused"]}
    for name in _RATES:
        result[f"{name}_per_s"] = samples.counts[name] / seconds
    result["first_token_s"] = _percentiles(samples.first_token_seconds)
    result["inter_token_s"] = _percentiles(samples.inter_token_seconds)
    display.print_json(result)


def _print_tables(samples: _LoadSamples, seconds: float, clients: int) -> None:
    counts = samples.counts
    title = f"{clients} clients: {counts['requests']} answers and {counts['refused']} refusals in {seconds:.1f} s"
    rates = [(name.replace("_", " "), f"{counts[name] / seconds:.1f}") for name in _RATES]
    display.print_table(title, ("", "a second"), rates)

    waits = [
        ("first token", *_milliseconds(samples.first_token_seconds)),
        ("inter token", *_milliseconds(samples.inter_token_seconds)),
    ]
    display.print_table("Milliseconds", ("", *(f"p{percent}" for percent in PERCENTILES)), waits)


def _milliseconds(seconds: list[float]) -> list[str]:
    return [f"{1e3 * value:.1f}" for value in _percentiles(seconds).values()]


def _percentiles(values: list[float]) -> dict[str, float]:
    """Uses the nearest rank."""
    if not values:
        return {}
    ranked = sorted(values)
    return {f"p{percent}": ranked[math.ceil(percent * len(ranked) / 100) - 1] for percent in PERCENTILES}

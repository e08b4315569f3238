"""numoe load: each client sends its next request as soon as it has the last one's answer."""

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

PERCENTILES = (50, 90, 99)


@dataclass
class _Tally:
    first_token: list[float] = field(default_factory=list)
    inter_token: list[float] = field(default_factory=list)  # Tokens that arrive together share their time evenly.
    counts: Counter[str] = field(default_factory=Counter)


def main(args: Namespace) -> None:
    def be_a_client(_: int) -> _Tally:
        tally = _Tally()
        for _ in range(args.requests):
            try:
                _ask(client, shared + random.choices(vocabulary, k=args.n_prompt), args.n_gen, tally)
            except BusyError:
                tally.counts["refused"] += 1
        return tally

    with ThreadPoolExecutor(args.parallel) as pool, Client(str(args.grpc or rpc.DEFAULT_ADDRESS)) as client:
        vocabulary = range(client.status().vocabulary)
        shared, started = random.choices(vocabulary, k=args.shared), time.perf_counter()
        tallies = list(pool.map(be_a_client, range(args.parallel)))
    seconds, counts = time.perf_counter() - started, sum((tally.counts for tally in tallies), Counter[str]())
    times = {
        name: _percentiles([x for t in tallies for x in getattr(t, name)]) for name in ("first_token", "inter_token")
    }
    rates = {
        f"{name}_per_s": counts[name] / seconds
        for name in ("requests", "prompt_tokens", "cached_tokens", "generated_tokens")
    }
    if args.json:
        display.print_json(
            {"seconds": seconds, "refused": counts["refused"], **rates, **{f"{k}_s": v for k, v in times.items()}}
        )
        return
    title = f"{args.parallel} clients: {counts['requests']} answers and {counts['refused']} refusals in {seconds:.1f} s"
    display.print_table(
        title, ("", "a second"), [(name[:-6].replace("_", " "), f"{x:.1f}") for name, x in rates.items()]
    )
    rows = [(name.replace("_", " "), *(f"{1e3 * x:.1f}" for x in each.values())) for name, each in times.items()]
    display.print_table("Milliseconds", ("", *(f"p{p}" for p in PERCENTILES)), rows)


def _ask(client: Client, prompt: list[int], count: int, tally: _Tally) -> None:
    before = time.perf_counter()
    for index, piece in enumerate(client.stream(token_ids=prompt, max_tokens=count, ignore_eos=True)):
        now, tokens = time.perf_counter(), len(piece.token_ids)
        if index:
            tally.inter_token += [(now - before) / tokens] * tokens
        else:
            tally.first_token.append(now - before)
        before = now
    usage = piece.usage
    tally.counts.update(requests=1, prompt_tokens=usage.prompt_tokens, cached_tokens=usage.cached_tokens)
    tally.counts.update(generated_tokens=usage.completion_tokens)


def _percentiles(values: list[float]) -> dict[str, float]:
    """By nearest rank."""
    ranked = sorted(values)
    return {f"p{p}": ranked[-(-p * len(ranked) // 100) - 1] for p in PERCENTILES if ranked}

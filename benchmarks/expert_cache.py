"""Replays a trained model's routing through the policy of a GPU's cache of experts. Prints Markdown.

The model answers some unlike questions, one after another. No GPU is needed, and no speed is measured.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.commands import print_progress
from benchmarks.report import print_table
from benchmarks.services import serving
from numoe import Client
from numoe.models.reading import open_model
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_worker.backends.gpu.cache_policy import CachePolicy, Swap

QUESTIONS = (
    "Write a long story about a lighthouse keeper.",
    "Write a Python class for a binary search tree, with insertion, deletion and tests.",
    "Erkläre ausführlich, wie ein Kühlschrank funktioniert.",
    "Solve 3x^2 - 14x + 8 = 0 step by step, and then check both roots.",
    "List twelve countries as JSON, each with its capital, currency and area.",
    "What caused the fall of the Western Roman Empire? Answer in detail.",
    "请详细介绍如何做西红柿炒鸡蛋。",
    "Draft a rental agreement for a flat, with numbered clauses.",
)
_MOST_TOKENS = 400
_FRACTIONS = (0.25, 0.5)
_MEMORY_ROWS = (8, 16, 32, 64, 128)
_LEADS = (0.02, 0.08, 0.16, 0.32)

Routing = NDArray[np.uint32]  # It is [token, layer, expert], with 1 where the token was routed.
Held = NDArray[np.bool_]  # It is [layer, expert].


class Outcome(NamedTuple):
    hit_rate: float
    copies_per_token: float


def routing_of_reply(client: Client, question: str) -> Routing:
    """The service counts routes only in total, so the reply is sent again, longer by a token each time."""
    reply = client.generate(messages=[{"role": "user", "content": question}], max_tokens=_MOST_TOKENS, seed=0)
    tokens = list(reply.token_ids)
    total = np.array(client.routing())
    earlier = np.zeros_like(total)
    routes = []
    for length in range(1, len(tokens) + 1):
        client.generate(token_ids=tokens[:length], max_tokens=1)
        counted = np.array(client.routing()) - total
        total += counted
        # The tokens since the prefix cache's last whole page are computed again, and were counted before.
        has_repeated = counted.sum(axis=1, keepdims=True) > earlier.sum(axis=1, keepdims=True)
        routes.append(counted - has_repeated * earlier)
        earlier = counted
    assert np.isin(routes, (0, 1)).all(), "A token has been routed in two ways."
    return np.array(routes, np.uint32)


def most_used(routing: Routing, fraction: float) -> Held:
    ranks = np.argsort(np.argsort(-routing.sum(axis=0, dtype=int), axis=1, kind="stable"), axis=1)
    return np.asarray(ranks < round(fraction * routing.shape[2]), np.bool_)


def fixed_choice(replies: Sequence[Routing], fraction: float) -> float:
    """Returns the hit rate of the experts that another reply used most, over all pairs of replies."""
    hits = 0
    queries = 0
    for profile in replies:
        is_held = most_used(profile, fraction)
        for reply in replies:
            if reply is not profile:
                hits += int(reply[:, is_held].sum())
                queries += int(reply.sum())
    return hits / queries


def replay(routing: Routing, fraction: float, **settings: float) -> Outcome:
    """The cache starts without a profile. As on a GPU, a place is empty during the step in which it is filled."""
    tokens, layers, experts = routing.shape
    policy = CachePolicy(np.ones((layers, experts), bool), int(routing[0, 0].sum()), **settings)
    is_held = most_used(routing[:0], fraction)
    arriving: list[Swap] = []
    hits = 0
    copies = 0
    for routes in routing:
        for swap in arriving:
            is_held[swap.layer, swap.newcomer] = True
        arriving = policy.swaps(is_held)
        for swap in arriving:
            is_held[swap.layer, swap.leaver] = False
        copies += len(arriving)
        hits += int(routes[is_held].sum())
        policy.note(routes)
    return Outcome(hits / int(routing.sum()), copies / tokens)


def _rows_of_settings(routing: Routing) -> Iterator[list[str]]:
    for memory_rows in _MEMORY_ROWS:
        for lead in _LEADS:
            row = [str(memory_rows), str(lead)]
            for fraction in _FRACTIONS:
                outcome = replay(routing, fraction, memory_rows=memory_rows, lead=lead)
                row += [f"{outcome.hit_rate:.1%}", f"{outcome.copies_per_token:.2f}"]
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", type=Path, required=True, help="a GGUF file of a trained model")
    parser.add_argument("--settings", action="store_true", help="also try other settings of the policy")
    args = parser.parse_args()

    replies = []
    with serving("-m", args.model, "--gpu", "none", "-c", 4096) as service, Client(service.grpc) as client:
        for question in QUESTIONS:
            print_progress(question)
            replies.append(routing_of_reply(client, question))
    routing = np.concatenate(replies)
    model = open_model(args.model)
    expert_bytes = ProfiledModel(model).routed_bytes(model.routed_layers[-1]) / model.experts

    rows = []
    for fraction in _FRACTIONS:
        hit_rate, copies = replay(routing, fraction)
        copied = f"{copies:.2f} experts, {copies * expert_bytes / 1e6:.1f} MB"
        rows.append([f"{fraction:.0%}", f"{hit_rate:.1%}", copied, f"{fixed_choice(replies, fraction):.1%}"])
    columns = ["Experts held", "Hits", "Copied for each token", "Hits of a fixed choice"]
    print_table(f"The cache, over {len(routing)} tokens:", columns, rows)
    if args.settings:
        columns = [f"{figure} at {fraction:.0%}" for fraction in _FRACTIONS for figure in ("Hits", "Copies")]
        print_table("Other settings:", ["Rows remembered", "Lead", *columns], _rows_of_settings(routing))


if __name__ == "__main__":
    main()

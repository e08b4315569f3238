"""numoe against itself: what the prefix cache and lookup are worth. These need a trained model."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.services import serving
from numoe import Client

CONVERSATION_TOKENS = 4000
_ROOT = Path(__file__).resolve().parent.parent
_TASKS = {
    "Edit a quoted text": "Repeat this text exactly, but replace 'Software' with 'Program':\n\n{licence}",
    "Write a story": "Write a long story about a lighthouse keeper.",
    "Explain": "Explain in detail how vaccines work.",
    "Write code": "Write a Python class for a linked list, with insert, delete and search.",
}


def second_turn_row(*flags: object) -> list[str]:
    def turn(text: str) -> tuple[float, int]:
        messages.append({"role": "user", "content": text})
        started, stream = time.perf_counter(), client.stream(messages=messages, max_tokens=60, temperature=0)
        pieces, seconds = [next(stream)], time.perf_counter() - started
        pieces += stream
        messages.append({"role": "assistant", "content": "".join(piece.text for piece in pieces)})
        return seconds, pieces[-1].usage.prompt_tokens

    messages: list[dict[str, str]] = []
    with serving(*flags, "-c", 8192) as service, Client(service.grpc) as client:
        manual = client.tokenize("\n".join(path.read_text() for path in sorted(_ROOT.glob("docs/*.md"))))
        first, tokens = turn(f"{client.detokenize(manual[:CONVERSATION_TOKENS])}\n\nWhat is this text about?")
        second, _ = turn("Thank you. Who would want to use it, and why?")
    return [str(tokens), f"{first:.2f}", f"{second:.2f}", f"**{first / second:.0f}x**"]


def lookup_rows(rounds: int, *flags: object) -> Iterator[list[str]]:
    """Both services stay up and take turns. An idle one uses no CPU."""
    with serving(*flags) as on, serving(*flags, "--draft-max", 0) as off, Client(on.grpc) as a, Client(off.grpc) as b:
        for name, task in _TASKS.items():
            messages = [{"role": "user", "content": task.format(licence=(_ROOT / "LICENSE").read_text())}]
            pairs = [
                [client.generate(messages=messages, max_tokens=200, temperature=0) for client in (a, b)]
                for _ in range(rounds)
            ]
            speeds = [[reply.timings.generation_tokens_per_second for reply in pair] for pair in pairs]
            ratio = median(with_lookup / without for with_lookup, without in speeds)
            yield [name, *(f"{median(each):.1f}" for each in zip(*speeds, strict=True)), f"**{ratio:.2f}x**"]

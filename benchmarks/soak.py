"""python -m benchmarks.soak [--seconds 600] [--clients 64] SERVE_FLAGS...

Clients stream, cancel, time out and send nonsense. Every request must end fittingly, and the service must stay whole.
"""

import argparse
import http.client
import json
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from benchmarks.footprint import proportional_size
from benchmarks.services import serving
from numoe import BusyError, Client, InputError, NumoeError

_PATIENCE = 300  # seconds, after which a request counts as hung
_WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "experts", "mix", "weights"]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}
_OPTIONS: list[dict[str, Any]] = [
    {},
    {},
    {"n": 2},
    {"logprobs": 2},
    {"json_schema": _SCHEMA},
    {"stop": "e"},
    {"top_p": 7},
]
_NONSENSE: list[Any] = [
    None,
    -1,
    0,
    2**70,
    1e308,
    "",
    "\0",
    "x" * 9999,
    [],
    [[]],
    [None],
    {},
    {"type": 3},
    [{"type": "x"}],
    True,
]
_FIELDS = [
    "messages",
    "input",
    "prompt",
    "max_tokens",
    "n",
    "stop",
    "tools",
    "tool_choice",
    "response_format",
    "temperature",
    "seed",
    "top_k",
]
_FIELDS += [
    "logit_bias",
    "logprobs",
    "top_logprobs",
    "system",
    "thinking",
    "text",
    "chat_template_kwargs",
    "stream_options",
]


@dataclass
class Outcome:
    endings: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)  # of all the service's processes, as time went on
    slowest_probe: float = 0


def _text(rng: random.Random) -> str:
    """Many start alike."""
    return " ".join(random.Random(rng.randrange(4)).choices(_WORDS, k=rng.randrange(60)) + rng.choices(_WORDS, k=4))


def _over_grpc(address: str, rng: random.Random) -> str:
    options = rng.choice(_OPTIONS)
    timeout = rng.choice([_PATIENCE, _PATIENCE, _PATIENCE, rng.uniform(0.01, 2)])
    try:
        with Client(address, timeout=timeout) as client:
            for piece in client.stream(_text(rng), max_tokens=rng.randint(1, 40), **options):
                if not piece.finish_reason and rng.random() < 0.1:
                    return "cancelled"
            assert piece.usage.completion_tokens, "a stream ended without its last piece"
    except InputError:
        assert "top_p" in options, "a good request was refused"
        return "refused as bad"
    except BusyError:
        return "queue full"
    except NumoeError as error:
        if timeout == _PATIENCE or "Deadline" not in str(error):
            raise
        return "timed out"
    return "answer"


def _over_http(address: str, rng: random.Random) -> str:
    text, most, streams, is_spoiled = _text(rng), rng.randint(1, 40), rng.random() < 0.6, rng.random() < 0.3
    body = {"messages": [{"role": "user", "content": text}], "input": text, "prompt": text, "stream": streams}
    body |= {"max_tokens": most, "max_output_tokens": most} | {
        rng.choice(_FIELDS): rng.choice(_NONSENSE) for _ in range(2 * is_spoiled)
    }
    data = json.dumps(body).encode()[: rng.choice([None, None, rng.randrange(99)]) if is_spoiled else None]
    connection = http.client.HTTPConnection(address, timeout=rng.choice([_PATIENCE] * 4 + [rng.uniform(0.01, 2)]))
    try:
        connection.request(
            "POST", f"/v1/{rng.choice(['chat/completions', 'completions', 'responses', 'messages'])}", data
        )
        reply = connection.getresponse()
        if reply.status != 200:
            assert reply.status == 429 or (reply.status == 400 and is_spoiled), (
                f"{reply.status} {reply.read()!r} {data!r:.300}"
            )
            return "queue full" if reply.status == 429 and json.load(reply)["error"] else "refused as bad"
        if streams and (is_spoiled or rng.random() < 0.2):
            return "cancelled"
        said = reply.read()
        assert re.search(rb"\[DONE\]|message_stop|response\.(in)?complete" if streams else rb'"usage"', said), said[
            -300:
        ]
        return "answer"
    except TimeoutError:
        assert connection.timeout != _PATIENCE, "a request hung"
        return "timed out"
    finally:
        connection.close()


def _probe(address: str, path: str) -> str:
    connection = http.client.HTTPConnection(address, timeout=10)
    connection.request("GET", path)
    with connection.getresponse() as reply:
        assert reply.status == 200, f"{path} gave {reply.status}"
        return reply.read().decode()


def run(grpc: str, web: str, pid: int, clients: int, seconds: float) -> Outcome:
    def be_a_client(seed: int) -> Counter[str]:
        rng, endings = random.Random(seed), Counter[str]()
        while time.monotonic() < end:
            try:
                endings[ending := _over_grpc(grpc, rng) if rng.random() < 0.5 else _over_http(web, rng)] += 1
                time.sleep(0.3 * (ending != "answer"))
            except Exception as error:
                outcome.faults.append(repr(error))
        return endings

    def busy() -> list[str]:
        started, _, metrics = time.monotonic(), _probe(web, "/health"), _probe(web, "/metrics")
        outcome.slowest_probe = max(outcome.slowest_probe, time.monotonic() - started)
        time.sleep(1)
        return re.findall(r"(?m)^numoe_(kv_cache_usage_perc|num_requests_\w+)\S* (?!0\.0$)", metrics)

    outcome, end = Outcome(), time.monotonic() + seconds
    with ThreadPoolExecutor(clients) as pool:
        results = pool.map(be_a_client, range(clients))
        while time.monotonic() < end:
            busy()
            outcome.memory.append(proportional_size(str(pid)))
        outcome.endings = sum(results, Counter[str]())
    if all(left := busy() for _ in range(10)):
        outcome.faults.append(f"{left} did not return to 0")
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    args, flags = parser.parse_known_args()
    with serving(*flags) as service:
        outcome = run(service.grpc, service.http, service.pid, args.clients, args.seconds)
    tenths = [outcome.memory[(len(outcome.memory) - 1) * tenth // 10] >> 20 for tenth in range(11)]
    print(f"Endings: {dict(outcome.endings)}\nMiB, at each tenth of the time: {tenths}")
    print(f"/health and /metrics together took at most {outcome.slowest_probe:.2f} s.", *outcome.faults[:20], sep="\n")
    return bool(outcome.faults)


if __name__ == "__main__":
    sys.exit(main())

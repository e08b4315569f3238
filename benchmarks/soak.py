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

_HUNG_SECONDS = 300  # A request that takes longer counts as hung.
# Each path takes its prompt in this field.
_PATHS = {
    "/v1/chat/completions": "messages",
    "/v1/completions": "prompt",
    "/v1/responses": "input",
    "/v1/messages": "messages",
}
_END_OF_STREAM = re.compile(rb"\[DONE\]|message_stop|response\.(in)?complete")
_BUSY_GAUGE = re.compile(r"(?m)^numoe_(kv_cache_usage_perc|num_requests_\w+)\S* (?!0\.0$)")
_WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "experts", "mix", "weights"]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}
_OPTIONS: list[dict[str, Any]] = [
    {},
    {},
    {"n": 2},
    {"logprobs": 2},
    {"json_schema": _SCHEMA},
    {"stop": "e"},
    {"top_p": 7},  # It must be refused.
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
class SoakResult:
    endings: Counter[str] = field(default_factory=Counter)  # How many requests ended in each way.
    faults: list[str] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)  # The bytes of all the service's processes, as time went on.
    slowest_probe: float = 0  # In seconds.


def _prompt(rng: random.Random) -> str:
    """Prompts start with one of four texts, so that many share a prefix."""
    prefix_rng = random.Random(rng.randrange(4))
    prefix = prefix_rng.choices(_WORDS, k=rng.randrange(60))
    return " ".join(prefix + rng.choices(_WORDS, k=4))


def _timeout(rng: random.Random, chance_of_short: float) -> float:
    return rng.uniform(0.01, 2) if rng.random() < chance_of_short else _HUNG_SECONDS


def _grpc_request(address: str, rng: random.Random) -> str:
    """Returns how the request ended, or raises if that was not fitting."""
    options = rng.choice(_OPTIONS)
    timeout = _timeout(rng, 1 / 4)
    try:
        with Client(address, timeout=timeout) as client:
            for chunk in client.stream(_prompt(rng), max_tokens=rng.randint(1, 40), **options):
                if not chunk.finish_reason and rng.random() < 0.1:
                    return "cancelled"
            assert chunk.usage.completion_tokens, "a stream ended without its last piece"
    except InputError:
        assert "top_p" in options, "a good request was refused"
        return "refused as bad"
    except BusyError:
        return "queue full"
    except NumoeError as error:
        if timeout == _HUNG_SECONDS or "Deadline" not in str(error):
            raise
        return "timed out"
    return "answer"


def _http_body(rng: random.Random, path: str, streams: bool, is_spoiled: bool) -> bytes:
    field = _PATHS[path]
    prompt = _prompt(rng)
    max_tokens = rng.randint(1, 40)
    body: dict[str, object] = {
        field: [{"role": "user", "content": prompt}] if field == "messages" else prompt,
        "stream": streams,
        "max_tokens": max_tokens,
        "max_output_tokens": max_tokens,
    }
    if not is_spoiled:
        return json.dumps(body).encode()
    for _ in range(2):
        body[rng.choice(_FIELDS)] = rng.choice(_NONSENSE)
    data = json.dumps(body).encode()
    is_cut_short = rng.random() < 1 / 3
    return data[: rng.randrange(99)] if is_cut_short else data


def _http_request(address: str, rng: random.Random) -> str:
    """Returns how the request ended, or raises if that was not fitting."""
    streams = rng.random() < 0.6
    is_spoiled = rng.random() < 0.3
    path = rng.choice(list(_PATHS))
    body = _http_body(rng, path, streams, is_spoiled)
    connection = http.client.HTTPConnection(address, timeout=_timeout(rng, 1 / 5))
    try:
        connection.request("POST", path, body)
        reply = connection.getresponse()
        if reply.status == 429:
            assert json.load(reply)["error"], "a full queue was not explained"
            return "queue full"
        if reply.status == 400 and is_spoiled:
            return "refused as bad"
        assert reply.status == 200, f"{reply.status} {reply.read()!r} {body!r:.300}"
        if streams and (is_spoiled or rng.random() < 0.2):
            return "cancelled"
        content = reply.read()
        is_whole = _END_OF_STREAM.search(content) if streams else b'"usage"' in content
        assert is_whole, content[-300:]
        return "answer"
    except TimeoutError:
        assert connection.timeout != _HUNG_SECONDS, "a request hung"
        return "timed out"
    finally:
        connection.close()


def _get(address: str, path: str) -> str:
    connection = http.client.HTTPConnection(address, timeout=10)
    connection.request("GET", path)
    with connection.getresponse() as reply:
        assert reply.status == 200, f"{path} gave {reply.status}"
        return reply.read().decode()


def _probe_and_pause(address: str, result: SoakResult) -> list[str]:
    """Times /health and /metrics, and returns the gauges of work in progress that are not at 0."""
    started = time.monotonic()
    _get(address, "/health")
    metrics = _get(address, "/metrics")
    result.slowest_probe = max(result.slowest_probe, time.monotonic() - started)
    time.sleep(1)
    return _BUSY_GAUGE.findall(metrics)


def run(grpc_address: str, http_address: str, pid: int, clients: int, seconds: float) -> SoakResult:
    result = SoakResult()
    deadline = time.monotonic() + seconds

    def run_client(seed: int) -> Counter[str]:
        rng = random.Random(seed)
        endings: Counter[str] = Counter()
        while time.monotonic() < deadline:
            try:
                ending = _grpc_request(grpc_address, rng) if rng.random() < 0.5 else _http_request(http_address, rng)
            except Exception as error:
                result.faults.append(repr(error))
                continue
            endings[ending] += 1
            if ending != "answer":
                time.sleep(0.3)
        return endings

    with ThreadPoolExecutor(clients) as pool:
        endings_by_client = pool.map(run_client, range(clients))
        while time.monotonic() < deadline:
            _probe_and_pause(http_address, result)
            result.memory.append(proportional_size(pid))
        for endings in endings_by_client:
            result.endings.update(endings)

    for _ in range(10):
        busy_gauges = _probe_and_pause(http_address, result)
        if not busy_gauges:
            return result
    result.faults.append(f"{busy_gauges} did not return to 0")
    return result


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    args, serve_flags = parser.parse_known_args()
    with serving(*serve_flags) as service:
        result = run(service.grpc, service.http, service.pid, args.clients, args.seconds)
    last = len(result.memory) - 1
    mebibytes = [result.memory[last * tenth // 10] >> 20 for tenth in range(11)]
    print(f"Endings: {dict(result.endings)}")
    print(f"MiB, at each tenth of the time: {mebibytes}")
    print(f"/health and /metrics together took at most {result.slowest_probe:.2f} s.")
    for fault in result.faults[:20]:
        print(fault)
    return 1 if result.faults else 0


if __name__ == "__main__":
    sys.exit(main())

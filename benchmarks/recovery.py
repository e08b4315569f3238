"""python -m benchmarks.recovery [--prompt 4000] [--trials 3] SERVE_FLAGS...

Times the pause in a stream whose worker is killed, and a long prompt's first token before and after a restart.
"""

import argparse
import itertools
import os
import random
import signal
import statistics
import time
from tempfile import TemporaryDirectory

from benchmarks.services import serving
from numoe import Client

_SHORT_PROMPT_TOKENS = 16
_KILLED_AT_PIECE = 3


def _prompt(client: Client, length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(client.status().vocabulary), k=length)


def pause_seconds(client: Client, seed: int) -> float:
    """Returns the longest time between two pieces of a stream."""
    pid = client.status().workers[0].pid
    times = []
    for _ in client.stream(token_ids=_prompt(client, _SHORT_PROMPT_TOKENS, seed), max_tokens=32, ignore_eos=True):
        times.append(time.perf_counter())
        if len(times) == _KILLED_AT_PIECE:
            os.kill(pid, signal.SIGKILL)
    assert client.status().workers[0].pid != pid, "the stream ended before its worker was killed"
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def first_token_seconds(client: Client, length: int, seed: int) -> float:
    prompt = _prompt(client, length, seed)
    started = time.perf_counter()
    client.generate(token_ids=prompt, max_tokens=1)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--prompt", type=int, default=4000)
    parser.add_argument("--trials", type=int, default=3)
    args, flags = parser.parse_known_args()
    pauses = []
    computed = []
    restored = []
    with TemporaryDirectory() as folder:
        # Each service restores the prompt that the one before it has computed.
        for trial in range(args.trials + 1):
            with serving(*flags, "--cache-dir", folder) as service, Client(service.grpc, timeout=3600) as client:
                if trial > 0:
                    restored.append(first_token_seconds(client, args.prompt, trial - 1))
                if trial < args.trials:
                    pauses.append(pause_seconds(client, trial))
                    computed.append(first_token_seconds(client, args.prompt, trial))
    print(f"The pause when a worker is killed: {statistics.median(pauses):.2f} s")
    print(f"The first token of a new prompt: {statistics.median(computed):.2f} s")
    print(f"The same after a restart: {statistics.median(restored):.2f} s")


if __name__ == "__main__":
    main()

"""`apply`, and faults under load. NUMOE_TEST_FAULTS=50 makes the seeded run a long one."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from numoe import Client, InputError, NumoeError
from tests.support.faults import ADMIN, EXACTLY, SEEDED, Wire, deployment, remote_workers
from tests.support.processes import numoe_json, refusal, serving, wait_until


@contextmanager
def under_load(server, clients=3):
    """Every stream must give the tokens that it gave before anything happened. Yields a wait for the next token."""

    def answer(seed):
        for piece in server.client.stream(**SEEDED | {"seed": seed}, max_tokens=200):
            flowing.set()
            yield from piece.token_ids

    def be_a_client(seed):
        while not done.is_set():
            assert list(answer(seed)) == expected[seed]

    def tokens_flow():
        flowing.clear()
        assert flowing.wait(60)

    done, flowing = threading.Event(), threading.Event()
    expected = [list(answer(seed)) for seed in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        results = pool.map(be_a_client, range(clients))
        try:
            yield tokens_flow
        finally:
            done.set()
        list(results)
    wait_until(lambda: server.metric("numoe_kv_cache_usage_perc") == 0)


def states(server):
    return {worker.name: worker.state for worker in server.client.status().workers}


def test_apply_drops_no_request_and_a_failed_one_brings_the_old_back(granite, tmp_path):
    def apply(*flags):
        return [
            worker["name"] for worker in numoe_json("apply", "--grpc", server.grpc, *flags, machine=ADMIN)["workers"]
        ]

    def refused(model, workers, **placement):
        return refusal(
            "apply", "--grpc", server.grpc, "-f", deployment(tmp_path, model, workers, **placement), machine=ADMIN
        )

    layers = {"split": "layers", "isa": "portable"}
    with remote_workers(tmp_path, 1) as (worker,), serving("-m", granite.gguf, *EXACTLY, machine=ADMIN) as server:
        far = {"name": "far", "address": worker.address}
        with under_load(server) as tokens_flow:
            assert apply("-f", deployment(tmp_path, granite.gguf, [{"name": "a"}, {"name": "b"}], **layers)) == [
                "a",
                "b",
            ]
            tokens_flow()
            assert apply("--rebalance") == ["a", "b"]
            assert apply("-f", deployment(tmp_path, granite.gguf, [{}, far], **layers)) == ["cpu0", "far"]
            assert "another model" in refused(granite.safetensors, [])
            assert "too little" in refused(granite.gguf, [{"memory": "1MiB"}])
            assert "old placement" in refused(
                granite.gguf, [far], isa="amx" if os.uname().machine == "aarch64" else "neon"
            )
            tokens_flow()
            assert states(server) == {"cpu0": "ready", "far": "ready"}
        assert server.metric("numoe_worker_restarts_total") == 0


def test_a_context_may_shrink_only_when_no_request_needs_it(granite):
    smaller = f"model: {{source: {granite.gguf}, context: 64}}"
    with serving("-m", granite.gguf, "-b", 1, machine=ADMIN) as server, Client(server.grpc, token="root") as admin:
        with closing(server.client.stream("a", ignore_eos=True, n=16)) as running:
            next(running)
            with pytest.raises(InputError, match="new context holds 64"):
                admin.apply(smaller)
        wait_until(lambda: server.metric("numoe_num_requests_running") == 0)
        assert admin.apply(smaller).context == 64
        assert len(server.client.generate(**SEEDED).token_ids) == 63


def test_no_fault_loses_or_repeats_a_token(granite, tmp_path):
    def lose(name):
        wait_until(lambda: states(server)[name] == "dead" and server.client.status().state == "serving", 60)
        tokens_flow()

    def signal_own(number):
        before = server.metric("numoe_worker_restarts_total")
        os.kill(rng.choice([w.pid for w in server.client.status().workers if not w.address]), number)
        wait_until(lambda: server.metric("numoe_worker_restarts_total") > before)

    def kill_far():
        workers[index].close()
        lose(names[index])
        workers[index].start()
        admin.apply()

    def freeze_far():
        workers[index].process.send_signal(signal.SIGSTOP)
        lose(names[index])
        workers[index].process.send_signal(signal.SIGCONT)
        admin.apply()

    def cut():
        wires[index].is_whole.clear()
        lose(names[index])
        with pytest.raises(NumoeError, match="does not answer"):
            admin.apply()
        wires[index].is_whole.set()
        admin.apply()

    faults = [lambda: signal_own(signal.SIGKILL), kill_far, freeze_far, cut, lambda: admin.apply(rebalance=True)]
    faults += [lambda: signal_own(signal.SIGSTOP)]
    rng, names = random.Random(0), "ab"
    with (
        remote_workers(tmp_path, 2) as workers,
        closing(Wire(workers[0].address)) as a,
        closing(Wire(workers[1].address)) as b,
    ):
        wires = a, b
        listed = [{}, *({"name": name, "address": wire.address} for name, wire in zip(names, wires, strict=True))]
        with (
            serving("-f", deployment(tmp_path, granite.gguf, listed), *EXACTLY, machine=ADMIN) as server,
            Client(server.grpc, token="root", timeout=120) as admin,
            under_load(server) as tokens_flow,
        ):
            for turn in range(int(os.environ.get("NUMOE_TEST_FAULTS", "5"))):
                index = rng.randrange(2)
                time.sleep(rng.random() / 4)
                (faults[turn] if turn < len(faults) else rng.choice(faults))()
                wait_until(lambda: set(states(server).values()) == {"ready"}, 60)
                tokens_flow()

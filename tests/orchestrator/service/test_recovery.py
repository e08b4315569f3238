"""`apply`, and faults under load. NUMOE_TEST_FAULTS=50 makes the seeded run a long one."""

import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest

from numoe import Client, InputError, NumoeError
from numoe.models.reading import open_model
from tests.support.faults import ADMIN, EXACTLY, SEEDED, Wire, deployment, holders_of, kill_worker, remote_workers
from tests.support.gpus import machine_with
from tests.support.processes import numoe, numoe_json, refusal, serving, wait_until
from tests.support.tiny_models import random_tokens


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
            assert "Another model needs room" in refused(granite.safetensors, [])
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

    def freeze_far():
        workers[index].process.send_signal(signal.SIGSTOP)
        lose(names[index])
        workers[index].process.send_signal(signal.SIGCONT)

    def cut():
        wires[index].is_whole.clear()
        lose(names[index])
        with pytest.raises(NumoeError, match="does not answer"):
            admin.apply()
        wires[index].is_whole.set()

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


def test_no_kill_during_a_write_to_the_disk_cache_changes_a_token(tiny, tmp_path):
    """The pages are few and each turn's prompt is new, so entries are written, read and evicted all the time."""

    def ask(service, turn):
        request = SEEDED | {"token_ids": random_tokens(100, turn % 3) + random_tokens(70, turn)}
        for piece in service.client.stream(**request, max_tokens=40):
            progress.set()
            yield from piece.token_ids

    def be_a_client(first):
        turn = first
        while not done.is_set():
            assert list(ask(server, turn)) == expected[turn]
            turn = (turn + 2) % len(expected)

    rng, done, progress = random.Random(0), threading.Event(), threading.Event()
    flags = ("-m", tiny["qwen35moe"].gguf, "--cpu-workers", 2, "-c", 512, *EXACTLY)
    with serving(*flags) as undisturbed:
        expected = [list(ask(undisturbed, turn)) for turn in range(24)]
    with serving(*flags, "--cache-dir", tmp_path, "--cache-disk", "3MiB") as server, ThreadPoolExecutor() as pool:
        results = pool.map(be_a_client, range(2))
        try:
            for fault in range(1, 1 + int(os.environ.get("NUMOE_TEST_FAULTS", "12"))):
                progress.clear()
                assert progress.wait(60)
                time.sleep(rng.random() / 20)
                kill_worker(server, rng.randrange(2), with_holders=fault % 25 == 10)
                wait_until(lambda fault=fault: server.metric("numoe_worker_restarts_total") == fault)
                wait_until(lambda: server.client.status().state == "serving")
        finally:
            done.set()
        list(results)
        assert len(psutil.Process(server.process.pid).children()) <= 5  # Holders, workers, and the template's.
    assert "damaged" not in server.log
    assert 0 < sum(file.stat().st_size for file in tmp_path.iterdir()) <= 3 << 20


@pytest.mark.parametrize("gpu", ["none", "webgpu"])
def test_a_worker_without_caches_is_replaced_alone_and_reads_nothing(granite, tmp_path, gpu):
    def ask():
        reply = server.client.generate(**SEEDED | {"token_ids": random_tokens(100)}, max_tokens=20)
        return reply.token_ids, reply.usage.cached_tokens

    model = shutil.copy(granite.gguf, tmp_path / "m.gguf")
    flags = ("-f", deployment(tmp_path, model, [{"name": "a"}, {"name": "b"}], override_tensor=["exps=b", ".=a"]))
    victim = 1
    if gpu != "none":
        flags, victim = ("-m", model, "--gpu", gpu, "-ngl", 99, "--cpu-moe"), 0
    with serving(*flags, machine=machine_with("webgpu") if gpu != "none" else ADMIN) as server:
        ask()
        expected = ask()
        survivor = server.client.status().workers[1 - victim].pid
        os.remove(model)
        kill_worker(server, victim)
        assert (ask(), expected[1]) == (expected, 96)
        assert server.client.status().workers[1 - victim].pid == survivor
        assert server.metric("numoe_worker_restarts_total") == 1


def test_apply_loads_only_the_weights_that_move(granite, tmp_path):
    """The file is zeroed behind the service's back, so each weight that is read again would show."""
    model = shutil.copy(granite.gguf, tmp_path / "m.gguf")
    tensor, status = open_model(model).checkpoint.tensors["blk.0.ffn_down_exps.weight"], model.stat()
    with serving("-m", model, *EXACTLY, machine=ADMIN) as server, Client(server.grpc, token="root") as admin:
        expected = server.client.score(random_tokens(40))
        with open(model, "r+b") as file:
            file.seek(tensor.extents[0].offset)
            file.write(bytes(tensor.file_bytes))
        os.utime(model, ns=(status.st_atime_ns, status.st_mtime_ns))
        admin.apply(deployment(tmp_path, model, [{}, {}], split="layers").read_text())
        assert server.client.score(random_tokens(40)) == pytest.approx(expected, abs=1e-4)
        assert len(holders_of(server)) == 2
        admin.apply(deployment(tmp_path, model, [{}, {}], split="width").read_text())
        assert server.client.score(random_tokens(40)) != pytest.approx(expected, abs=1e-4)


def test_a_remote_worker_serves_one_service_at_a_time(granite, tmp_path):
    with remote_workers(tmp_path, 1) as (worker,):
        file = deployment(tmp_path, granite.gguf, [{"address": worker.address}])
        with serving("-f", file) as server:
            second = numoe("run", "-f", file, "-p", "a", "-n", 1)
            assert (second.returncode, "serves another service" in second.stderr) == (1, True)
            assert server.client.generate("a", max_tokens=2, ignore_eos=True).token_ids
            assert server.metric("numoe_worker_restarts_total") == 0
        assert numoe_json("run", "-f", file, "-p", "a", "-n", 1, "--ignore-eos")["token_ids"]

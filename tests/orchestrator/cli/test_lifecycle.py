"""Signals, dead workers and clients that go away."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest

from numoe import rpc
from numoe.v1 import inference_pb2, inference_pb2_grpc, worker_pb2, worker_pb2_grpc
from tests.support import builds
from tests.support.faults import EXACTLY, SEEDED, kill_worker
from tests.support.processes import ANY_PORTS, http_get, numoe, serving, start, wait_until, with_patch
from tests.support.tiny_models import CONTEXT, random_tokens


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize(("command", "moment"), [("serve", "starting"), ("serve", "working"), ("run", "working")])
def test_nothing_outlives_the_orchestrator(granite, tmp_path, command, moment, number):
    shared_before = set(os.listdir("/dev/shm"))
    flags = ("--json", *ANY_PORTS) if command == "serve" else ("-p", "the", "--ignore-eos", "--temp", 2)
    machine = builds.HERE.with_env(TMPDIR=str(tmp_path))
    with start(command, "-m", granite.gguf, "--cpu-workers", 2, *flags, machine=machine, process_group=0) as process:
        workers = wait_until(lambda: len(found := psutil.Process(process.pid).children()) >= 2 and found)
        if moment == "working":
            assert process.stdout.read(1)
            workers = psutil.Process(process.pid).children()
        os.killpg(process.pid, number)  # As a terminal sends Ctrl-C.
        stderr = process.finish(30)[1]
    wait_until(lambda: all(map(is_gone, workers)))
    assert process.returncode == (-9 if number == signal.SIGKILL else 0 if command == "serve" else 128 + number)
    assert "Traceback" not in stderr
    assert set(os.listdir("/dev/shm")) == shared_before
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_a_signal_that_another_thread_takes_stops_it_too(granite, tmp_path, command):
    """The kernel may give a process's signal to any thread that does not block it."""

    def takes_signals(thread):
        return f"SigBlk:\t{0:016}" in Path(f"/proc/{process.pid}/task/{thread}/status").read_text()

    flags = {"serve": ("-m", granite.gguf, *ANY_PORTS), "worker": ("--listen", "127.0.0.1:0", "--cache", tmp_path)}
    with start(command, "--json", *flags[command]) as process:
        assert process.stdout.readline()
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        others = (thread.id for thread in psutil.Process(process.pid).threads() if thread.id != process.pid)
        assert ctypes.CDLL(None).tgkill(process.pid, next(filter(takes_signals, others)), signal.SIGTERM) == 0
        stderr = process.finish(30)[1]
    assert process.returncode == 0, stderr


@pytest.mark.parametrize(("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_lost_worker_is_replaced_and_its_requests_go_on(granite, victim, number):
    with serving("-m", granite.gguf, "--cpu-workers", 2, "-np", 1, *EXACTLY) as server, ThreadPoolExecutor() as pool:
        pid, running = server.client.status().workers[victim].pid, server.client.stream(**SEEDED, max_tokens=250)
        pieces, waiting = [next(running)], pool.submit(server.client.generate, **SEEDED, max_tokens=250)
        os.kill(pid, number)
        assert [token for piece in (*pieces, *running) for token in piece.token_ids] == waiting.result().token_ids
        assert server.metric("numoe_worker_restarts_total", worker=f"cpu{victim}") == 1
        assert (server.metric("numoe_worker_up"), psutil.pid_exists(pid)) == (2, False)
    assert f"Worker cpu{victim}" in server.log


def test_a_worker_that_dies_while_idle_is_replaced_until_that_fails_for_good(granite, tmp_path):
    machine = with_patch(
        tmp_path, "from numoe_orchestrator.service import supervisor; supervisor.RETRY_SECONDS = (0, 0)"
    )
    model = shutil.copy(granite.gguf, tmp_path)
    with serving("-m", model, machine=machine) as server:
        os.kill(server.client.status().workers[0].pid, signal.SIGKILL)
        wait_until(lambda: server.metric("numoe_worker_restarts_total") and server.client.status().state == "serving")
        os.remove(model)
        kill_worker(server, with_holders=True)
        assert server.process.wait(30) == 1
    assert "did not come back in 2 attempts" in server.log.splitlines()[-1]


def test_an_error_of_the_system_is_one_failed_attempt(granite, tmp_path):
    patch = (
        "from numoe_orchestrator.cluster.cluster import Cluster; import os; "
        "Cluster.repair = lambda *_: os.close(999999)"
    )
    with serving("-m", granite.gguf, *EXACTLY, machine=with_patch(tmp_path, patch)) as server:
        expected = server.client.generate(**SEEDED, max_tokens=9).token_ids
        kill_worker(server)
        assert server.client.generate(**SEEDED, max_tokens=9).token_ids == expected
    assert "Bad file descriptor" in server.log


def test_stopping_has_a_limit(granite, tmp_path):
    patch = (
        "from numoe_orchestrator.cli import session; session.STOP_SECONDS = 2; import threading, time; "
        "threading.Thread(target=time.sleep, args=[999]).start()"
    )
    with serving("-m", granite.gguf, machine=with_patch(tmp_path, patch)) as server:
        pass
    assert (server.process.returncode, "is cut short" in server.log) == (0, True)


def test_a_full_disk_is_a_plain_error_and_leaves_no_file(granite, tmp_path):
    with open("/dev/full", "w") as full:
        result = numoe("plan", "-m", granite.gguf, "--json", stdout=full)
    assert (result.returncode, result.stderr) == (
        1,
        "numoe: error: Cannot write the output: No space left on device.\n",
    )

    limited = builds.Machine(prefix=("prlimit", "--fsize=10"))
    result = numoe("plan", "-m", granite.gguf, "--write", tmp_path / "new.yaml", machine=limited)
    assert (result.returncode, "File too large" in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_a_worker_that_cannot_start_is_an_error(granite):
    result = numoe("run", "-m", granite.gguf, "-p", "a", machine=builds.HERE.with_env(NUMOE_WORKER_WRAPPER="false"))
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "numoe: error: Worker cpu0 died with status 1.")


def test_a_client_that_goes_away_frees_its_pages_even_during_the_prompt(granite):
    with serving("-m", granite.gguf, "-b", 1, "--isa", "portable") as server:
        with grpc.insecure_channel(server.grpc, rpc.CHANNEL_OPTIONS) as channel:
            request = inference_pb2.GenerateRequest(token_ids=random_tokens(CONTEXT - 10))
            call = inference_pb2_grpc.InferenceStub(channel).Generate.future(request)
            wait_until(lambda: server.metric("numoe_kv_cache_usage_perc") > 0.9)
            assert http_get(server.http, "/health")[0] == 200
            call.cancel()
        wait_until(lambda: server.metric("numoe_kv_cache_usage_perc") == 0)
        assert server.metric("numoe_request_success_total", finished_reason="abort") == 1
        assert server.metric("numoe_generation_tokens_total") == 0


def test_idle_workers_sleep(granite):
    with serving("-m", granite.gguf) as server:
        server.client.generate("the", max_tokens=5)
        threads = list(Path(f"/proc/{server.client.status().workers[0].pid}/task").glob("*/stat"))
        wait_until(
            lambda: all(
                thread.read_text().rpartition(")")[2].split()[0] == "S" for thread in threads if thread.exists()
            )
        )


def test_health_is_503_until_the_model_answers(granite, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        http = f"127.0.0.1:{probe.getsockname()[1]}"
    os.mkfifo(gate := tmp_path / "gate")
    machine = builds.HERE.with_env(NUMOE_WORKER_WRAPPER=f"""sh -c 'cat {gate} >/dev/null; exec "$@"' -""")
    with start("serve", "-m", granite.gguf, "--grpc", ":0", "--http", http, machine=machine) as process:
        wait_until(lambda: psutil.Process(process.pid).children())
        try:
            assert [http_get(http, path)[0] for path in ("/live", "/health", "/metrics")] == [200, 503, 200]
        finally:
            gate.write_text("")
        wait_until(lambda: http_get(http, "/health")[0] == 200)


def test_a_worker_answers_only_its_own_orchestrator(granite):
    with serving("-m", granite.gguf) as server:
        sockets = psutil.Process(server.client.status().workers[0].pid).net_connections("unix")
        (address,) = {f"unix-abstract:{each.laddr[1:]}" for each in sockets if each.laddr.startswith("@numoe-")}
        with grpc.insecure_channel(address, rpc.CHANNEL_OPTIONS) as channel, pytest.raises(grpc.RpcError) as refused:
            worker_pb2_grpc.WorkerStub(channel).Report(worker_pb2.ReportRequest())
        assert refused.value.code() is grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("words", [["--help"], ["--version"], ["run", "--help"]], ids=str)
def test_help_and_version_import_nothing_heavy(words):
    code = "import sys; from numoe_orchestrator.cli.main import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-X", "importtime", "-c", code, *words], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert (result.returncode, "numoe" in result.stdout) == (0, True)
    assert not imported & {"grpc", "numpy", "pydantic", "rich", "yaml", "asyncio", "tokenizers", "numoe_native"}

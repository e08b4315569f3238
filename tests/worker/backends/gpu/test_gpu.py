"""GPU workers beside CPU workers, on tiny models against transformers."""

import json
import os
import re
import signal

import numpy as np
import pytest

from numoe_orchestrator.cluster import gpus
from numoe_orchestrator.hardware.machine import Gpu
from tests.native.test_kernels import run_cases
from tests.numoe.models.test_models import EXACT, ROUNDED, without_a_choice
from tests.support import builds
from tests.support.gpus import KINDS, machine_with, without
from tests.support.processes import numoe, numoe_json, refusal, serving, wait_until
from tests.support.tiny_gguf import round_weights, write_gguf
from tests.support.tiny_models import logprobs_of, random_tokens, scores_of

TOKENS = random_tokens(60)
SMALL = ("-c", 128, "--isa", "portable")

# The sizes of the tiny Granite.
LAYERS = 3
HIDDEN = 128
TOP_K = 3
WIDTH = 96

every_kind = pytest.mark.parametrize("kind", KINDS)


def assert_matches(client, model, allowed=EXACT):
    """Compares a prompt's scores, and then four greedy tokens, with those of transformers."""
    assert np.abs(np.array(client.score(TOKENS)) - scores_of(model, TOKENS)).mean() < allowed
    prompt = TOKENS[:31]
    generated = list(client.generate(token_ids=prompt, max_tokens=4, temperature=0, ignore_eos=True).token_ids)
    logprobs = logprobs_of(model, prompt + generated)[len(prompt) - 1 : -1]
    below_the_best = logprobs.max(axis=1) - logprobs[range(4), generated]
    assert below_the_best.mean() < allowed / 2


def weight_buffers_of(worker):
    return {name for name in ("packed", "host", "mapped", "device") if worker.memory[name]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["webgpu", "cuda"])
def test_doctor_checks_every_kernel(kind):
    report = numoe_json("doctor", "--kernels", "--gpu", kind, machine=machine_with(kind))
    checked = {check["operation"] for check in report["kernels"] if check["isa"] == f"{kind}:0" and check["passed"]}
    assert {"project Q4_K", "route and experts", "NaN and Inf"} < checked
    assert report["gpus"][0]["kind"] == kind


@pytest.mark.parametrize("kind", [pytest.param("webgpu", marks=pytest.mark.slow), "cuda"])
@pytest.mark.slow
def test_kernels_around_their_edges(kind):
    run_cases(f"{kind}:0", machine_with(kind), "worker/backends/gpu/gpu_kernel_cases.py")


# Placing is the same code for every backend, and Triton's interpreter is slow. So cuda runs only four of these.
PLACEMENTS = [
    ("webgpu", "granitemoe", "-ngl 99 --no-host", "packed"),
    pytest.param("webgpu", "qwen3moe", "-ngl 99 --host-buffers", "host", marks=pytest.mark.slow),
    pytest.param("webgpu", "qwen3moe", "--cpu-moe --no-host --cpu-workers 2", "packed", marks=pytest.mark.slow),
    ("webgpu", "granitemoe", "--cpu-moe --host-buffers --cpu-workers 2", "host"),
    pytest.param("webgpu", "granitemoe", "-ngl 2 --no-host --cpu-workers 2", "packed", marks=pytest.mark.slow),
    pytest.param("webgpu", "qwen3moe", "-ngl 2 --host-buffers", "host", marks=pytest.mark.slow),
    pytest.param("webgpu", "granitemoe", "-ngl 1 --no-repack", "mapped", marks=pytest.mark.slow),
    ("webgpu", "granitemoe", "--n-cpu-moe 1 --no-host", "packed"),
    pytest.param("webgpu", "qwen3moe", "--n-cpu-moe 2 --host-buffers", "host", marks=pytest.mark.slow),
    pytest.param(
        "webgpu", "granitemoe", "-ngl 2 -ot up_exps=CPU,exps=CUDA0 --host-buffers", "host", marks=pytest.mark.slow
    ),
    pytest.param("cuda", "granitemoe", "-ngl 99 --no-host", "packed", marks=pytest.mark.slow),
    pytest.param("cuda", "qwen3moe", "-ngl 99 --host-buffers", "host", marks=pytest.mark.slow),
    ("cuda", "qwen3moe", "--cpu-moe --no-host --cpu-workers 2", "packed"),
    pytest.param("cuda", "granitemoe", "--cpu-moe --host-buffers --cpu-workers 2", "host", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("kind", "family", "flags", "buffer"), PLACEMENTS)
def test_every_placement_gives_the_same_results(tiny, kind, family, flags, buffer):
    flags = ("-m", tiny[family].gguf, "--gpu", kind, *SMALL, "--offload-rows", 40, *flags.split())
    with serving(*flags, machine=machine_with(kind)) as server:
        assert_matches(server.client, tiny[family].reference)
        *_, cpu_worker, gpu_worker = server.client.status().workers
        assert weight_buffers_of(gpu_worker) == {"device"}
        assert weight_buffers_of(cpu_worker) == {buffer}


@pytest.mark.slow
def test_safetensors_are_quantised_on_their_way_to_the_gpu_and_to_host_buffers(tmp_path):
    without_a_choice("granitemoe").save_pretrained(tmp_path)
    flags = ("--gpu", "webgpu", "-c", 128, "--n-cpu-moe", 2, "--host-buffers", "--offload-rows", 40)
    with serving("-m", tmp_path, *flags, machine=machine_with("webgpu")) as server:
        assert_matches(server.client, round_weights(without_a_choice("granitemoe"), "Q8_0"), ROUNDED)


@pytest.mark.slow
def test_two_gpu_workers_with_hot_experts(granite, tmp_path):
    workers = [{"name": name, "kind": "webgpu", "device": 0} for name in "ab"]
    rules = [{"layers": 0, "experts": "1,4", "workers": ["a", "b"]}, {"layers": 2, "experts": "0-2", "workers": "a"}]
    placement = {"gpu_layers": "all", "tensor_split": [1, 1], "cpu_moe": True, "rules": rules}
    deployment = {"model": str(granite.gguf), "workers": workers, "placement": placement}
    (tmp_path / "d.yaml").write_text(json.dumps(deployment))
    plan = numoe_json("plan", "-f", tmp_path / "d.yaml", *SMALL, machine=machine_with("webgpu"))
    assert [layer["attention"] for layer in plan["layers"]] == [["a"], ["a"], ["b"]]
    with serving("-f", tmp_path / "d.yaml", *SMALL, machine=machine_with("webgpu")) as server:
        assert_matches(server.client, granite.reference)
        assert [sum(layer) for layer in server.client.routing()[:2]] == [TOP_K * (1 + 59 + 31 + 3)] * 2
        for planned, worker in zip(plan["workers"][1:], server.client.status().workers[1:], strict=True):
            assert worker.memory["device"] == planned["weights"]
            assert worker.memory["context"] == planned["context"]
            assert worker.memory["compute"] <= planned["compute"]


@pytest.mark.parametrize("kind", ["webgpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_with_cpu_moe_a_token_is_one_round_trip_a_block_and_moves_only_rows(granite, kind):
    def totals():
        names = ("share_call_seconds_count", "gpu_waits_total", "gpu_submissions_total")
        moved = [server.metric("numoe_gpu_moved_bytes_total", what=what) for what in ("rows", "weights")]
        return np.array([server.metric(f"numoe_{name}", worker="gpu0") for name in names] + moved)

    flags = ("-m", granite.gguf, "--gpu", kind, *SMALL, "--cpu-moe", "--no-host")
    with serving(*flags, machine=machine_with(kind)) as server:
        before = totals()
        server.client.generate(token_ids=[5], max_tokens=4, ignore_eos=True)
        calls, waits, submissions, rows, weights = (totals() - before) / 4
    assert calls == LAYERS
    assert waits == submissions == LAYERS + 1  # The last submission fetches the logits.
    assert weights == 0
    assert rows == 4 * (2 * HIDDEN + LAYERS * (2 * HIDDEN + 32) + 416)  # Routes and logits are padded to 32.


@pytest.mark.parametrize("simulator", [builds.amxsim, builds.stand_in], ids=lambda machine: machine.__name__)
@pytest.mark.parametrize("flag", ["--no-host", pytest.param("--host-buffers", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_neither_no_host_value_turns_amx_off(tmp_path, simulator, flag):
    def macs_for(rows):
        before = [server.metric("numoe_kernel_macs_total", isa=isa) for isa in ("amx", "webgpu")]
        server.client.score(random_tokens(rows + 1))
        after = [server.metric("numoe_kernel_macs_total", isa=isa) for isa in ("amx", "webgpu")]
        return (np.array(after) - before) / rows

    machine_with("webgpu")
    path = write_gguf(tmp_path / "m.gguf", without_a_choice("granitemoe"), "granitemoe", "Q4_0")
    experts = LAYERS * 7 * 3 * HIDDEN * WIDTH
    flags = ("--gpu", "webgpu", "-c", 128, "--isa", "amx", "--cpu-moe", flag, "--offload-rows", 40)
    with serving("-m", path, *flags, machine=simulator()) as server:
        short_amx, short_gpu = macs_for(39)
        long_amx, long_gpu = macs_for(40)
        packed = server.metric("numoe_worker_memory_bytes", buffer="packed")
    assert short_amx == experts
    if flag == "--no-host":
        assert (long_amx, long_gpu) == (experts, short_gpu)
        assert packed > 0
    else:
        assert (long_amx, long_gpu) == (0, short_gpu + experts)
        assert packed == 0


@pytest.mark.slow
def test_a_sweep(granite):
    machine_with("webgpu")
    flags = ("bench", "-m", granite.gguf, "--gpu", "webgpu", "-n", 2, "-r", 1, "--sweep", "no-host=true,false")
    runs = numoe_json(*flags, "-p", "4,8", "--sweep", "cpu_moe=0,3")["runs"]
    assert [tuple(run["settings"].values()) for run in runs] == [(True, 0), (True, 3), (False, 0), (False, 3)]
    assert [bool(run["buffers"]["host"]) for run in runs] == [False, False, True, True]
    assert all(list(run["tests"]) == ["pp4", "pp8", "tg2"] for run in runs)
    table = numoe("bench", "-m", granite.gguf, "-n", 0, "-r", 1, "--sweep", "isa=portable,neon,sse4")
    assert all(word in table.stdout for word in ("pp64", "pp512", "portable"))
    assert "is refused" in table.stderr


def test_no_adapter_and_too_little_memory(granite, tmp_path):
    hidden = machine_with("webgpu").with_env(VK_ICD_FILENAMES=os.devnull, VK_DRIVER_FILES=os.devnull)
    assert "finds no adapter" in refusal("run", "-m", granite.gguf, "-p", "a", "--gpu", "webgpu", machine=hidden)
    (tmp_path / "d.yaml").write_text(f"model: {granite.gguf}\nworkers: [{{kind: webgpu, memory: 10MiB}}]")
    assert "'gpu0', which has 10 MiB" in refusal("run", "-f", tmp_path / "d.yaml", "-p", "a", "-ngl", 99)


@every_kind
def test_a_missing_extra_is_named_and_without_a_gpu_is_not_missed(granite, tmp_path, kind):
    machine = without(tmp_path, "wgpu", "torch", "triton")
    run = ("run", "-m", granite.gguf, "-p", "a", "-n", 1)
    assert f"pip install '.[{kind}]'" in refusal(*run, "--gpu", kind, machine=machine)
    result = numoe(*run, machine=machine)
    assert result.returncode == 0
    assert ("pip install" in result.stderr) == bool(gpus.likely_kinds())


def test_only_cards_are_used_unasked(monkeypatch, tmp_path, caplog):
    assert gpus.likely_kinds(tmp_path) == []
    (tmp_path / "dri").mkdir()
    (tmp_path / "dri/renderD128").touch()
    assert gpus.likely_kinds(tmp_path) == ["webgpu"]
    card = Gpu("webgpu", 0, 1 << 30)
    software = Gpu("webgpu", 1, 1 << 30, "llvmpipe", is_software=True, shares_memory=True)
    caplog.set_level("INFO")
    monkeypatch.setattr(gpus, "find_gpus", lambda *_: (card, software))
    assert gpus.gpus_by_default(["webgpu"], 1 << 30) == (card,)
    monkeypatch.setattr(gpus, "find_gpus", lambda *_: (software,))
    assert gpus.gpus_by_default(["webgpu"], 1 << 30) == ()
    assert "Not using llvmpipe" in caplog.text


def test_doctor_reports_a_gpu_that_fails_in_its_checks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'numoe_worker' in sys.orig_argv:\n"
        "    from numoe_worker.checks import suite\n"
        "    from numoe_worker.backends.host.runtime import check, lib\n"
        "    suite.check_kernels = lambda isa: check(lib.NM_DEVICE_FAILED)"
    )
    result = numoe("doctor", "--kernels", machine=builds.HERE.with_env(PYTHONPATH=str(tmp_path)))
    assert result.returncode == 1
    assert "A GPU was lost" in result.stderr


def test_a_lost_device_is_named_and_opened_again(granite, tmp_path):
    """SIGUSR1 makes the GPU worker destroy its device, as a driver's reset would."""
    (tmp_path / "sitecustomize.py").write_text(
        "import gc, signal\n"
        "def lose(*_):\n"
        "    next(x for x in gc.get_objects() if type(x).__name__ == 'WebGpuDevice')._device.destroy()\n"
        f"    open({str(tmp_path / 'lost')!r}, 'w')\n"
        "signal.signal(signal.SIGUSR1, lose)"
    )
    machine = machine_with("webgpu").with_env(PYTHONPATH=str(tmp_path))
    with serving("-m", granite.gguf, "--gpu", "webgpu", *SMALL, machine=machine) as server:
        os.kill(server.client.status().workers[1].pid, signal.SIGUSR1)
        wait_until((tmp_path / "lost").exists)
        assert_matches(server.client, granite.reference)
    assert re.search("GPU .*lost", server.log)

"""Remote workers, on loopback."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest

from numoe import InputError, rpc
from numoe.plan import Shard, WorkerPlan
from numoe.v1 import worker_pb2 as pb
from numoe.v1.worker_pb2_grpc import WorkerStub
from numoe_orchestrator.hardware.machine import Host
from numoe_worker.executor.plan_checks import check_model_plan, check_workers
from numoe_worker.server.disk_cache import DiskCache
from numoe_worker.server.store import Store
from tests.numoe.models.test_models import EXACT, assert_matches
from tests.support import builds
from tests.support.faults import EXACTLY, SEEDED, deployment, remote_workers
from tests.support.gpus import machine_with
from tests.support.plans import GIB, QWEN3, layers_on, machine, planned
from tests.support.processes import numoe_json, refusal, serving, with_python_path
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_models import make_model


@pytest.fixture(scope="module")
def far(tmp_path_factory):
    with remote_workers(tmp_path_factory.mktemp("far"), 2) as workers:
        yield [{"name": name, "address": worker.address} for name, worker in zip("ab", workers, strict=True)]


@pytest.mark.parametrize(
    ("family", "form", "own"),
    [
        ("granitemoe", "gguf", [{}, {}]),
        ("qwen3moe", "safetensors", []),
        pytest.param("qwen3moe", "gguf", [{"kind": "webgpu"}], marks=pytest.mark.slow),
    ],
    ids=["two here", "none here", "a GPU here"],
)
def test_hosts_in_a_pipeline_match_transformers(tiny, tmp_path, far, family, form, own):
    def tokens(seed):
        return server.client.generate(**SEEDED | {"seed": seed}, max_tokens=40, logprobs=1).token_ids

    file, where = (
        deployment(tmp_path, getattr(tiny[family], form), own + far),
        machine_with("webgpu") if own and own[0] else builds.HERE,
    )
    with serving("-f", file, "--quantize", "none", *EXACTLY, "--draft-min", 2, machine=where) as server:
        assert_matches(server.client, tiny[family].reference, EXACT)
        with ThreadPoolExecutor(5) as pool:
            assert list(pool.map(tokens, range(5))) == list(map(tokens, range(5)))
        assert all(worker.state == "ready" and worker.pid for worker in server.client.status().workers)
        assert all(map(sum, server.client.routing()))


@pytest.mark.parametrize("can_reach", [True, False])
def test_rows_go_straight_to_the_next_host_if_it_can_be_reached(granite, tmp_path, can_reach):
    passed_on = tmp_path / "passed"
    passed_on.touch()
    # In the remote workers, this counts the steps that are passed on, and may make their probes fail.
    (tmp_path / "sitecustomize.py").write_text(f"""
from numoe_worker.transport import streams
run = streams.Link.run
def counted(*arguments):
    with open("{passed_on}", "a") as file:
        file.write(".")
    return run(*arguments)
streams.Link.run = counted
streams._PROBE_SECONDS = {30 if can_reach else -1}
""")
    with remote_workers(tmp_path, 2, machine=with_python_path(tmp_path)) as workers:
        far = [{"address": worker.address, "blocks": 1} for worker in workers]
        with serving("-f", deployment(tmp_path, granite.gguf, [{}, *far]), *EXACTLY) as server:
            assert_matches(server.client, granite.reference, EXACT)
    assert bool(passed_on.read_text()) == can_reach


def test_a_worker_is_sent_only_its_part_and_only_once(granite, tmp_path):
    with remote_workers(tmp_path, 1) as (worker,):
        file = deployment(tmp_path, granite.gguf, [{}, {"name": "a", "address": worker.address, "blocks": 1}])
        assert [layer["experts"] for layer in numoe_json("plan", "-f", file)["layers"]] == [["cpu0"], ["cpu0"], ["a"]]
        for is_first in (True, False):
            with serving("-f", file) as server:
                pass
            assert ("Sent 1 MiB" in server.log) == is_first
    (copy,) = tmp_path.glob("cache0/*/*.gguf")
    assert 0.3 < 512 * copy.stat().st_blocks / granite.gguf.stat().st_size < 0.45


def test_a_worker_reads_its_own_copy_and_refuses_another_checkpoint(granite, tmp_path):
    (models := tmp_path / "models").mkdir()
    shutil.copy(granite.gguf, models)
    with remote_workers(tmp_path, 1, "--models", models) as (worker,):
        run = ("run", "-p", "a", "-n", 1, "-f", deployment(tmp_path, granite.gguf, [{"address": worker.address}]))
        assert numoe_json(*run)["token_ids"]
        assert not (tmp_path / "cache0").exists()
        other = make_model("granitemoe")
        other.model.norm.weight.data += 1
        write_gguf(models / granite.gguf.name, other, "granitemoe")
        assert "another checkpoint" in refusal(*run)


def test_another_protocol_is_refused(granite, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from numoe import rpc; rpc.PROTOCOL = 999")
    with remote_workers(tmp_path, 1, machine=with_python_path(tmp_path)) as (worker,):
        assert "protocol 999" in refusal(
            "run", "-p", "a", "-f", deployment(tmp_path, granite.gguf, [{"address": worker.address}])
        )


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "../m.gguf"},
        {"name": ".."},
        {"files": {"/etc/x": 1}},
        {"fingerprint": "../" * 21 + "a"},
        {"ranges": [{"file": "m", "size": 10}]},
    ],
    ids=str,
)
def test_a_manifest_cannot_lead_out_of_the_workers_folders(far, changes):
    with grpc.insecure_channel(far[0]["address"], rpc.CHANNEL_OPTIONS) as channel:
        manifest = {"name": "m", "fingerprint": "0" * 64, "files": {"m": 9}}
        assert not WorkerStub(channel).FindMissing(pb.Manifest(**manifest)).ranges
        with pytest.raises(grpc.RpcError, match="not a plain one"):
            WorkerStub(channel).Receive(iter([pb.Delivery(manifest=manifest | changes)]))


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        (Shard(5, 0, "attention", (range(4),)), "workers"),
        (Shard(0, 48, "attention", (range(4),)), "sublayers"),
        (Shard(0, 0, "attention", (range(5),)), "shards"),
        (Shard(0, 0, "experts", (range(768),) * 129), "shards"),
        (Shard(0, 0, "experts", (range(-32, 32),) * 128), "shards"),
        (Shard(0, 0, "experts", (range(7, 768),) * 128), "shards"),
        (Shard(0, 0, "experts", (range(768), *[range(64, 32)] * 127)), "shards"),
        (Shard(0, 48, "output", (range(32),)), "output shards"),
        (replace(QWEN3.whole_shard("experts", 0, worker=0), streamed=True), "streamed shards"),
    ],
    ids=lambda value: str(value)[:70],
)
def test_a_worker_checks_a_plan_before_the_kernels_see_it(shard, cause):
    plan = planned(machine()).plan
    check_model_plan(plan.models[0], QWEN3, plan)
    others = [s for s in plan.models[0].shards if (s.kind, s.layer) != (shard.kind, shard.layer)]
    with pytest.raises(InputError, match=cause):
        check_model_plan(replace(plan.models[0], shards=(*others, shard)), QWEN3, plan)
    with pytest.raises(InputError, match="shards"):
        check_model_plan(replace(plan.models[0], shards=plan.models[0].shards * 2), QWEN3, plan)


def across(*hosts, own=((16, 128),)):
    """Each host is its GiB and its GB/s."""
    found = [
        Host(WorkerPlan(f"h{n}", (0,), 1, False, address=f"h{n}:1"), int(size * GIB), rate * 1e9, 1e12, 1e9, 3e-4)
        for n, (size, rate) in enumerate(hosts)
    ]
    listed = [{}, *({"name": host.worker.name, "address": host.worker.address} for host in found)]
    result = planned(machine(own, hosts=tuple(found)), workers=listed)
    return [layers_on(result, worker.name, "experts") for worker in result.plan.workers]


def test_blocks_follow_each_hosts_speed_as_far_as_its_memory_goes():
    assert list(map(len, across((128, 96), (128, 192)))) == [13, 13, 22]
    own, small, _ = across((3, 960), (128, 96))
    # A block's weights take 336 MiB, so nine blocks would leave only 48 MiB for the process, its rows and its cache.
    assert small == list(range(len(own), len(own) + 8))
    with pytest.raises(InputError, match="too little"):
        across((3, 96), own=((16, 4),))


@pytest.mark.parametrize(
    "changes", [{"threads": 0}, {"threads": 1 << 30}, {"cpus": (-1,)}, {"kind": "tpu"}, {"device": -1}], ids=str
)
def test_a_worker_checks_its_own_settings_before_it_starts_threads(changes):
    check_workers(plan := planned(machine()).plan, 0)
    with pytest.raises(InputError, match="unknown kind, or whose threads"):
        check_workers(replace(plan, workers=(replace(plan.workers[0], **changes),)), 0)


@pytest.mark.parametrize(("changes", "cause"), [({"name": "é" * 200}, "plain one"), ({"files": {"m": 1 << 63}}, "TiB")])
def test_a_manifest_that_no_file_system_could_hold(tmp_path, changes, cause):
    manifest, store = (
        pb.Manifest(**{"name": "m", "fingerprint": "0" * 64} | changes),
        Store(tmp_path, DiskCache(tmp_path, GIB)),
    )
    with pytest.raises(InputError, match=cause):
        store.missing(manifest)

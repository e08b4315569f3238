from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from numoe.checkpoint import open_checkpoint
from numoe.errors import InputError
from numoe.plan import Plan
from numoe_orchestrator.cores import CoreChoices, plan_workers
from numoe_orchestrator.deployment import Deployment, Worker, load_deployment
from numoe_orchestrator.hardware import Hardware, Node, read_hardware
from numoe_orchestrator.planner import make_plan
from tests.support.builds import ROOT

GIB = 1 << 30
# Sparse node numbers, and CPU n + 8 is the second thread of core n.
TWO_SOCKETS = Hardware(
    tuple(Node(2 * n, tuple((c, c + 8) for c in range(4 * n, 4 * n + 4)), 64 * GIB) for n in (0, 1)), 120 * GIB
)


def layout(hardware=TWO_SOCKETS, listed=(), **choices):
    workers = plan_workers([Worker(name="w", **keys) for keys in listed], CoreChoices(**choices), hardware)
    return [(worker.cpus, worker.threads, worker.numa_node, worker.exclusive) for worker in workers]


def test_one_worker_a_node_and_one_thread_a_core():
    assert layout() == [((0, 1, 2, 3), 4, 0, True), ((4, 5, 6, 7), 4, 2, True)]


def test_threads_are_shared_out_and_never_exceed_the_cpus():
    assert layout(threads=1) == [((0,), 1, 0, True)]
    assert [cpus for cpus, *_ in layout(threads=5)] == [(0, 1, 2), (4, 5)]
    assert [cpus for cpus, *_ in layout(threads=64)] == [(0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)]


def test_cores_are_divided_among_a_number_of_workers():
    assert layout(workers=1) == [(tuple(range(8)), 8, None, True)]
    assert [(cpus, node) for cpus, _, node, _ in layout(workers=4)] == [
        ((0, 1), 0),
        ((2, 3), 0),
        ((4, 5), 2),
        ((6, 7), 2),
    ]


def test_workers_that_share_a_core_do_not_spin():
    one_core = Hardware((Node(0, ((0,),), GIB),), GIB)
    assert layout(one_core, workers=2) == [((0,), 1, 0, False)] * 2


def test_a_quota_limits_threads_and_leaves_them_unpinned():
    assert [(len(cpus), threads) for cpus, threads, *_ in layout(replace(TWO_SOCKETS, cpu_quota=4.5), threads=64)] == [
        (8, 2)
    ] * 2


def test_listed_workers_get_what_they_name_and_the_rest():
    assert [(cpus, node) for cpus, _, node, _ in layout(listed=[{"cpus": "4-5"}, {"numa_node": 2}, {}])] == [
        ((4, 5), 2),
        ((6, 7), 2),
        ((0, 1, 2, 3), 0),
    ]
    with pytest.raises(InputError, match=r"CPUs 16-20.*only 0-15"):
        layout(listed=[{"cpus": "15-20"}])
    with pytest.raises(InputError, match=r"node 1.*are 0,2"):
        layout(listed=[{"numa_node": 1}])


def test_hardware_from_sysfs(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 8000000 kB",
        "proc/self/cgroup": "0::/pod/container",
        "sys/fs/cgroup/pod/cpu.max": "250000 100000",
        "sys/fs/cgroup/pod/container/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/container/memory.max": str(4 * GIB),
    }
    for node, cpus, memory in ((0, "0-1,4-5", 1000), (8, "2-3,6-7", 0), (10, "", 5000)):
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus
        files[f"sys/devices/system/node/node{node}/meminfo"] = f"Node {node} MemTotal: {memory} kB"
    files |= {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    hardware = read_hardware(tmp_path, allowed={0, 1, 2, 4, 6})
    assert hardware == Hardware((Node(0, ((0, 4), (1,)), 1000 << 10), Node(8, ((2, 6),), 0)), 4 * GIB, 2.5)
    assert [node for _, _, node, _ in layout(hardware)] == [0, None]


@pytest.fixture(scope="module")
def checkpoints(tiny):
    return [open_checkpoint(model.gguf) for model in tiny.values()]


def plan_for(checkpoint, hardware=TWO_SOCKETS, workers=None, context=None, split="auto"):
    deployment = Deployment(model={"source": "m", "context": context}, placement={"split": split})
    return make_plan(deployment, CoreChoices(workers=workers), 2048, checkpoint, hardware)


@given(st.integers(0, 1), st.integers(1, 12), st.sampled_from(["auto", "width", "experts", "layers"]))
def test_every_weight_has_exactly_one_home(checkpoints, which, workers, split):
    plan, config = plan_for(checkpoints[which], workers=workers, split=split), checkpoints[which].config
    (model,) = plan.models
    assert Plan.from_proto(plan.to_proto()) == plan
    assert [layer for stage in model.stages for layer in range(stage.first, stage.end)] == list(range(config.layers))
    for layer in range(config.layers):
        attention, experts = (
            [s for s in model.shares if (s.layer, s.kind) == (layer, k)] for k in ("attention", "experts")
        )
        assert [head for share in attention for head in range(share.first, share.end)] == list(range(config.kv_heads))
        for expert in range(config.experts):
            columns = [c for share in experts for c in share.columns_of(expert, config.expert_width, 32)]
            assert sorted(columns) == list(range(config.expert_width))


def test_the_context_shrinks_to_fit_unless_it_was_asked_for(checkpoints):
    small = Hardware((Node(0, ((0,),), GIB),), 218 << 20, is_wsl=True)
    pages = plan_for(checkpoints[0], small).models[0].pages
    assert 0 < pages < plan_for(checkpoints[0]).models[0].pages == 8192 // 32
    with pytest.raises(InputError, match=rf"-c {32 * pages} fits.*\.wslconfig"):
        plan_for(checkpoints[0], small, context=8192)
    with pytest.raises(InputError, match="on NUMA node 0"):
        plan_for(checkpoints[0], Hardware((Node(0, ((0,),), 1 << 20),), GIB))


@pytest.mark.parametrize("file", sorted((ROOT / "deploy").glob("*.yaml")), ids=lambda file: file.name)
def test_the_examples_plan(checkpoints, file):
    hardware = Hardware(tuple(replace(node, number=n) for n, node in enumerate(TWO_SOCKETS.nodes)), 120 * GIB)
    assert len(make_plan(load_deployment(file), CoreChoices(), 2048, checkpoints[0], hardware).workers) == 2

"""From sysfs trees, written for each kind of machine, to workers."""

from argparse import ArgumentTypeError
from dataclasses import replace

import pytest

from numoe.errors import InputError
from numoe.plan import WorkerPlan
from numoe.platform.linux.memory import resident_by_node
from numoe.platform.topology import last_level_cache_bytes
from numoe_orchestrator.config.flags.parsing import cpu_mask, cpu_range
from numoe_orchestrator.hardware.machine import Gpu
from numoe_orchestrator.hardware.this_machine import read_hardware
from numoe_worker.backends.host.runtime import cpus_by_cache
from tests.support.plans import GIB, header, machine, planned, weights_of

SMALL = header(layers=2)


@pytest.fixture
def sysfs(tmp_path):
    def write(nodes, siblings=None, allowed=None, files=None, **options):
        """`nodes` has each node's CPUs, GiB and, if they matter, distances."""
        tree = {"proc/meminfo": f"MemAvailable: {sum(node[1] for node in nodes.values()) << 20} kB"} | (files or {})
        for number, (cpus, memory, *distances) in nodes.items():
            folder = f"sys/devices/system/node/node{number}"
            tree |= {f"{folder}/cpulist": cpus, f"{folder}/distance": "".join(distances)}
            tree.setdefault(f"{folder}/meminfo", f"Node {number} MemTotal: {memory << 20} kB")
        for cpu in range(16) if siblings else ():
            tree[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings(cpu)
        for name, text in tree.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return read_hardware(tmp_path, set(allowed or range(16)), **options)

    return write


@pytest.fixture
def two_sockets(sysfs):
    """Sparse node numbers, and CPU n + 8 is the second thread of core n."""
    nodes = {0: ("0-3,8-11", 64), 2: ("4-7,12-15", 64)}
    return lambda **options: sysfs(nodes, lambda cpu: f"{cpu % 8},{cpu % 8 + 8}", **options)


def layout(hardware, *fields, model=SMALL, **options):
    workers = planned(hardware, model, **options).plan.workers
    return [tuple(getattr(worker, field) for field in fields or ("cpus", "memory_nodes")) for worker in workers]


def test_one_worker_a_node_and_one_thread_a_core(two_sockets):
    fields = ("cpus", "threads", "memory_nodes", "exclusive")
    assert layout(two_sockets(), *fields) == [((0, 1, 2, 3), 4, (0,), True), ((4, 5, 6, 7), 4, (2,), True)]


def test_threads_are_shared_out_and_never_exceed_the_cpus(two_sockets):
    assert layout(two_sockets(), "cpus", threads=1) == [((0,),)]
    assert layout(two_sockets(), "cpus", threads=5) == [((0, 1, 2),), ((4, 5),)]
    assert layout(two_sockets(), "cpus", threads=64) == [((0, 1, 2, 3, 8, 9, 10, 11),), ((4, 5, 6, 7, 12, 13, 14, 15),)]


def test_prompts_may_have_other_threads_than_generation(two_sockets):
    fields = ("threads", "generation_threads", "batch_threads")
    assert layout(two_sockets(), *fields, threads=4, threads_batch=8) == [(4, 2, 4)] * 2
    assert layout(two_sockets(), *fields, threads_batch=2) == [(4, 4, 1)] * 2


def test_only_the_named_cpus_are_used(two_sockets):
    assert layout(two_sockets(), cpus="2-5,10") == [((2, 3), (0,)), ((4, 5), (2,))]
    assert layout(two_sockets(), cpus="4-7") == [((4, 5, 6, 7), (2,))]
    with pytest.raises(InputError, match=r"none of the CPUs 20-21.*0-15"):
        layout(two_sockets(), cpus="20-21")


@pytest.mark.parametrize(
    ("parse", "word", "cpus"),
    [(cpu_range, "2-4", (2, 3, 4)), (cpu_range, "-1", (0, 1)), (cpu_mask, "0X1a", (1, 3, 4)), (cpu_mask, "0", ())],
)
def test_ranges_and_masks_are_read_as_llama_cpp_reads_them(parse, word, cpus):
    assert parse(word) == cpus


@pytest.mark.parametrize(
    ("parse", "word"), [(cpu_range, "4-2"), (cpu_range, ""), (cpu_mask, "g"), (cpu_mask, "f" * 9999)]
)
def test_wrong_ranges_and_masks_are_refused(parse, word):
    with pytest.raises(ArgumentTypeError):
        parse(word)


def test_python_gets_a_core_where_there_are_many_and_none_are_named():
    many = machine(nodes=[(16, 64)] * 2)
    assert layout(many, "threads", "spare_cpus") == [(15, (15,)), (16, ())]
    assert layout(many, "threads", "spare_cpus", threads=32) == [(16, ()), (16, ())]
    assert layout(machine(), "threads", "spare_cpus") == [(16, ())]


def test_threads_that_share_a_cache_are_neighbours(sysfs, tmp_path):
    folder = "sys/devices/system/cpu/cpu{}/cache/index3/shared_cpu_list"
    sysfs({0: ("0-3", 8)}, files={folder.format(cpu): f"{cpu % 2},{cpu % 2 + 2}" for cpu in range(4)})
    assert cpus_by_cache(WorkerPlan("cpu0", (0, 1, 2, 3), 4, True), tmp_path) == [(0, 0), (2, 0), (1, 1), (3, 1)]


def test_cores_are_divided_among_a_number_of_workers(two_sockets):
    assert layout(two_sockets(), workers=[{}]) == [(tuple(range(8)), ())]
    assert layout(two_sockets(), workers=[{}] * 4) == [((0, 1), (0,)), ((2, 3), (0,)), ((4, 5), (2,)), ((6, 7), (2,))]


def test_listed_workers_get_what_they_name_and_the_rest(two_sockets):
    listed = [{"cpus": "4-5"}, {"numa_node": 2}, {}]
    assert layout(two_sockets(), workers=listed) == [((4, 5), (2,)), ((6, 7), (2,)), ((0, 1, 2, 3), (0,))]
    with pytest.raises(InputError, match=r"CPUs 16-20.*only 0-15"):
        layout(two_sockets(), workers=[{"cpus": "15-20"}])
    with pytest.raises(InputError, match=r"node 1.*are 0,2"):
        layout(two_sockets(), workers=[{"numa_node": 1}])


def test_workers_that_share_a_core_do_not_spin(two_sockets):
    assert layout(two_sockets(allowed=[0]), "cpus", "exclusive", workers=[{}] * 2) == [((0,), False)] * 2


def test_a_cpuset_leaves_unequal_nodes_which_get_unequal_parts(two_sockets):
    hardware = two_sockets(allowed=[0, 1, 2, 4, 12])
    assert layout(hardware) == [((0, 1, 2), (0,)), ((4,), (2,))]
    weights = weights_of(planned(hardware))
    assert weights["cpu0"] / weights["cpu1"] == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/container",
            "sys/fs/cgroup/pod/cpu.max": "450000 100000",
            "sys/fs/cgroup/pod/container/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/container/memory.max": 4 * GIB,
        },
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/job\n3:memory:/job",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": 450000,
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": 4 * GIB,
        },
        {
            "proc/self/cgroup": "0::/numoe.service",
            "sys/fs/cgroup/numoe.service/cpu.max": "450000 100000",
            "sys/fs/cgroup/numoe.service/memory.max": 100 * GIB,
            "sys/fs/cgroup/numoe.service/memory.high": 4 * GIB,
        },
    ],
    ids=["cgroup v2", "cgroup v1", "memory.high"],
)
def test_a_quota_limits_threads_and_a_memory_limit_the_model(two_sockets, files):
    hardware = two_sockets(files=files)
    assert [(len(cpus), threads) for cpus, threads in layout(hardware, "cpus", "threads", threads=64)] == [(8, 2)] * 2
    with pytest.raises(InputError, match=r"on this machine, which has 3\.82 GiB"):
        planned(hardware, context=40960)
    from_disk = planned(hardware)
    assert from_disk.plan.models[0].resident_fraction < 1
    assert sum(usage.buffers.total() for usage in from_disk.usage) < 3.82 * GIB


def test_sub_numa_clusters_all_work_on_every_block(sysfs):
    result = planned(sysfs({node: (f"{2 * node}-{2 * node + 1}", 8) for node in range(6)}), header("Q4_K"))
    assert all(len(result.plan.models[0].shards_of("experts", layer)) == 6 for layer in range(48))
    assert max(weights_of(result).values()) < 1.05 * min(weights_of(result).values())


def test_a_node_without_memory_has_an_unbound_worker(sysfs):
    assert layout(sysfs({0: ("0-1", 32), 1: ("2-3", 0)})) == [((0, 1), (0,)), ((2, 3), ())]


def test_a_node_without_cpus_takes_only_what_does_not_fit_its_nearest(sysfs):
    hardware = sysfs({0: ("0-1", 4, "10 21 24"), 1: ("2-3", 4, "21 10 14"), 4: ("", 64, "24 14 10")})
    assert layout(hardware, "memory_nodes") == [((0,),), ((1,),)]
    assert layout(hardware, "memory_nodes", model=header()) == [((0,),), ((1, 4),)]


def test_memory_that_others_hold_is_not_planned(sysfs):
    meminfo = "Node 0 MemTotal: 8388608 kB\nNode 0 FilePages: 4194304 kB\nNode 0 AnonPages: 3145728 kB"
    assert sysfs({0: ("0", 8)}, files={"sys/devices/system/node/node0/meminfo": meminfo}).nodes[0].memory == 5 * GIB


def test_reserved_huge_pages_are_not_planned(two_sockets):
    pools = "sys/devices/system/node/node2/hugepages/hugepages"
    files = {f"{pools}-2048kB/nr_hugepages": 1024, f"{pools}-1048576kB/nr_hugepages": 40}
    assert [node.memory for node in two_sockets(files=files).nodes] == [64 * GIB, 22 * GIB]


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/numa_maps": "5600 bind:2 file=/usr/bin/python N2=1"},
        {"proc/self/numa_maps": "5600 weighted interleave:2 N2=1"},
        {"proc/self/status": "Mems_allowed_list:\t2"},
    ],
    ids=["numactl -m", "numactl -w", "cpuset.mems"],
)
def test_memory_stays_on_the_nodes_that_were_handed_down(two_sockets, files):
    assert layout(two_sockets(files=files, allowed=range(4, 8))) == [((4, 5, 6, 7), (2,))]
    assert layout(two_sockets(files=files, allowed=range(4))) == [((0, 1, 2, 3), ())]
    assert two_sockets(files=files).memory == 64 * GIB


def test_numa_distribute_sets_numactls_policy_aside(two_sockets):
    hardware = two_sockets(files={"proc/self/numa_maps": "5600 bind:2 N2=1"}, obey_policy=False)
    assert layout(hardware, "memory_nodes") == [((0,),), ((2,),)]


@pytest.mark.parametrize(
    "files",
    [
        {"sys/devices/cpu_atom/cpus": "0-3"},
        {f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity": 400 if cpu < 4 else 1024 for cpu in range(12)},
    ],
    ids=["Intel", "Arm"],
)
def test_performance_cores_come_first_and_get_more(sysfs, files):
    hardware = sysfs({0: ("0-11", 64)}, lambda cpu: cpu if cpu < 4 else f"{cpu & ~1}-{cpu | 1}", files=files)
    assert layout(hardware, "cpus") == [((4, 6, 8, 10, 0, 1, 2, 3),)]
    assert layout(hardware, "cpus", threads=4) == [((4, 6, 8, 10),)]
    weights = weights_of(planned(hardware, workers=[{}] * 2))
    assert weights["cpu0"] / weights["cpu1"] == pytest.approx(2, rel=0.02)


def test_a_kernel_without_numa(sysfs):
    hardware = sysfs({}, allowed=range(4), files={"proc/meminfo": "MemAvailable: 8000000 kB"})
    assert layout(hardware) == [((0, 1, 2, 3), ())]


def test_a_gpu_worker_gets_a_core_only_where_there_are_many(sysfs):
    for cores, expected in ((16, [(15, True), (1, True)]), (4, [(4, True), (0, False)])):
        hardware = replace(sysfs({0: ("0-15", 64)}, allowed=range(cores)), gpus=(Gpu("cuda", 0, 8 * GIB),))
        assert [(len(cpus), spins) for cpus, spins in layout(hardware, "cpus", "exclusive")] == expected


def test_the_instruction_set_and_the_caches(sysfs, tmp_path):
    files = {"proc/cpuinfo": "flags\t: sse4_1 avx2 avx512bw avx512_vnni"}
    for cpu in range(4):
        folder = f"sys/devices/system/cpu/cpu{cpu}/cache"
        files |= {
            f"{folder}/index0/size": "32K",
            f"{folder}/index3/size": "1024K",
            f"{folder}/index3/shared_cpu_list": cpu // 2,
        }
    assert sysfs({0: ("0-3", 8)}, files=files).nodes[0].isa == "avx512-vnni"
    assert last_level_cache_bytes((0, 1, 2), tmp_path) == 2 << 20


def test_where_pages_really_are(tmp_path):
    lines = [
        "10 bind:0 anon=5 N0=3 N2=2 kernelpagesize_kB=4",
        "20 default huge N2=1 kernelpagesize_kB=2048",
        "30 default",
    ]
    (tmp_path / "maps").write_text("\n".join(lines))
    assert resident_by_node(tmp_path / "maps") == {0: 12 << 10, 2: 2056 << 10}

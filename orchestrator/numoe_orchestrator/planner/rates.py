"""How fast a worker is taken to be. Plans rest on these assumptions, so that they do not move with the load."""

from collections.abc import Sequence
from dataclasses import dataclass

from numoe.plan import WorkerPlan
from numoe_orchestrator.hardware.machine import Gpu, Hardware, Node

# Operations a second that one core reaches in a prompt. avx2, sse4 and portable are from a Zen 3, and avx512-vnni
# agrees with a Zen 4. The others are avx2's scaled by the width of their units, and AMX's allows for folding runs.
_CORE_ARITHMETIC = {
    "amx": 600e9,
    "avx512-vnni": 220e9,
    "avx512": 150e9,
    "avx-vnni": 170e9,
    "avx2": 110e9,
    "sse4": 35e9,
    "neon": 90e9,
    "portable": 15e9,
}
_CORE_BANDWIDTH, _NODE_BANDWIDTH, _GPU_BANDWIDTH, _LINK = 14e9, 120e9, 500e9, 20e9
_REACHED = 0.8  # of a memory's or a link's nominal bandwidth
_SLOW_CORE = 0.5
_GPU_OPERATIONS_PER_BYTE = {"cuda": 50, "webgpu": 10}


@dataclass(frozen=True)
class Rates:
    bandwidth: float  # bytes a second
    arithmetic: float  # operations a second; a multiply-add is two
    link: float = 10e9  # bytes a second, to and from other workers
    call: float = 3e-6  # seconds for a round trip to it
    block: float = 30e-6  # seconds for a block's small operations


def assumed_gpu_rates(gpu: Gpu) -> Rates:
    if gpu.is_software:
        return Rates(0.3e9, 3e9, link=2e9, call=500e-6, block=2e-3)
    bandwidth = _REACHED * (gpu.bandwidth or (_NODE_BANDWIDTH if gpu.shares_memory else _GPU_BANDWIDTH))
    arithmetic = bandwidth * _GPU_OPERATIONS_PER_BYTE[gpu.kind]
    return Rates(bandwidth, arithmetic, _REACHED * (gpu.link or _LINK), call=80e-6, block=50e-6)


def assumed_cpu_rates(worker: WorkerPlan, workers: Sequence[WorkerPlan], hardware: Hardware) -> Rates:
    bandwidth = arithmetic = 0.0
    for node in hardware.nodes:
        if own := cores_on(node, worker, workers, hardware):
            most = node.bandwidth or _NODE_BANDWIDTH
            each = max(_CORE_BANDWIDTH, (node.bandwidth or 0) / len(node.cores))
            busy = sum(cores_on(node, other, workers, hardware) for other in workers)
            bandwidth += _REACHED * own * min(each, most / busy)
            arithmetic += own * _CORE_ARITHMETIC[worker.isa or node.isa]
    return Rates(bandwidth, arithmetic, call=Rates.call if worker.exclusive else 60e-6)


def cores_on(node: Node, worker: WorkerPlan, workers: Sequence[WorkerPlan], hardware: Hardware) -> float:
    """How many full-speed cores of the node a CPU worker has the use of."""
    if worker.is_gpu:
        return 0
    cpus = set(worker.cpus)
    used = [core for core in node.cores if not cpus.isdisjoint(core)]
    rivals = [set(other.cpus) for other in workers if not other.is_gpu and not cpus.isdisjoint(other.cpus)]
    cores = sum(
        (_SLOW_CORE if core[0] in hardware.slow_cpus else 1) / sum(not rival.isdisjoint(core) for rival in rivals)
        for core in used
    )
    everywhere = sum(not cpus.isdisjoint(core) for other in hardware.nodes for core in other.cores)
    return cores * min(1, worker.threads / everywhere)

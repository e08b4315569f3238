"""How fast a worker is taken to be. Plans rest on these assumptions, so that they do not move with the load."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from numoe.plan import WorkerPlan
from numoe_orchestrator.hardware.machine import Gpu, Hardware, Node

# These are the operations a second that one core reaches in a prompt. avx2, sse4 and portable are from a Zen 3, and
# amx and avx512-vnni from a Sapphire Rapids. The others are avx2's, scaled by the width of their units.
_CORE_ARITHMETIC = {
    "amx": 600e9,
    "avx512-vnni": 320e9,
    "avx512": 150e9,
    "avx-vnni": 170e9,
    "avx2": 110e9,
    "sse4": 35e9,
    "neon": 90e9,
    "portable": 15e9,
}
# These are bytes a second, where the hardware's description does not say.
_CORE_BANDWIDTH = 14e9
_NODE_BANDWIDTH = 120e9
_GPU_BANDWIDTH = 500e9
_GPU_LINK = 20e9

_REACHED = 0.8  # Kernels reach this fraction of a memory's or a link's nominal bandwidth.
_SLOW_CORE = 0.5  # An efficiency core counts as this much of a core.
_GPU_OPERATIONS_PER_BYTE = {"cuda": 50, "webgpu": 10}
_SPINNING_CALL_SECONDS = 3e-6
_SLEEPING_CALL_SECONDS = 60e-6

# `python -m benchmarks.many_threads` gives these two for a block of a generated token.
_SERIAL_SECONDS = 17e-6
_BARRIERS = 5
# A barrier is assumed to take this long for each doubling of the threads, which includes waiting for the last piece.
_BARRIER_SECONDS_PER_DOUBLING = 0.5e-6


@dataclass(frozen=True)
class Rates:
    bandwidth: float  # This is in bytes a second.
    arithmetic: float  # This is in operations a second. A multiply-add is two.
    link: float = 10e9  # This is in bytes a second, to and from other workers.
    call: float = _SPINNING_CALL_SECONDS  # A round trip to the worker takes this long.
    block: float = 30e-6  # A block's serial work and its barriers take this many seconds.


def assumed_gpu_rates(gpu: Gpu) -> Rates:
    if gpu.is_software:
        return Rates(0.3e9, 3e9, link=2e9, call=500e-6, block=2e-3)
    usual_bandwidth = _NODE_BANDWIDTH if gpu.shares_memory else _GPU_BANDWIDTH
    bandwidth = _REACHED * (gpu.bandwidth or usual_bandwidth)
    arithmetic = bandwidth * _GPU_OPERATIONS_PER_BYTE[gpu.kind]
    return Rates(bandwidth, arithmetic, _REACHED * (gpu.link or _GPU_LINK), call=80e-6, block=50e-6)


def assumed_cpu_rates(worker: WorkerPlan, workers: Sequence[WorkerPlan], hardware: Hardware) -> Rates:
    bandwidth = 0.0
    arithmetic = 0.0
    for node in hardware.nodes:
        own_cores = _cores_on(node, worker, workers, hardware)
        if not own_cores:
            continue
        busy_cores = sum(_cores_on(node, other, workers, hardware) for other in workers)
        core_alone = max(_CORE_BANDWIDTH, (node.bandwidth or 0) / len(node.cores))
        core_among_others = (node.bandwidth or _NODE_BANDWIDTH) / busy_cores
        bandwidth += _REACHED * own_cores * min(core_alone, core_among_others)
        arithmetic += own_cores * _CORE_ARITHMETIC[worker.isa or node.isa]
    call = _SPINNING_CALL_SECONDS if worker.exclusive else _SLEEPING_CALL_SECONDS
    barrier = _BARRIER_SECONDS_PER_DOUBLING * math.log2(worker.generation_threads or worker.threads)
    return Rates(bandwidth, arithmetic, call=call, block=_SERIAL_SECONDS + _BARRIERS * barrier)


def _cores_on(node: Node, worker: WorkerPlan, workers: Sequence[WorkerPlan], hardware: Hardware) -> float:
    """Returns how many full-speed cores of the node a CPU worker has the use of."""
    if worker.is_gpu:
        return 0
    cpus = set(worker.cpus)
    users = [set(other.cpus) for other in workers if not other.is_gpu and not cpus.isdisjoint(other.cpus)]
    cores = 0.0
    for core in node.cores:
        if not cpus.isdisjoint(core):
            speed = _SLOW_CORE if core[0] in hardware.slow_cpus else 1
            cores += speed / sum(not user.isdisjoint(core) for user in users)
    all_its_cores = sum(not cpus.isdisjoint(core) for other in hardware.nodes for core in other.cores)
    return cores * min(1, worker.threads / all_its_cores)

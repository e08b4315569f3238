"""Asks short-lived processes what the machine can do."""

import math
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Self

from numoe.checkpoint.weight_types import Q4_0, WeightType
from numoe.errors import InputError, NumoeError
from numoe.plan import WorkerPlan
from numoe.platform.processes import start_child
from numoe.platform.topology import last_level_cache_bytes
from numoe.v1 import worker_pb2 as pb
from numoe.v1.control_pb2 import Tuning
from numoe_orchestrator.hardware.machine import Hardware
from numoe_orchestrator.planner.rates import Rates
from numoe_orchestrator.planner.workers import WorkerSet

_TIMEOUT_SECONDS = 120
# A trial's weights must not stay in the CPU's caches.
_MIN_WEIGHT_BYTES = 128 << 20
_CACHE_MULTIPLE = 4
_MEMORY_DIVISOR = 4  # The trials of all nodes together take at most a quarter of the memory.


class Probe:
    """A process that answers one question. It starts at once, and gets ready while the question is prepared."""

    def __init__(self) -> None:
        self._process = start_child(
            [sys.executable, "-P", "-m", "numoe_worker.probe"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def ask(self, request: pb.ProbeRequest) -> pb.ProbeReply:
        try:
            output, errors = self._process.communicate(request.SerializeToString(), _TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise NumoeError(f"A look at the hardware took more than {_TIMEOUT_SECONDS} s.") from None
        status = self._process.returncode
        if status:
            last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise NumoeError(f"A look at the hardware ended with status {status}. {last_line:.300}")
        reply = pb.ProbeReply.FromString(output)
        if reply.error:
            raise InputError(reply.error)
        return reply


def measured_rates(probes: Sequence[Probe], worker_set: WorkerSet, weight_type: WeightType) -> tuple[Rates, ...]:
    """Times the real kernels on all nodes at once. A node's workers divide what their threads reach together."""
    indices_by_node: dict[int | None, list[int]] = defaultdict(list)
    for index in worker_set.cpus:
        indices_by_node[worker_set.plans[index].numa_node].append(index)
    rates = list(worker_set.rates)

    def measure(probe: Probe, indices: list[int]) -> None:
        workers = [worker_set.plans[index] for index in indices]
        reached = probe.ask(_trial_request(workers, weight_type, worker_set.hardware)).reached
        bandwidth_scale = reached.bytes_per_second / sum(rates[index].bandwidth for index in indices)
        arithmetic_scale = reached.int8_ops_per_second / sum(rates[index].arithmetic for index in indices)
        for index in indices:
            assumed = rates[index]
            rates[index] = replace(
                assumed, bandwidth=assumed.bandwidth * bandwidth_scale, arithmetic=assumed.arithmetic * arithmetic_scale
            )

    with ThreadPoolExecutor(len(indices_by_node)) as pool:
        list(pool.map(measure, probes, indices_by_node.values()))
    return tuple(rates)


def timed_choices(hardware: Hardware, isa: str | None) -> Tuning:
    """Returns the tuning that a worker on the first node's cores chooses, with made-up weights."""
    cpus = tuple(core[0] for core in hardware.nodes[0].cores)
    threads = min(len(cpus), math.ceil(hardware.cpu_quota or len(cpus)))
    worker = WorkerPlan("cpu0", cpus, threads, exclusive=threads == len(cpus), isa=isa)
    request = _trial_request([worker], Q4_0, hardware)
    request.tunes = True
    with Probe() as probe:
        return probe.ask(request).tuning


def _trial_request(workers: list[WorkerPlan], weight_type: WeightType, hardware: Hardware) -> pb.ProbeRequest:
    """Asks for a trial on one worker that has all the threads of `workers`."""
    listed_cpus: list[int] = []
    for worker in workers:
        listed_cpus += worker.cpus
    cpus = tuple(dict.fromkeys(listed_cpus))
    threads = min(len(cpus), sum(worker.threads for worker in workers))
    combined = replace(workers[0], cpus=cpus, threads=threads)

    wanted_bytes = max(_MIN_WEIGHT_BYTES, _CACHE_MULTIPLE * last_level_cache_bytes(cpus))
    affordable_bytes = hardware.memory // (_MEMORY_DIVISOR * len(hardware.nodes))
    return pb.ProbeRequest(
        worker=pb.WorkerPlan(**asdict(combined)),
        weight_type=weight_type.number,
        weight_bytes=min(wanted_bytes, affordable_bytes),
    )

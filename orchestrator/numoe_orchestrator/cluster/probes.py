"""Asks short-lived processes what the machine can do."""

import math
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Self

from numoe.checkpoint.weight_types import Q4_0, WeightType
from numoe.errors import InputError, NumoeError
from numoe.plan import WorkerPlan
from numoe.v1 import worker_pb2 as pb
from numoe.v1.control_pb2 import Tuning
from numoe_orchestrator.hardware.machine import Hardware
from numoe_orchestrator.hardware.sysfs import largest_cache
from numoe_orchestrator.planner.rates import Rates
from numoe_orchestrator.planner.workers import Crew

_SECONDS = 120
_LEAST_BYTES, _CACHES = 128 << 20, 4


class Probe:
    """It starts at once, so that it is ready by the time that the question is."""

    def __init__(self) -> None:
        command, pipe = [sys.executable, "-P", "-m", "numoe_worker.probe"], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def ask(self, request: pb.ProbeRequest) -> pb.ProbeReply:
        try:
            output, errors = self._process.communicate(request.SerializeToString(), _SECONDS)
        except subprocess.TimeoutExpired:
            raise NumoeError(f"A look at the hardware took more than {_SECONDS} s.") from None
        if self._process.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise NumoeError(f"A look at the hardware ended with status {self._process.returncode}. {cause:.300}")
        reply = pb.ProbeReply.FromString(output)
        if reply.error:
            raise InputError(reply.error)
        return reply


def measured_rates(probes: Sequence[Probe], crew: Crew, kind: WeightType) -> tuple[Rates, ...]:
    """Times the real kernels on all nodes at once. A node's workers divide what their threads reach together."""
    teams: dict[int | None, list[int]] = {}
    for index in crew.cpus:
        teams.setdefault(crew.workers[index].numa_node, []).append(index)
    rates = list(crew.rates)

    def measure(probe: Probe, team: list[int]) -> None:
        reached = probe.ask(_request([crew.workers[index] for index in team], kind, crew.hardware)).reached
        bandwidth = reached.bytes_per_second / sum(crew.rates[index].bandwidth for index in team)
        arithmetic = reached.int8_ops_per_second / sum(crew.rates[index].arithmetic for index in team)
        for index in team:
            old = crew.rates[index]
            rates[index] = replace(old, bandwidth=old.bandwidth * bandwidth, arithmetic=old.arithmetic * arithmetic)

    with ThreadPoolExecutor(len(teams)) as pool:
        list(pool.map(measure, probes, teams.values()))
    return tuple(rates)


def timed_choices(hardware: Hardware, isa: str | None) -> Tuning:
    """What a worker on the first node's cores chooses, with made-up weights."""
    cpus = tuple(core[0] for core in hardware.nodes[0].cores)
    threads = min(len(cpus), math.ceil(hardware.cpu_quota or len(cpus)))
    request = _request([WorkerPlan("cpu0", cpus, threads, exclusive=threads == len(cpus), isa=isa)], Q4_0, hardware)
    request.tunes = True
    with Probe() as probe:
        return probe.ask(request).tuning


def _request(team: list[WorkerPlan], kind: WeightType, hardware: Hardware) -> pb.ProbeRequest:
    cpus = tuple(dict.fromkeys(cpu for worker in team for cpu in worker.cpus))
    together = replace(team[0], cpus=cpus, threads=min(len(cpus), sum(worker.threads for worker in team)))
    size = min(max(_LEAST_BYTES, _CACHES * largest_cache(cpus)), hardware.memory // (4 * len(hardware.nodes)))
    return pb.ProbeRequest(worker=pb.WorkerPlan(**asdict(together)), weight_type=kind.number, weight_bytes=size)

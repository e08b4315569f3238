"""A machine, as far as the planner cares: this one (sysfs.py), or a described one (hardware_file.py)."""

from dataclasses import dataclass

from numoe.plan import WorkerPlan

Core = tuple[int, ...]  # its hardware threads


@dataclass(frozen=True)
class Node:
    number: int
    cores: tuple[Core, ...]
    memory: int  # bytes; 0 if it has none, or none that we may use
    isa: str = "avx2"
    bandwidth: float | None = None  # bytes a second
    # Nodes that have memory for us but no CPU, and are nearest to this one. They take what does not fit here.
    spill_nodes: tuple[int, ...] = ()
    spill_memory: int = 0


@dataclass(frozen=True)
class Gpu:
    kind: str  # the backend that runs it
    device: int  # among that backend's
    memory: int  # bytes that are free
    name: str = ""
    bandwidth: float | None = None  # bytes a second
    link: float | None = None  # bytes a second, from the host's memory
    is_software: bool = False
    shares_memory: bool = False  # with the host
    largest_binding: int | None = None  # bytes that a kernel may be given as one array


@dataclass(frozen=True)
class Host:
    """What a remote worker says of itself, and its link as it was measured."""

    worker: WorkerPlan  # with the name that the deployment gives it, and its address
    memory: int
    bandwidth: float
    arithmetic: float
    link: float  # bytes a second
    round_trip: float  # seconds


@dataclass(frozen=True)
class Hardware:
    nodes: tuple[Node, ...]  # those with a CPU that we may use
    memory: int  # bytes that can be had now, within any cgroup's limit
    cpu_quota: float | None = None  # in CPUs
    is_wsl: bool = False
    slow_cpus: frozenset[int] = frozenset()  # those of efficiency cores
    gpus: tuple[Gpu, ...] = ()
    hosts: tuple[Host, ...] = ()  # the remote workers that answer

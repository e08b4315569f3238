"""A machine, as far as the planner cares. It is either this machine, or one that a hardware file describes."""

from dataclasses import dataclass

from numoe.plan import WorkerPlan

Core = tuple[int, ...]  # A core is the logical CPUs that are its hardware threads.


@dataclass(frozen=True)
class Node:
    """A NUMA node. Sizes are in bytes, and the bandwidth is in bytes a second."""

    number: int
    cores: tuple[Core, ...]
    memory: int  # This is 0 if the node has no memory, or none that we may use.
    isa: str = "avx2"
    bandwidth: float | None = None
    # Spill nodes have memory for us but no CPU, and are nearest to this node. They take what does not fit here.
    spill_nodes: tuple[int, ...] = ()
    spill_memory: int = 0


@dataclass(frozen=True)
class Gpu:
    """Sizes are in bytes, and rates are in bytes a second."""

    kind: str  # This names the backend that runs the GPU.
    device: int  # Each backend counts its own GPUs.
    memory: int  # Only free memory counts.
    name: str = ""
    bandwidth: float | None = None
    link: float | None = None  # This is the rate of copies from the host's memory.
    is_software: bool = False
    shares_memory: bool = False  # The GPU's memory is also the host's.
    largest_binding: int | None = None  # A kernel can be given no array that is larger than this.


@dataclass(frozen=True)
class Host:
    """What a remote worker says of itself, and its network link as it was measured."""

    worker: WorkerPlan  # This has the name that the deployment gives the worker, and its address.
    memory: int  # bytes
    bandwidth: float  # bytes a second
    arithmetic: float  # int8 operations a second
    link: float  # bytes a second
    round_trip: float  # seconds


@dataclass(frozen=True)
class Hardware:
    nodes: tuple[Node, ...]  # Only nodes with a CPU that we may use are listed.
    memory: int  # This many bytes can be had now, within any cgroup's limit.
    cpu_quota: float | None = None  # The unit is whole CPUs.
    is_wsl: bool = False
    slow_cpus: frozenset[int] = frozenset()  # These belong to efficiency cores.
    gpus: tuple[Gpu, ...] = ()
    hosts: tuple[Host, ...] = ()  # Only remote workers that answer are listed.

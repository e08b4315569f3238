"""What a GPU backend provides: memory, and replays of operations. Its package has `open_device` and `find_gpus`."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple, Protocol

from numoe.checkpoint.weight_types import CODED, WeightType
from numoe.errors import InputError
from numoe_worker.backends.gpu.ops import DeviceRows, Memory, Op
from numoe_worker.backends.gpu.step_table import Shape
from numoe_worker.backends.host.codebooks import codebook

_NEEDS = {"cuda": ("torch", "triton"), "webgpu": ("wgpu",)}

Transfer = tuple[DeviceRows, memoryview]  # and their place in the host's memory
Copy = tuple[Memory, int, memoryview]  # to that offset


class Found(NamedTuple):
    """A GPU that a backend has found. `Gpu` in worker.proto explains each field."""

    name: str
    free_bytes: int
    largest_binding: int
    is_software: bool = False
    shares_memory: bool = False
    bandwidth: float = 0
    obstacle: str = ""


@dataclass
class Segment:
    """What runs between two hand-offs. It is waited for only if it has downloads."""

    uploads: list[Transfer] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    downloads: list[Transfer] = field(default_factory=list)
    slot: int | None = None  # of the streamed weights that it reads


@dataclass(frozen=True)
class Sizes:
    step_rows: int
    tokens: int  # of KV cache
    table: Memory
    slots: int = 0


class Device(Protocol):
    largest: int  # bytes that one binding may hold
    allocated: int

    def allocate(self, size: int) -> Memory:
        """Zeroed. Running out is an InputError."""

    def write(self, memory: Memory, offset: int, data: memoryview) -> None:
        """In order with the segments. Offset and size are multiples of 4, and `data` may change once this returns."""

    def read(self, memories: Sequence[Memory]) -> list[bytes]: ...

    def finish(self) -> None:
        """Waits for everything so far."""

    def pin(self, host: memoryview) -> None:
        """Says that transfers will use this memory again and again."""

    def stream(self, slot: int, copies: Sequence[Copy]) -> None:
        """Starts filling a slot once the segments that read it are over. Later segments that read it wait for this."""

    def prepare(self, segment: Segment, sizes: Sizes) -> Callable[[Shape], None]:
        """Everything that the segment needs is allocated here, and nothing when it runs."""


class Scratch:
    """Memory that operations use for their own length, so that all of one purpose can share it."""

    def __init__(self, device: Device) -> None:
        self._device, self._made = device, dict[tuple[str, int], Memory]()

    def get(self, purpose: str, size: int) -> Memory:
        if (purpose, size) not in self._made:
            self._made[purpose, size] = self._device.allocate(size)
        return self._made[purpose, size]

    def codebook(self, kind: WeightType) -> Memory | None:
        if kind in CODED and (kind.name, 0) not in self._made:
            self._made[kind.name, 0] = filled(self._device, memoryview(codebook(kind)))
        return self._made.get((kind.name, 0))


def filled(device: Device, data: "memoryview | array[int] | array[float]") -> Memory:
    data = memoryview(data).cast("B")
    memory = device.allocate(len(data))
    device.write(memory, 0, data)
    return memory


def backend_named(kind: str) -> ModuleType:
    if missing := [package for package in _NEEDS[kind] if not find_spec(package)]:
        raise InputError(f"The {kind} backend needs {' and '.join(missing)}. Run: pip install 'numoe[{kind}]'")
    return import_module(f"numoe_worker.backends.gpu.{kind}")


def out_of_memory(name: str, size: int, allocated: int) -> InputError:
    return InputError(
        f"{name} ran out of memory: it holds {allocated >> 20} MiB for numoe, and refused {size >> 20} MiB more. "
        "Give its worker a lower `memory`, lower -c or -ub, or use --cpu-moe."
    )

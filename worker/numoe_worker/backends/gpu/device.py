"""What a GPU backend provides: memory, and replays of operations.

A backend is a package beside this file, with the functions `find_gpus` and `open_device`.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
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

_REQUIRED_PACKAGES = {"cuda": ("torch", "triton"), "webgpu": ("wgpu",)}

Transfer = tuple[DeviceRows, memoryview]  # Rows on the GPU, and the same rows in the host's memory.


class WeightCopy(NamedTuple):
    """Bytes in the host's memory, and where on the GPU they go."""

    memory: Memory
    offset: int
    data: memoryview


class Found(NamedTuple):
    """A GPU that a backend has found. `Gpu` in worker.proto explains each field."""

    name: str
    free_bytes: int
    largest_binding: int
    is_software: bool = False
    shares_memory: bool = False
    bandwidth: float = 0
    obstacle: str = ""
    link: float = 0


@dataclass
class Submission:
    """What a GPU runs between two hand-offs to the host. The host waits for it only if it has downloads."""

    uploads: list[Transfer] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    downloads: list[Transfer] = field(default_factory=list)
    stream_buffer: int | None = None  # The buffer of streamed weights that the operations read.

    @property
    def is_empty(self) -> bool:
        return not (self.uploads or self.ops or self.downloads)


@dataclass(frozen=True)
class Sizes:
    """The largest step that a submission must be able to run, and the memory of the step table."""

    step_rows: int
    cache_tokens: int
    table: Memory
    slots: int = 0  # How many recurrent states each layer has.


class Device(Protocol):
    largest: int  # How many bytes one binding may hold.
    allocated: int  # In bytes.

    def allocate(self, size: int) -> Memory:
        """Returns zeroed memory. Raises InputError if the GPU has too little."""

    def write(self, memory: Memory, offset: int, data: memoryview) -> None:
        """Writes in order with the submissions. Offset and size are multiples of 4. `data` may change afterwards."""

    def read(self, memories: Sequence[Memory]) -> list[bytes]: ...

    def read_range(self, memory: Memory, offset: int, size: int) -> memoryview:
        """Reads in order with the submissions. Offset and size are multiples of 4."""

    def finish(self) -> None:
        """Waits for all the work so far."""

    def pin(self, host: memoryview) -> None:
        """Says that transfers will use this memory again and again."""

    def stream(self, buffer: int, copies: Sequence[WeightCopy]) -> None:
        """Starts to fill a stream buffer once the submissions that read it are over. Later readers wait for it."""

    def copy_aside(self, copy: WeightCopy) -> None:
        """Any thread may call this, for memory that no kernel is using. Submissions after its return see the copy."""

    def warm_up(self) -> Iterator[None]:
        """Compiles every kernel that the prepared submissions may launch, and yields after each."""

    def prepare(self, submission: Submission, sizes: Sizes) -> Callable[[Shape], None]:
        """Allocates all that the submission needs, and returns a function that runs it without allocating."""


class Scratch:
    """Memory that an operation needs only while it runs, so that all operations of one kind can share it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memories: dict[tuple[str, int], Memory] = {}
        self._integers: dict[int, Memory] = {}
        self._codebooks: dict[WeightType, Memory] = {}

    def get(self, purpose: str, size: int) -> Memory:
        if (purpose, size) not in self._memories:
            self._memories[purpose, size] = self._device.allocate(size)
        return self._memories[purpose, size]

    def integer(self, value: int) -> Memory:
        """Returns memory that holds the value as an int32. As a constant, each value would need a kernel of its own."""
        if value not in self._integers:
            self._integers[value] = filled(self._device, array("i", [value]))
        return self._integers[value]

    def codebook(self, kind: WeightType) -> Memory | None:
        """Returns None for a weight type that has no codebook."""
        if kind not in CODED:
            return None
        if kind not in self._codebooks:
            self._codebooks[kind] = filled(self._device, memoryview(codebook(kind)))
        return self._codebooks[kind]


def filled(device: Device, data: "memoryview | array[int] | array[float]") -> Memory:
    """Returns new memory on the GPU that holds a copy of the data."""
    data = memoryview(data).cast("B")
    memory = device.allocate(len(data))
    device.write(memory, 0, data)
    return memory


def backend_named(kind: str) -> ModuleType:
    missing = [package for package in _REQUIRED_PACKAGES[kind] if not find_spec(package)]
    if missing:
        raise InputError(
            f"The {kind} backend needs {' and '.join(missing)}. In numoe's checkout, run: pip install '.[{kind}]'"
        )
    return import_module(f"numoe_worker.backends.gpu.{kind}")


def out_of_memory(name: str, size: int, allocated: int) -> InputError:
    return InputError(
        f"{name} ran out of memory: it holds {allocated >> 20} MiB for numoe, and refused {size >> 20} MiB more. "
        "Give its worker a lower `memory`, lower -c or -ub, or use --cpu-moe."
    )

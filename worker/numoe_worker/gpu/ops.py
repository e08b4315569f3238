"""The operations that a GPU runs, as plain data. A `Memory` is whatever its device's `allocate` returned."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numoe.checkpoint.weight_types import WeightType
from numoe_worker.backend import Rope
from numoe_worker.cpu.recorder import stride_of
from numoe_worker.gpu.step_table import OUTPUTS_AT, ROWS_AT, Grid, Shape

Memory = Any
Constants = Mapping[str, int | float | bool | str]  # that a kernel is compiled for
FEW_ROWS = 4  # Up to this many, each row reads the weights for itself.


@dataclass(frozen=True, eq=False)
class DeviceRows:
    """Float32, laid out as on the host. The padding stays zero."""

    memory: Memory
    width: int
    only_outputs: bool  # There is one for each row that needs logits, not for each of the step's.

    @property
    def stride(self) -> int:
        return stride_of(self.width)

    @property
    def count_at(self) -> int:
        return OUTPUTS_AT if self.only_outputs else ROWS_AT

    def grid(self, per_row: int) -> Callable[[Shape], Grid]:
        return lambda shape: (per_row, shape.count(self.only_outputs))


@dataclass(frozen=True, eq=False)
class Slab:
    """As much of a tensor as one binding may hold, in the file's layout.

    Of a dense matrix: `columns` columns, from `first` on. Of experts: up to `room` matrices, from place `first` on.
    """

    memory: Memory
    type: WeightType
    columns: int
    depth: int
    first: int
    room: int = 1

    @property
    def column_bytes(self) -> int:
        return self.type.bytes_for(self.depth)


@dataclass(frozen=True, eq=False)
class Cache:
    """Some KV heads of one layer. Keys and values are halves: [page * 32 + token][head][head size, padded to 32]."""

    keys: Memory
    values: Memory
    heads: range


@dataclass(frozen=True)
class Norm:
    x: DeviceRows
    out: DeviceRows
    weight: Memory
    size: int
    epsilon: float


@dataclass(frozen=True)
class Project:
    x: DeviceRows
    out: DeviceRows
    slab: Slab


@dataclass(frozen=True)
class Attend:
    queries: DeviceRows
    keys: DeviceRows
    values: DeviceRows
    out: DeviceRows
    cache: Cache
    rope: Rope
    turns: Memory  # for each rotary pair, its angle per position, in 2^-32 of a turn
    scale: float

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.queries.width // self.keys.width

    @property
    def constants(self) -> Constants:
        size, heads = self.rope.head_size, self.cache.heads
        return {
            "SIZE": size,
            "PADDED": stride_of(size),
            "IS_ADJACENT": self.rope.adjacent,
            "SCALE": float(self.scale),
            "HEADS": len(heads),
            "FIRST_HEAD": heads.start,
            "GROUP": self.group,
            "STRIDE": self.queries.stride,
        }


@dataclass(frozen=True)
class Choose:
    logits: DeviceRows
    routes: DeviceRows  # pairs of an expert, as int32, and its weight
    normalise: bool
    counts: Memory  # int32 for each expert

    @property
    def constants(self) -> Constants:
        return {
            "COUNT_AT": self.logits.count_at,
            "EXPERTS": self.logits.width,
            "TOP_K": self.routes.width // 2,
            "NORMALISE": self.normalise,
            "LOGITS_STRIDE": self.logits.stride,
            "ROUTES_STRIDE": self.routes.stride,
        }


@dataclass(frozen=True)
class Experts:
    x: DeviceRows
    routes: DeviceRows
    out: DeviceRows
    gate: tuple[Slab, ...]
    up: tuple[Slab, ...]
    down: tuple[Slab, ...]
    count: int  # that the router chooses from
    places: Memory  # int32 for each expert: its place in the slabs, or -1 if it is not here
    visits: Memory  # two int32: rows that have met an expert here, and times that an expert's weights were read

    @property
    def top_k(self) -> int:
        return self.routes.width // 2

    @property
    def sparse_slots(self) -> int:
        """Up to this many visits, too few share an expert for grouping them to pay."""
        return max(2 * self.count, FEW_ROWS * self.top_k)


@dataclass(frozen=True)
class Add:
    x: DeviceRows
    addend: DeviceRows
    scale: float


@dataclass(frozen=True)
class KeepOutputs:
    x: DeviceRows
    out: DeviceRows


Op = Norm | Project | Attend | Choose | Experts | Add | KeepOutputs

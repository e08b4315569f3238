"""The operations that a GPU runs, as plain data. A `Memory` is whatever its device's `allocate` returned."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numoe.checkpoint.config import Clamp, Delta, Routing
from numoe.checkpoint.weight_types import F16, WeightType
from numoe.plan import RING_ROWS
from numoe_worker.backends.gpu.step_table import OUTPUTS_AT, PLACES_AT, ROWS_AT, SEGMENT_INTS, SEGMENTS_AT, Grid, Shape
from numoe_worker.backends.host.recorder import stride_of
from numoe_worker.backends.protocol import Attention

Memory = Any
Constants = Mapping[str, int | float | bool | str]  # that a kernel is compiled for
FEW_ROWS = 4  # Up to this many, each row reads the weights for itself.
RUN_COLUMNS = 64  # Where each run of a row has its own columns, they are a multiple of this. So is no tile wider.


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
    """Some KV heads of one layer: [page * 32 + token][head][head size / 32] blocks. A latent's values are its keys.

    A block is 32 halves, or a float32 scale and then 32 codes: bytes less 128, or nibbles less 8, the low one first.
    """

    keys: Memory
    values: Memory
    heads: range
    key_type: WeightType = F16
    value_type: WeightType = F16


def cached_block_bytes(kind: WeightType) -> int:
    return kind.bytes_for(32) + 2 * (kind != F16)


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
    bias: Memory = None


@dataclass(frozen=True)
class Attend:
    queries: DeviceRows
    keys: DeviceRows
    values: DeviceRows
    out: DeviceRows
    cache: Cache
    attention: Attention
    turns: Memory  # for each rotary pair, its angle per position, in 2^-32 of a turn
    sinks: Memory = None

    @property
    def value_size(self) -> int:
        return self.attention.latent_size or self.attention.head_size

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.queries.width // self.keys.width

    @property
    def constants(self) -> Constants:
        attention, cache, heads = self.attention, self.cache, self.cache.heads
        return {
            "SIZE": attention.head_size,
            "PADDED": stride_of(attention.head_size),
            "VALUE_SIZE": self.value_size,
            "KEY_BYTES": cached_block_bytes(cache.key_type),
            "VALUE_BYTES": cached_block_bytes(cache.value_type),
            "ROPE_AT": attention.rope_at,
            "ROPE_SIZE": attention.rope.size,
            "IS_ADJACENT": attention.rope.adjacent,
            "MAGNITUDE": float(attention.rope.magnitude),
            "SCALE": float(attention.scale),
            "SEEN": attention.window or 1 << 30,
            "HAS_SINKS": self.sinks is not None,
            "OUT_STRIDE": self.out.stride,
            "HEADS": len(heads),
            "FIRST_HEAD": heads.start,
            "GROUP": self.group,
            "STRIDE": self.queries.stride,
        }


@dataclass(frozen=True)
class Recur:
    """A slot is each value head's state, [key's value][value's value], and then a ring of inputs, as on the CPU."""

    x: DeviceRows
    out: DeviceRows
    delta: Delta
    filter: Memory
    rates: Memory
    offsets: Memory
    slots: Memory

    @property
    def constants(self) -> Constants:
        delta = self.delta
        return {
            "KEY_HEADS": delta.key_heads,
            "VALUE_HEADS": delta.value_heads,
            "SIZE": delta.head_size,
            "TAPS": delta.taps,
            "IS_TILED": delta.is_tiled,
            "CONVOLVED": self.x.width - 2 * delta.value_heads,
            "STRIDE": self.x.stride,
            "RING": RING_ROWS,
            "SLOT": slot_floats(delta, self.x),
            "PLACES_AT": PLACES_AT,
            "SEGMENTS_AT": SEGMENTS_AT,
            "SEGMENT_INTS": SEGMENT_INTS,
        }

    def tokens(self, shape: Shape) -> int:
        """The step's rows, and then for each segment a ring's worth of those before them."""
        return shape.rows + RING_ROWS * shape.segments


def slot_floats(delta: Delta, x: DeviceRows) -> int:
    return delta.value_heads * delta.head_size**2 + RING_ROWS * x.stride


@dataclass(frozen=True)
class Choose:
    logits: DeviceRows
    routes: DeviceRows  # pairs of an expert, as int32, and its weight
    routing: Routing
    counts: Memory  # int32 for each expert
    preferences: Memory = None

    @property
    def constants(self) -> Constants:
        routing = self.routing
        return {
            "COUNT_AT": self.logits.count_at,
            "EXPERTS": self.logits.width,
            "TOP_K": routing.top_k,
            "NORMALISE": routing.normalise,
            "IS_SIGMOID": routing.is_sigmoid,
            "SCALE": float(routing.scale),
            "GROUPS": routing.groups,
            "USED_GROUPS": routing.used_groups,
            "HAS_PREFERENCES": self.preferences is not None,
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
    biases: tuple[Memory, ...] = (None,) * 3  # of gate, up and down: [place][column]
    clamp: Clamp | None = None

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
class Gate:
    x: DeviceRows
    by: DeviceRows
    is_silu: bool


@dataclass(frozen=True)
class Splice:
    """From each of a row's runs, `size` values at `x_at` go to `out_at` of that run of `out`."""

    x: DeviceRows
    out: DeviceRows
    runs: int
    size: int
    x_at: int
    out_at: int

    @property
    def constants(self) -> Constants:
        own = {"RUNS": self.runs, "SIZE": self.size, "COUNT_AT": self.x.count_at}
        for name, rows, at in (("X", self.x, self.x_at), ("OUT", self.out, self.out_at)):
            own |= {f"{name}_STRIDE": rows.stride, f"{name}_RUN": rows.width // self.runs, f"{name}_AT": at}
        return own


@dataclass(frozen=True)
class KeepOutputs:
    x: DeviceRows
    out: DeviceRows


Op = Norm | Project | Attend | Recur | Choose | Experts | Add | Gate | Splice | KeepOutputs

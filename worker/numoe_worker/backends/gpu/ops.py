"""The operations that a GPU runs, as plain data. Each names its input rows `x` and its output rows `out`."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from numoe.checkpoint.weight_types import F16, WeightType
from numoe.graph.operations import Operation
from numoe.graph.parameters import SWIGLU, Activation, Attention, Recurrence, RecurrentHeads, Routing, Scoring
from numoe.graph.rows import FLOAT_BYTES, ROUTE_FLOATS, Rows, stride_of
from numoe_worker.backends.gpu import step_table
from numoe_worker.backends.gpu.step_table import Grid, Shape

Memory = Any  # Whatever a device's `allocate` returns.
Constants = Mapping[str, int | float | bool | str]  # The values that a kernel is compiled for.

FEW_ROWS = 4  # Up to this many rows, each row reads the weights for itself.
RING_ROWS = 16  # A recurrent state remembers this many inputs. A GPU has no chunks, so these are fewer than a CPU's.
UNLIMITED = 1 << 30  # Stands for "no limit" in a kernel's constants.

# In a batched product, each run of a row's inputs has its own columns. Their number is a multiple of this, and no
# tile is wider, so a tile never spans two runs.
RUN_COLUMNS = 64


@dataclass(frozen=True, eq=False)
class DeviceRows:
    """Rows of float32, laid out as on the host. The padding after each row stays zero."""

    memory: Memory
    width: int
    only_outputs: bool  # Whether these are only the rows that need logits, and not all of the step's.

    @property
    def stride(self) -> int:
        return stride_of(self.width)

    @property
    def count_at(self) -> int:
        """Where the step table says how many of these rows there are."""
        return step_table.OUTPUTS_AT if self.only_outputs else step_table.ROWS_AT

    def used_bytes(self, shape: Shape) -> int:
        return FLOAT_BYTES * self.stride * shape.count(self.only_outputs)

    def grid(self, per_row: int) -> Callable[[Shape], Grid]:
        return lambda shape: (per_row, shape.count(self.only_outputs))


@dataclass(frozen=True, eq=False)
class Slab:
    """As much of a tensor as one binding may hold, in the file's layout.

    A dense matrix's slab holds `columns` columns, from column `first` on. A slab of experts holds up to `capacity`
    whole matrices, from place `first` on. An expert's place is its index among the matrices of all the slabs.
    """

    memory: Memory
    type: WeightType
    columns: int
    depth: int
    first: int
    capacity: int = 1

    @property
    def column_bytes(self) -> int:
        return self.type.bytes_for(self.depth)


@dataclass(frozen=True, eq=False)
class Cache:
    """The KV cache of some of one layer's KV heads, as quantisation blocks: [page * 32 + token][head][head size / 32].

    A quantisation block is either 32 float16 values, or a float32 scale and then 32 codes. The codes are bytes that
    are offset by 128, or nibbles that are offset by 8, with the low nibble first. In latent attention, the values
    are the keys.
    """

    keys: Memory
    values: Memory
    heads: range
    key_type: WeightType = F16
    value_type: WeightType = F16


def cached_block_bytes(kind: WeightType) -> int:
    """Returns the size of 32 cached values. Their scale is a float32, where a file's is a float16."""
    if kind == F16:
        return kind.bytes_for(32)
    return kind.bytes_for(32) + 2


@dataclass(frozen=True)
class Norm:
    """RMS norm over each run of `size` values in a row. With a bias, it is a layer norm."""

    x: DeviceRows
    out: DeviceRows
    weight: Memory
    size: int
    epsilon: float
    weight_runs: int = 1  # The weight is for this many runs, and then repeats.
    bias: Memory = None


@dataclass(frozen=True)
class Project:
    x: DeviceRows
    out: DeviceRows
    slab: Slab
    bias: Memory = None


@dataclass(frozen=True)
class Attend:
    """Stores the step's keys and values, and attends with the query heads that belong to the cache's KV heads."""

    queries: DeviceRows
    keys: DeviceRows
    values: DeviceRows
    out: DeviceRows
    cache: Cache
    attention: Attention
    turns: Memory  # Each rotary pair's angle per position, in units of 2^-32 of a turn.
    sinks: Memory = None
    choices: DeviceRows | None = None

    @property
    def value_size(self) -> int:
        return self.out.width * self.attention.head_size // self.queries.width

    @property
    def group(self) -> int:
        """How many query heads share a KV head."""
        return self.queries.width // self.keys.width

    @property
    def constants(self) -> Constants:
        attention = self.attention
        return {
            "HEAD_SIZE": attention.head_size,
            "PADDED_SIZE": stride_of(attention.head_size),
            "VALUE_SIZE": self.value_size,
            "KEY_BYTES": cached_block_bytes(self.cache.key_type),
            "VALUE_BYTES": cached_block_bytes(self.cache.value_type),
            "ROPE_AT": attention.rope_at,
            "ROPE_SIZE": attention.rope.size,
            "IS_ADJACENT": attention.rope.adjacent,
            "MAGNITUDE": float(attention.rope.magnitude),
            "SCALE": float(attention.scale),
            "SLIDING_WINDOW": attention.window or UNLIMITED,
            "WINDOW_TABLES_AT": step_table.WINDOW_TABLES_AT,
            "HAS_WINDOW": bool(attention.window),
            "HAS_AXES": bool(attention.rope.axes),
            "SEES_AHEAD": attention.sees_ahead,
            "HAS_SINKS": self.sinks is not None,
            "OUT_STRIDE": self.out.stride,
            "KV_HEADS": len(self.cache.heads),
            "FIRST_HEAD": self.cache.heads.start,
            "GROUP": self.group,
            "STRIDE": self.queries.stride,
        }


@dataclass(frozen=True)
class Recur:
    """A recurrent layer.

    A sequence's slot holds each value head's state, [key dimension][value dimension], and then a ring of its last input
    rows. A state is settled up to some position, and catches up from there by way of the ring.
    """

    x: DeviceRows
    out: DeviceRows
    recurrence: Recurrence
    filter: Memory
    rates: Memory
    offsets: Memory
    slots: Memory
    bias: Memory = None
    skips: Memory = None

    @property
    def heads(self) -> RecurrentHeads:
        return self.recurrence.heads

    @property
    def convolved_heads(self) -> int:
        """How many heads of queries, keys and values a row has. The alphas and betas follow them."""
        return 2 * self.heads.key_heads + self.heads.value_heads

    @property
    def constants(self) -> Constants:
        heads = self.heads
        return {
            "RULE": int(heads.rule),
            "KEY_HEADS": heads.key_heads,
            "VALUE_HEADS": heads.value_heads,
            "HEAD_SIZE": heads.key_size,
            "VALUE_SIZE": heads.value_size,
            "TAPS": heads.taps,
            "IS_TILED": heads.is_tiled,
            "HAS_BIAS": self.bias is not None,
            "HAS_SKIPS": self.skips is not None,
            "LOWEST_LOG_DECAY": float(self.recurrence.lowest_log_decay),
            "CONVOLVED": heads.convolved_width,
            "STRIDE": self.x.stride,
            "RING_ROWS": RING_ROWS,
            "SLOT_FLOATS": slot_floats(heads, self.x.stride),
            "ROWS_AT": step_table.ROWS_AT,
            "POSITIONS_AT": step_table.POSITIONS_AT,
            "SEQUENCES_AT": step_table.SEQUENCES_AT,
            "SEQUENCE_INTS": step_table.SEQUENCE_INTS,
        }

    def tokens(self, shape: Shape) -> int:
        """Returns how many tokens are convolved: the step's rows, and a ring's worth before each sequence's rows."""
        return shape.rows + RING_ROWS * shape.sequences

    def tokens_bytes(self, step_rows: int, slots: int) -> int:
        """Returns the size of the largest step's convolved tokens."""
        return FLOAT_BYTES * self.x.stride * (step_rows + RING_ROWS * slots)


def slot_floats(heads: RecurrentHeads, input_stride: int) -> int:
    return heads.state_floats + RING_ROWS * input_stride


@dataclass(frozen=True)
class Route:
    """Routes each row to its top experts."""

    logits: DeviceRows
    routes: DeviceRows  # Pairs of an expert, as int32, and its weight.
    routing: Routing
    counts: Memory  # An int32 for each expert: how often it has been chosen.
    preferences: Memory = None  # A bias on the scores, which changes the choice but not the weights.
    given: DeviceRows | None = None  # Each row's experts, as floats.

    @property
    def constants(self) -> Constants:
        routing = self.routing
        return {
            "COUNT_AT": self.logits.count_at,
            "EXPERTS": self.logits.width,
            "TOP_K": routing.top_k,
            "NORMALISE": routing.normalise,
            "IS_SIGMOID": routing.scoring == Scoring.SIGMOID,
            "IS_SOFTMAX": routing.scoring == Scoring.SOFTMAX,
            "GIVEN_STRIDE": self.given.stride if self.given else 0,
            "SCALE": float(routing.scale),
            "GROUPS": routing.groups,
            "USED_GROUPS": routing.used_groups,
            "HAS_SCORE_BIAS": self.preferences is not None,
            "LOGITS_STRIDE": self.logits.stride,
            "ROUTES_STRIDE": self.routes.stride,
        }


@dataclass(frozen=True)
class Experts:
    """Runs the experts that this GPU holds. An assignment is one row together with one of its chosen experts."""

    x: DeviceRows
    routes: DeviceRows
    out: DeviceRows
    gate: tuple[Slab, ...]  # Some activations have none.
    up: tuple[Slab, ...]
    down: tuple[Slab, ...]
    count: int  # How many experts the router chooses from.
    places: Memory  # An int32 for each expert: its place in the slabs, or -1 if it is not here.
    visits: Memory  # Two int32 counters: the assignments that were run here, and the reads of an expert's weights.
    biases: tuple[Memory, ...] = (None, None, None)  # Those of gate, up and down, each as [place][column].
    activation: Activation = SWIGLU

    @property
    def top_k(self) -> int:
        return self.routes.width // ROUTE_FLOATS

    @property
    def max_unsorted(self) -> int:
        """Up to this many assignments, too few share an expert for sorting them to pay."""
        return max(2 * self.count, FEW_ROWS * self.top_k)


@dataclass(frozen=True)
class Add:
    """Adds `scale * addend` to `x`, in place."""

    x: DeviceRows
    addend: DeviceRows
    scale: float


@dataclass(frozen=True)
class Gate:
    """Multiplies `x` by the sigmoid or the SiLU of `by`, in place. Each value of `by` is for a run of values."""

    x: DeviceRows
    by: DeviceRows
    is_silu: bool

    @property
    def constants(self) -> Constants:
        return {
            "COUNT_AT": self.x.count_at,
            "WIDTH": self.x.width,
            "STRIDE": self.x.stride,
            "BY_STRIDE": self.by.stride,
            "RUN": self.x.width // self.by.width,
            "IS_SILU": self.is_silu,
        }


@dataclass(frozen=True)
class Rescale:
    """Changes `x` in place. The kind says how."""

    x: DeviceRows
    kind: "RescaleKind"
    factors: Memory = None
    limit: float = 1.0

    @property
    def constants(self) -> Constants:
        return {
            "COUNT_AT": self.x.count_at,
            "WIDTH": self.x.width,
            "STRIDE": self.x.stride,
            "KIND": int(self.kind),
            "LIMIT": float(self.limit),
            "PLACES_AT": step_table.PLACES_AT,
            "PLACE_INTS": step_table.PLACE_INTS,
            "IS_GIVEN_AT": step_table.IS_GIVEN_AT,
        }


class RescaleKind(IntEnum):
    BY_FACTOR = 0  # Every value is multiplied by the first factor.
    ROUTES = 1  # Each route's weight is multiplied by its expert's factor.
    SOFT_CAP = 2  # Every value becomes limit * tanh(value / limit).
    BY_ROW = 3  # A row whose place is given is multiplied by the second factor, and any other by the first.


@dataclass(frozen=True)
class Splice:
    """Cuts each row into `runs` equal runs. In each, `size` values at `x_at` go to `out_at` in that run of `out`."""

    x: DeviceRows
    out: DeviceRows
    runs: int
    size: int
    x_at: int
    out_at: int

    @property
    def constants(self) -> Constants:
        return {
            "RUNS": self.runs,
            "SIZE": self.size,
            "COUNT_AT": self.x.count_at,
            "X_STRIDE": self.x.stride,
            "X_RUN": self.x.width // self.runs,
            "X_AT": self.x_at,
            "OUT_STRIDE": self.out.stride,
            "OUT_RUN": self.out.width // self.runs,
            "OUT_AT": self.out_at,
        }


@dataclass(frozen=True)
class KeepOutputs:
    """Gathers the rows that need logits."""

    x: DeviceRows
    out: DeviceRows


@dataclass(frozen=True)
class Placed:
    """An operation as the graph has it, with the GPU's memory for everything that the operation names."""

    operation: Operation
    rows: Mapping[Rows, DeviceRows]
    memories: Mapping[Hashable, Memory]  # The keys are its vectors, its rope, its history and its entries.


Op = Norm | Project | Attend | Recur | Route | Experts | Add | Gate | Rescale | Splice | KeepOutputs | Placed

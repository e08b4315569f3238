"""The operations of a graph. Each says which rows it reads and writes, and which weights it needs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TypeVar

from numoe.graph.parameters import (
    Activation,
    Attention,
    Entries,
    History,
    NGramHashes,
    Pooling,
    Recurrence,
    Rope,
    Routing,
)
from numoe.graph.rows import ROUTE_FLOATS, Rows
from numoe.graph.weights import ExpertWeights, MappedTable, Matrix, Vector, Weight
from numoe.plan import Callee, Stage

Present = TypeVar("Present")


def _present(*values: Present | None) -> tuple[Present, ...]:
    return tuple(value for value in values if value is not None)


class Operation(ABC):
    """Rows that an operation changes in place are among both its reads and its writes."""

    @property
    @abstractmethod
    def reads(self) -> tuple[Rows, ...]: ...

    @property
    @abstractmethod
    def writes(self) -> tuple[Rows, ...]: ...

    @property
    def weights(self) -> tuple[Weight, ...]:
        return ()


@dataclass(frozen=True)
class Mapped(Operation):
    """The base of operations that make `out` from `x`."""

    x: Rows
    out: Rows

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x,)

    @property
    def writes(self) -> tuple[Rows, ...]:
        return (self.out,)


@dataclass(frozen=True)
class InPlace(Operation):
    """The base of operations that change `x`."""

    x: Rows

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x,)

    @property
    def writes(self) -> tuple[Rows, ...]:
        return (self.x,)


@dataclass(frozen=True)
class Stores(Operation):
    """The base of operations that put something of `x` into memory outside the graph, such as a cache."""

    x: Rows

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x,)

    @property
    def writes(self) -> tuple[Rows, ...]:
        return ()


@dataclass(frozen=True)
class Fetches(Operation):
    """The base of operations that make `out` from something outside the graph, and from none of its rows."""

    out: Rows

    @property
    def reads(self) -> tuple[Rows, ...]:
        return ()

    @property
    def writes(self) -> tuple[Rows, ...]:
        return (self.out,)


@dataclass(frozen=True)
class Embed(Fetches):
    """Gives a row for each of the step's tokens. A token outside the table's columns gets zeros."""

    table: Matrix
    scale: float

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.table,)


@dataclass(frozen=True)
class Norm(Mapped):
    """RMS norm of each `size` consecutive values. A weight that is shorter than a row repeats along it."""

    weight: Vector | None
    size: int
    epsilon: float
    bias: Vector | None = None  # With a bias this is a layer norm, which first takes the mean away.

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.weight, self.bias)


@dataclass(frozen=True)
class Project(Operation):
    """Multiplies the same rows by each matrix.

    If a row is several times as long as a matrix's inputs, it is so many heads, and each head has its own columns.
    """

    x: Rows
    outs: tuple[Rows, ...]
    matrices: tuple[Matrix, ...]

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x,)

    @property
    def writes(self) -> tuple[Rows, ...]:
        return self.outs

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.matrices


@dataclass(frozen=True)
class Attend(Operation):
    """Rotates the queries and keys in place, adds the keys and values to a KV cache, and attends causally."""

    queries: Rows
    keys: Rows
    values: Rows | None  # Latent attention has none.
    out: Rows
    attention: Attention
    cache: str  # Operations that give the same name share a cache.
    log_sums: Rows | None  # Attention to a part of the context also gives the logarithm of each head's softmax sum.
    choices: Rows | None  # A row then sees only the tokens of these entries, and those that no entry stands for yet.

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.attention.head_size

    @property
    def cached_value_size(self) -> int:
        """A latent cache holds the whole key in a value's place."""
        return (self.values or self.keys).width // self.kv_heads

    @property
    def reads(self) -> tuple[Rows, ...]:
        return _present(self.queries, self.keys, self.values, self.choices)

    @property
    def writes(self) -> tuple[Rows, ...]:
        return _present(self.queries, self.keys, self.out, self.log_sums)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.attention.sinks)


@dataclass(frozen=True)
class AttendToEntries(Operation):
    """Attends to a window of keys and to entries, in one softmax. All heads share them, and they are the values too.

    It norms each head of the queries without a weight, and rotates it. The keys are rotated already.
    """

    queries: Rows
    keys: Rows
    out: Rows
    attention: Attention
    epsilon: float
    history: History  # This has the earlier keys.
    entries: Entries | None
    choices: Rows | None  # Without these, a row sees all the entries so far.

    @property
    def reads(self) -> tuple[Rows, ...]:
        return _present(self.queries, self.keys, self.choices)

    @property
    def writes(self) -> tuple[Rows, ...]:
        return (self.out,)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.attention.sinks)


@dataclass(frozen=True)
class Rotate(InPlace):
    """Applies a rope to each head, from value `rope_at` on."""

    head_size: int
    rope: Rope
    rope_at: int


@dataclass(frozen=True)
class Remember(Stores):
    """Adds the rows to a history. It must come after all operations that look back on that history."""

    history: History


@dataclass(frozen=True)
class Pool(Stores):
    """Stores each entry whose last token is among the rows."""

    history: History | None  # An entry of a single token needs none.
    entries: Entries
    pooling: Pooling

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.pooling.place_logits, self.pooling.norm)


@dataclass(frozen=True)
class Choose(Mapped):
    """Gives the numbers of each row's best entries, as int32, and nothing for a row that has too few to choose from.

    `x` has the queries. An entry scores the sum over the heads of weight * relu(query . entry).
    """

    head_weights: Rows | None
    entries: Entries

    @property
    def reads(self) -> tuple[Rows, ...]:
        return _present(self.x, self.head_weights)


@dataclass(frozen=True)
class Convolve(Mapped):
    """The SiLU of a causal convolution of each channel over time, whose taps are `dilation` tokens apart."""

    history: History
    filter: Vector  # Its shape is [tap][value], with the oldest tap first.
    taps: int
    dilation: int

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.filter,)


@dataclass(frozen=True)
class LookUpNGrams(Operation):
    """Joins a row of the table for each head. It also writes each row's token, for the history."""

    tokens: Rows
    out: Rows
    history: History
    table: MappedTable
    hashes: NGramHashes

    @property
    def reads(self) -> tuple[Rows, ...]:
        return ()

    @property
    def writes(self) -> tuple[Rows, ...]:
        return (self.tokens, self.out)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.table,)


@dataclass(frozen=True)
class MergeStreams(Mapped):
    """Sums the residual streams, each times the sigmoid of its gates. Without gates, this is their mean.

    Either each value has a gate, or the gates begin with one for each stream, whose sigmoid gains `epsilon`.
    """

    gates: Rows | None
    epsilon: float

    @property
    def reads(self) -> tuple[Rows, ...]:
        return _present(self.x, self.gates)


@dataclass(frozen=True)
class UpdateStreams(InPlace):
    """Adds 2 * sigmoid(gate) * addend to each stream.

    With `iterations`, a square of logits follows those gates. Sinkhorn's method turns that square into a matrix, which
    mixes the streams first.
    """

    addend: Rows
    gates: Rows
    gates_at: int
    iterations: int
    epsilon: float

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x, self.addend, self.gates)


@dataclass(frozen=True)
class MatchStreams(Mapped):
    """Gives each stream the values, times sigmoid(sign(d) * sqrt(|d|)), where d is stream . key / sqrt(size)."""

    keys: Rows
    values: Rows

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x, self.keys, self.values)


@dataclass(frozen=True)
class Reweigh(InPlace):
    """Scales each head of attention to a part of the context by that part's share of the whole softmax."""

    log_sums: Rows
    all_log_sums: tuple[Rows, ...]

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x, *self.all_log_sums)


@dataclass(frozen=True)
class Recur(Mapped):
    """A recurrent layer, with its states. A row of `x` is queries, keys, values, alphas and betas."""

    recurrence: Recurrence
    cache: str

    @property
    def weights(self) -> tuple[Weight, ...]:
        recurrence = self.recurrence
        return _present(recurrence.filter, recurrence.rates, recurrence.offsets, recurrence.bias, recurrence.skips)


@dataclass(frozen=True)
class Route(Mapped):
    """Turns a router's logits into each row's experts and their weights."""

    routing: Routing
    preferences: Vector | None  # These are added for choosing the experts, but not to their weights.
    counted_layer: int | None  # The choices are counted under this layer's number.
    given: Rows | None  # If these are set, they have each row's experts as floats, and the logits only weigh those.

    @property
    def reads(self) -> tuple[Rows, ...]:
        return _present(self.x, self.given)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return _present(self.preferences)


@dataclass(frozen=True)
class ScaleRoutes(InPlace):
    """Multiplies each route's weight by its expert's factor."""

    factors: Vector

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.factors,)


@dataclass(frozen=True)
class Experts(Mapped):
    """Gives the weighted sum of each row's experts, as far as the slices hold them."""

    routes: Rows | None  # Without routes, every row meets the first expert.
    experts: ExpertWeights
    activation: Activation
    label: str  # Profiles show the operation under this name.
    streamed: bool
    cached: tuple[int, ...]  # `Shard` explains this and `streamed`.

    @property
    def top_k(self) -> int:
        return self.routes.width // ROUTE_FLOATS if self.routes else 1

    @property
    def reads(self) -> tuple[Rows, ...]:
        return _present(self.x, self.routes)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.experts,)


@dataclass(frozen=True)
class Add(InPlace):
    """x += scale * addend"""

    addend: Rows
    scale: float

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x, self.addend)


@dataclass(frozen=True)
class Sum(Operation):
    """Adds the terms in their order, and changes none of them."""

    terms: tuple[Rows, ...]
    out: Rows

    @property
    def reads(self) -> tuple[Rows, ...]:
        return self.terms

    @property
    def writes(self) -> tuple[Rows, ...]:
        return (self.out,)


@dataclass(frozen=True)
class Scale(InPlace):
    """Multiplies `x` by the first value of a tensor."""

    factor: Vector
    is_by_row: bool = False  # A canvas's rows take the second value.

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.factor,)


@dataclass(frozen=True)
class SoftCap(InPlace):
    """x = limit * tanh(x / limit)"""

    limit: float


@dataclass(frozen=True)
class Gate(InPlace):
    """Multiplies `x` by the sigmoid of `by`, or by its SiLU. If `by` is narrower, it has a value for each head."""

    by: Rows
    is_silu: bool

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x, self.by)


@dataclass(frozen=True)
class Splice(Mapped):
    """Both rows are so many heads. From each head of `x`, `size` values go to the same head of `out`."""

    heads: int
    size: int
    x_at: int
    out_at: int


@dataclass(frozen=True)
class KeepOutputs(Mapped):
    """Copies just the rows that need logits."""


@dataclass(frozen=True)
class KeepStates(Stores):
    """Stores each row as its position's hidden state, in pages that all the workers of a host share."""


@dataclass(frozen=True)
class RecallStates(Fetches):
    """Gives each row the hidden state of the position before it."""


@dataclass(frozen=True)
class Gelu(InPlace):
    """x = gelu(x), with the GELU that is approximated by tanh"""


@dataclass(frozen=True)
class InsertGiven(Operation):
    """Gives each row of a picture or a canvas the values that come with the step, from value `at` on.

    With `keeps_text`, other rows stay as they are. Otherwise they become zeros.
    """

    x: Rows
    at: int
    keeps_text: bool

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x,) if self.keeps_text else ()

    @property
    def writes(self) -> tuple[Rows, ...]:
        return (self.x,)


@dataclass(frozen=True)
class CopyGivenRows(InPlace):
    """The rows of a picture or a canvas become those of `source`."""

    source: Rows

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x, self.source)


@dataclass(frozen=True)
class ReturnStates(Stores):
    """Leaves the rows that the output layer has read where the step's result can take them."""


@dataclass(frozen=True)
class Sample(Operation):
    """Samples or scores each row, as the step asks."""

    logits: Rows
    scale: float
    probability_scale: float = 0  # Above 0, a canvas's logits become their probabilities, times this.

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.logits,)

    @property
    def writes(self) -> tuple[Rows, ...]:
        return (self.logits,) if self.probability_scale else ()


@dataclass(frozen=True)
class Send(Operation):
    """Starts other workers on the same inputs. A transport records this, and not a backend."""

    callees: tuple[Callee, ...]
    inputs: tuple[Rows, ...]

    @property
    def reads(self) -> tuple[Rows, ...]:
        return self.inputs

    @property
    def writes(self) -> tuple[Rows, ...]:
        return ()


@dataclass(frozen=True)
class Receive(Operation):
    """Waits for one of the callees of a `Send`."""

    callee: Callee
    out: Rows | None  # A replica returns nothing, and neither does the stage that samples.

    @property
    def reads(self) -> tuple[Rows, ...]:
        return ()

    @property
    def writes(self) -> tuple[Rows, ...]:
        return _present(self.out)


@dataclass(frozen=True)
class Exchange(Operation):
    """Shows this worker's partial result to the rest of a stage's team, and waits for theirs.

    The partial results lie in shared memory. They must be read before the next exchange, and must not be changed.
    """

    stage: Stage
    number: int  # This counts the stage's exchanges.
    peers: tuple[int, ...]
    partials: tuple[tuple[int, Rows], ...]  # Each comes with its worker. A worker without a shard is left out.

    @property
    def reads(self) -> tuple[Rows, ...]:
        return ()

    @property
    def writes(self) -> tuple[Rows, ...]:
        return tuple(rows for _, rows in self.partials)

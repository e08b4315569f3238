"""The operations of a graph. Each says which rows it reads and writes, and which weights it needs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from numoe.graph.parameters import Activation, Attention, Recurrence, Routing
from numoe.graph.rows import ROUTE_FLOATS, Rows
from numoe.graph.weights import ExpertWeights, Matrix, Vector, Weight
from numoe.plan import Callee, Stage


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
class Embed(Operation):
    """Gives a row for each of the step's tokens. A token outside the table's columns gets zeros."""

    out: Rows
    table: Matrix
    scale: float

    @property
    def reads(self) -> tuple[Rows, ...]:
        return ()

    @property
    def writes(self) -> tuple[Rows, ...]:
        return (self.out,)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.table,)


@dataclass(frozen=True)
class Norm(Mapped):
    """RMS norm. A weight that is shorter than a row is for one head, and each head is normed by itself."""

    weight: Vector
    epsilon: float

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.weight,)


@dataclass(frozen=True)
class UnitNorm(Mapped):
    """RMS norm without a weight, on each `size` consecutive values."""

    size: int
    epsilon: float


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

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.attention.head_size

    @property
    def reads(self) -> tuple[Rows, ...]:
        if self.values is None:
            return (self.queries, self.keys)
        return (self.queries, self.keys, self.values)

    @property
    def writes(self) -> tuple[Rows, ...]:
        if self.log_sums is None:
            return (self.queries, self.keys, self.out)
        return (self.queries, self.keys, self.out, self.log_sums)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.attention.sinks,) if self.attention.sinks else ()


@dataclass(frozen=True)
class Reweigh(InPlace):
    """Scales each head of attention to a part of the context by that part's share of the whole softmax."""

    log_sums: Rows
    all_log_sums: tuple[Rows, ...]

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x, *self.all_log_sums)


@dataclass(frozen=True)
class DeltaNet(Mapped):
    """A gated delta-net, with its recurrent states. A row of `x` is queries, keys, values, alphas and betas."""

    recurrence: Recurrence
    cache: str

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.recurrence.filter, self.recurrence.rates, self.recurrence.offsets)


@dataclass(frozen=True)
class Route(Mapped):
    """Turns a router's logits into each row's experts and their weights."""

    routing: Routing
    preferences: Vector | None  # These are added for choosing the experts, but not to their weights.
    counted_layer: int | None  # The choices are counted under this layer's number.

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.preferences,) if self.preferences else ()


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

    @property
    def top_k(self) -> int:
        return self.routes.width // ROUTE_FLOATS if self.routes else 1

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x, self.routes) if self.routes else (self.x,)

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
    """Multiplies `x` by the one value of a tensor."""

    factor: Vector

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (self.factor,)


@dataclass(frozen=True)
class SoftCap(InPlace):
    """x = limit * tanh(x / limit)"""

    limit: float


@dataclass(frozen=True)
class Gate(InPlace):
    """Multiplies `x` by the sigmoid of `by`, or by its SiLU."""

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
class Sample(Operation):
    """Samples or scores each row, as the step asks."""

    logits: Rows
    scale: float

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.logits,)

    @property
    def writes(self) -> tuple[Rows, ...]:
        return ()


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
        return (self.out,) if self.out else ()


@dataclass(frozen=True)
class Exchange(Operation):
    """Shows this worker's partial result to the rest of a stage's team, and waits for theirs.

    The partial results lie in shared memory. They must be read before the next exchange, and must not be changed.
    """

    stage: Stage
    number: int  # This counts the stage's exchanges.
    peers: tuple[int, ...]
    partials: tuple[tuple[int, Rows], ...]  # Each goes with its worker. A worker without a shard has none.

    @property
    def reads(self) -> tuple[Rows, ...]:
        return ()

    @property
    def writes(self) -> tuple[Rows, ...]:
        return tuple(rows for _, rows in self.partials)

"""What a model is written against.

A backend records these calls once and replays them for every step. `R` is its handle for rows, of
which a model knows nothing, not even how many there are. Naming a weight is what gets it loaded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from numoe.checkpoint.config import Clamp, Delta, Rope, Routing
from numoe.checkpoint.weight_types import F16, WeightType
from numoe.plan import Shard

R = TypeVar("R")


@dataclass(frozen=True)
class Vector:
    """A small tensor by its GGUF name, as one row of floats: all of them, or these one after another."""

    name: str
    parts: tuple[range, ...] = ()


@dataclass(frozen=True)
class Matrix:
    """A tensor by its GGUF name, or some of its output columns, or some of its inputs."""

    name: str
    columns: range | None = None
    inputs: range | None = None
    bias: Vector | None = None


@dataclass(frozen=True)
class Experts:
    """Gate, up and down, and their biases if they have any. A plain matrix is one expert's."""

    names: tuple[str, ...]
    biases: tuple[str, ...] = ()
    clamp: Clamp | None = None


@dataclass(frozen=True)
class Attention:
    head_size: int
    rope: Rope
    scale: float
    rope_at: int = 0  # in each head
    window: int = 0
    sinks: Vector | None = None  # for each query head, a score that has no value
    latent_size: int = 0  # If there is one, the values are so much of the start of each key.


@dataclass(frozen=True)
class Recurrence:
    """A head's state decays by exp(rate * softplus(alpha + offset)) at each token."""

    delta: Delta
    filter: Vector  # [tap][value], the oldest tap first
    rates: Vector
    offsets: Vector


@dataclass(frozen=True)
class Room:
    """For what sequences leave behind."""

    pages: int
    slots: int = 0
    key_type: WeightType = F16
    value_type: WeightType = F16
    is_precise: bool = False  # No weight is quantised, so a coarser attention would be the model's largest error.


class Backend(Protocol[R]):
    def embed(self, table: Matrix, scale: float) -> R:
        """A row for each of the step's tokens. Those outside the table's columns get zeros."""

    def norm(self, x: R, weight: str, epsilon: float) -> R:
        """RMS norm. A weight that is shorter than a row norms each run of its length: each head."""

    def project(self, x: R, *matrices: Matrix) -> list[R]:
        """If a row is several times a matrix's depth, each run of that length meets its own part of the columns."""

    def attend(self, queries: R, keys: R, values: R | None, attention: Attention, layer: int) -> R:
        """Causal attention, with the layer's KV cache. Uses up the queries and keys."""

    def recur(self, x: R, recurrence: Recurrence, layer: int) -> R:
        """A gated delta-net, with the layer's states. A row is queries, keys, values, alphas and betas."""

    def route(self, x: R, router: Matrix, routing: Routing, layer: int | None, preferences: Vector | None = None) -> R:
        """Each row's experts and their weights. Preferences sway only the choice. A layer's choices are counted."""

    def experts(self, x: R, routes: R | None, experts: Experts, shard: Shard) -> R:
        """The share's part of the SwiGLU experts' weighted sum. With no routes, every row meets the first."""

    def add(self, x: R, addend: R, scale: float) -> R:
        """x + scale * addend. Uses up x."""

    def gate(self, x: R, by: R, is_silu: bool) -> R:
        """x times the sigmoid or the SiLU of `by`. Uses up x."""

    def splice(self, pieces: Sequence[tuple[R, slice]], runs: int = 1) -> R:
        """Every row is so many equal runs. Each run of the result has these parts of the same run of the others."""

    def keep_outputs(self, x: R) -> R:
        """Just the rows that need logits."""

    def pick(self, logits: R, scale: float) -> None:
        """Samples or scores each row, as the step asks."""


def spliced(widths: Sequence[int], parts: Sequence[slice], runs: int) -> tuple[int, list[tuple[int, int, int]]]:
    """A splice's width. And for each piece: its size, and where it starts in a run of its own and of the result."""
    places, size = [], 0
    for width, part in zip(widths, parts, strict=True):
        own = range(width // runs)[part]
        places.append((len(own), own.start, size))
        size += len(own)
    return runs * size, places

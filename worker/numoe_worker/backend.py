"""What a model is written against.

A backend records these calls once and replays them for every step. `R` is its handle for rows, of
which a model knows nothing, not even how many there are. Naming a weight is what gets it loaded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from numoe.plan import Share

R = TypeVar("R")


@dataclass(frozen=True)
class Matrix:
    """A tensor by its GGUF name, or some of its output columns, or some of its inputs."""

    name: str
    columns: range | None = None
    inputs: range | None = None


@dataclass(frozen=True)
class Rope:
    head_size: int
    base: float
    adjacent: bool


class Backend(Protocol[R]):
    def embed(self, table: Matrix, scale: float) -> R:
        """A row for each of the step's tokens. Those outside the table's columns get zeros."""

    def norm(self, x: R, weight: str, epsilon: float) -> R:
        """RMS norm. A weight that is shorter than a row norms each run of its length: each head."""

    def project(self, x: R, *matrices: Matrix) -> list[R]: ...

    def attend(self, queries: R, keys: R, values: R, rope: Rope, scale: float, layer: int) -> R:
        """Causal attention, with the layer's KV cache. Uses up the queries and keys."""

    def route(self, x: R, router: Matrix, top_k: int, normalise: bool, layer: int) -> R:
        """Each row's experts and their softmax weights, which sum to 1 with `normalise`."""

    def experts(self, x: R, routes: R, gate: str, up: str, down: str, share: Share) -> R:
        """The share's part of the routed SwiGLU experts' weighted sum."""

    def add(self, x: R, addend: R, scale: float) -> R:
        """x + scale * addend. Uses up x."""

    def join(self, parts: Sequence[R]) -> R:
        """Their columns side by side. All but the last are a multiple of 32 wide."""

    def keep_outputs(self, x: R) -> R:
        """Just the rows that need logits."""

    def pick(self, logits: R, scale: float) -> None:
        """Samples or scores each row, as the step asks."""

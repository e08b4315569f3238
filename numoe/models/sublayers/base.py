"""Sublayers and modules.

A sublayer runs on its layer's stage. It reads and writes named values, of which the residual stream is one. Its large
weights are in modules, which workers divide into shards.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from numoe.graph.builder import GraphBuilder
from numoe.graph.rows import Rows
from numoe.graph.weights import Matrix, Tensors
from numoe.plan import Shard

RESIDUAL = "residual"  # Only this value passes from one layer to the next.

Shapes = dict[str, tuple[int, ...]]  # These are the shapes of tensors, by their names.


def columns_of(heads: range, size: int, start: int = 0) -> range:
    """Returns the columns of some heads of this size, in a matrix whose first head begins at `start`."""
    return range(start + heads.start * size, start + heads.stop * size)


@dataclass(frozen=True)
class LayerTensors:
    """The tensors of one layer. A sublayer names them without their layer's prefix."""

    tensors: Tensors
    prefix: str

    def name(self, stem: str, ending: str = "weight") -> str:
        return f"{self.prefix}{stem}.{ending}"

    def matrix(self, stem: str, columns: range | None = None, inputs: range | None = None) -> Matrix:
        return Matrix(self.name(stem), columns, inputs)

    def input_granule(self, stem: str) -> int:
        return self.tensors[self.name(stem)].input_granule

    def with_full_names(self, shapes: Shapes) -> Shapes:
        return {self.prefix + name: shape for name, shape in shapes.items()}


class Division(NamedTuple):
    """How a module can be cut into shards."""

    size: int  # It has this many heads, columns or tokens.
    granule: int  # A cut must be at a multiple of this.
    experts: int = 1  # It has this many experts, each of which is cut by itself.


@dataclass(frozen=True)
class Module(ABC):
    """The part of a sublayer that workers divide. A layer has at most one module of each kind."""

    kind: ClassVar[str]
    cache: ClassVar[Literal["pages", "states"] | None] = None  # This is what it keeps of each sequence.

    hidden: int

    @abstractmethod
    def shapes(self) -> Shapes: ...

    @abstractmethod
    def division(self, tensors: LayerTensors) -> Division: ...

    @abstractmethod
    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        """Returns the shard's partial result. Other shards read the same inputs, so it must not change them."""

    @property
    def can_divide_context(self) -> bool:
        """Says whether several shards may hold the same heads, each for a part of the context."""
        return False

    def global_shapes(self) -> Shapes:
        """Returns the tensors outside its block that it needs, by their full names."""
        return {}

    def result_width(self, shard: Shard) -> int:
        return self.hidden

    def check(self, where: Path) -> None:  # noqa: B027
        """Raises an InputError if the sizes do not fit one another, or the kernels."""


# It takes a layer's number, modules and their inputs, and returns a partial result for each worker that has shards.
RunModules = Callable[[int, Sequence[Module], Sequence[Rows]], list[Rows]]


@dataclass(frozen=True)
class Layer:
    """What a sublayer builds with."""

    number: int
    graph: GraphBuilder
    tensors: LayerTensors
    run_modules: RunModules
    values: dict[str, Rows]

    def run(self, modules: Sequence[Module], *inputs: Rows) -> list[Rows]:
        """Runs modules side by side on the same inputs, wherever their shards are. Returns the partial results."""
        return self.run_modules(self.number, modules, inputs)


@dataclass(frozen=True)
class RmsNorm:
    stem: str
    hidden: int
    epsilon: float

    def shapes(self) -> Shapes:
        return {f"{self.stem}.weight": (self.hidden,)}

    def build(self, layer: Layer, x: Rows) -> Rows:
        return layer.graph.norm(x, layer.tensors.name(self.stem), self.epsilon)


class Sublayer(ABC):
    @property
    @abstractmethod
    def modules(self) -> tuple[Module, ...]: ...

    @abstractmethod
    def shapes(self) -> Shapes:
        """Returns the tensors that it reads itself, without those of its modules."""

    @abstractmethod
    def build(self, layer: Layer) -> None:
        """Adds its operations to the layer's graph, and updates the layer's values."""

    @property
    def has_cache(self) -> bool:
        return any(module.cache for module in self.modules)

    def check(self, where: Path) -> None:
        for module in self.modules:
            module.check(where)

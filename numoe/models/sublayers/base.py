"""Sublayers, and the parts that they are made of.

A sublayer runs on its layer's stage. It reads and writes named values, of which the residual stream is one. Most
sublayers add a branch's result to that stream. The large weights are in modules, which workers divide into shards.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from numoe.graph.builder import GraphBuilder
from numoe.graph.rows import Rows
from numoe.graph.weights import Matrix, Tensors, Vector
from numoe.plan import Shard

RESIDUAL = "residual"  # This value passes from each layer to the next. Others do only if a later layer takes them.

CacheKind = Literal["pages", "states"]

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

    def filter(self, stem: str, channels: Sequence[range]) -> Vector:
        """A file has a convolution's filter as [channel][tap], and operations take it as [tap][channel]."""
        taps = self.tensors[self.name(stem)].shape[-1]
        slices = []
        for tap in range(taps):
            slices += [range(some.start * taps + tap, some.stop * taps, taps) for some in channels]
        return Vector(self.name(stem), tuple(slices))

    def input_granule(self, stem: str) -> int:
        return self.tensors[self.name(stem)].input_granule

    def with_full_names(self, shapes: Shapes) -> Shapes:
        return {self.prefix + name: shape for name, shape in shapes.items()}


class Division(NamedTuple):
    """How a module can be cut into shards."""

    size: int  # It has this many heads, columns or tokens.
    granule: int  # A cut must be at a multiple of this.
    experts: int = 1  # It has this many experts, each of which is cut by itself.


# It takes a layer's number, modules and their inputs, and returns a partial result for each worker that has shards.
RunModules = Callable[[int, Sequence["Module"], Sequence[Rows]], list[Rows]]


@dataclass(frozen=True)
class Layer:
    """What a sublayer builds with."""

    number: int
    graph: GraphBuilder
    tensors: LayerTensors
    run_modules: RunModules
    values: dict[str, Rows]

    def run(self, modules: Sequence["Module"], *inputs: Rows) -> list[Rows]:
        """Runs modules side by side on the same inputs, wherever their shards are. Returns the partial results."""
        return self.run_modules(self.number, modules, inputs)

    def project(self, x: Rows, *stems: str) -> tuple[Rows, ...]:
        """Multiplies by whole matrices that the stage holds."""
        return self.graph.project(x, *map(self.tensors.matrix, stems))


@dataclass(frozen=True)
class Part:
    """A sublayer, or a piece of one. Each method speaks of this part alone, and not of the parts in its fields."""

    def walk(self) -> Iterator["Part"]:
        """Yields the part, and then all those within it, in the order of the fields."""
        yield self
        for field in fields(self):
            content = getattr(self, field.name)
            candidates = content if isinstance(content, tuple) else (content,)
            for each in candidates:
                if isinstance(each, Part):
                    yield from each.walk()

    def stage_shapes(self) -> Shapes:
        """Returns the tensors that it reads on its layer's stage."""
        return {}

    def global_shapes(self) -> Shapes:
        """Returns the tensors outside its block that it needs, by their full names."""
        return {}

    def cache(self) -> CacheKind | None:
        """Returns what it keeps of each sequence. A part that has states may have pages as well."""
        return None

    def takes(self) -> dict[str, int]:
        """Returns the values that it takes from earlier layers, with their widths."""
        return {}

    def gives(self) -> tuple[str, ...]:
        """Returns the values that it makes for later layers."""
        return ()

    def check(self, where: Path) -> None:
        """Raises an InputError if the sizes do not fit one another, or the kernels."""


class Sublayer(Part, ABC):
    @abstractmethod
    def build(self, layer: Layer) -> None:
        """Adds its operations to the layer's graph, and updates the layer's values."""


class Branch(Part, ABC):
    """What a sublayer computes from its input, such as attention or a mixture of experts."""

    @abstractmethod
    def run(self, layer: Layer, x: Rows) -> list[Rows]:
        """Returns partial results, whose sum is the branch's result."""


class Reader(Part, ABC):
    """Makes the input of a branch, or of the output layer, from the residual stream."""

    @abstractmethod
    def build(self, layer: Layer, x: Rows) -> Rows: ...


@dataclass(frozen=True)
class Module(Branch):
    """The part of a sublayer that workers divide. A layer has at most one module of each kind."""

    kind: ClassVar[str]

    hidden: int

    @abstractmethod
    def shapes(self) -> Shapes: ...

    @abstractmethod
    def division(self, tensors: LayerTensors) -> Division: ...

    @abstractmethod
    def build(self, graph: GraphBuilder, tensors: LayerTensors, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        """Returns the shard's partial result. Other shards read the same inputs, so it must not change them."""

    def run(self, layer: Layer, x: Rows) -> list[Rows]:
        return layer.run((self,), x)

    @property
    def can_divide_context(self) -> bool:
        """Says whether several shards may hold the same heads, each for a part of the context."""
        return False

    def result_width(self, shard: Shard) -> int:
        return self.hidden


@dataclass(frozen=True)
class RmsNorm(Reader):
    stem: str
    hidden: int
    epsilon: float

    def stage_shapes(self) -> Shapes:
        return {f"{self.stem}.weight": (self.hidden,)}

    def build(self, layer: Layer, x: Rows) -> Rows:
        return layer.graph.norm(x, layer.tensors.name(self.stem), self.epsilon)

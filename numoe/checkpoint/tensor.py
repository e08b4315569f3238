"""Tensors as files hold them, and the checkpoint that they make up. These values hold no weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from numoe.checkpoint.stamps import Stamp
from numoe.checkpoint.weight_types import FLOATS, WeightType

MAX_TENSOR_MATRICES = 4096


class Extent(NamedTuple):
    """Where one matrix starts."""

    path: Path
    offset: int


@dataclass(frozen=True)
class Recipe:
    """Makes a tensor that no file has in the form that is needed."""

    sources: tuple["Tensor", ...]
    make: Callable[[int, range], Any]  # It takes a matrix's index and some of its columns, and returns a numpy array.


@dataclass(frozen=True)
class Tensor:
    """A vector, a matrix of [columns, depth], or one such matrix for each expert."""

    shape: tuple[int, ...]
    type: WeightType  # This is its type in the file, or as its recipe makes it.
    held_as: WeightType  # This is its type in a worker.
    extents: tuple[Extent, ...]  # Each matrix has an extent, unless the tensor has a recipe.
    recipe: Recipe | None = None

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], kind: WeightType, start: Extent) -> Self:
        if len(shape) == 3 and (shape[1] == 1 or shape[0] > MAX_TENSOR_MATRICES):
            shape = (shape[0] * shape[1], shape[2])  # This is not a stack of experts, but a convolution's filters, say.
        matrix_bytes = kind.bytes_for(math.prod(shape[-2:]))
        count = shape[0] if len(shape) == 3 else 1
        extents = tuple(Extent(start.path, start.offset + index * matrix_bytes) for index in range(count))
        return cls(shape, kind, kind, extents)

    @property
    def matrices(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    @property
    def columns(self) -> int:
        """The columns of each matrix. A vector is one column."""
        return self.shape[-2] if len(self.shape) > 1 else 1

    @property
    def held_bytes(self) -> int:
        return self.held_as.bytes_for(math.prod(self.shape))

    @property
    def file_bytes(self) -> int:
        return self.type.bytes_for(math.prod(self.shape))

    @property
    def column_bytes(self) -> int:
        return self.type.bytes_for(self.shape[-1])

    @property
    def is_mappable(self) -> bool:
        return self.type == self.held_as and not self.recipe

    @property
    def needs_decoding(self) -> bool:
        """The kernels convert only floats, so another type that changes goes through float32."""
        return self.type != self.held_as and self.type not in FLOATS

    @property
    def needs_numpy(self) -> bool:
        return self.needs_decoding or bool(self.recipe)

    @property
    def input_granule(self) -> int:
        """A matrix's inputs can be cut at multiples of this, which keeps its quantisation blocks whole."""
        return max(32, self.type.block_weights)

    def stored_columns(self, columns: range) -> Self:
        """Returns some consecutive columns of each matrix of a stored tensor. A vector's values count as columns."""
        if len(self.shape) == 1:
            shape: tuple[int, ...] = (len(columns),)
            skipped_bytes = self.type.bytes_for(columns.start)
        else:
            shape = (*self.shape[:-2], len(columns), self.shape[-1])
            skipped_bytes = columns.start * self.column_bytes
        extents = tuple(Extent(extent.path, extent.offset + skipped_bytes) for extent in self.extents)
        return replace(self, shape=shape, extents=extents)

    def as_matrix(self) -> Self:
        """A recipe makes only its own shape, so a tensor that has a recipe stays as it is."""
        if self.recipe:
            return self
        return replace(self, shape=(math.prod(self.shape[:-1]), self.shape[-1]), extents=self.extents[:1])

    def as_vector(self) -> Self:
        if self.recipe or self.type.block_weights > 1:
            return self
        return replace(self, shape=(math.prod(self.shape),), extents=self.extents[:1])

    def stored(self) -> Iterator["Tensor"]:
        """Yields the tensors in files that this one is read from."""
        if self.recipe is None:
            yield self
            return
        for source in self.recipe.sources:
            yield from source.stored()


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: Mapping[str, Tensor]  # They go by GGUF's names, whichever format they came in.
    skipped: Mapping[str, Tensor] = field(default_factory=dict)  # Generating text does not need these.
    stamps: tuple[Stamp, ...] = ()  # These describe its files as they were when it was opened.

"""What a checkpoint is once it has been read, whichever format it came in."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from numoe.checkpoint.config import Config
from numoe.checkpoint.stamps import Stamp
from numoe.checkpoint.weight_types import WeightType

MOST_MATRICES = 4096  # in one tensor


class Extent(NamedTuple):
    path: Path
    offset: int


@dataclass(frozen=True)
class Recipe:
    """For a tensor that no file has as it is needed. `make` gives some columns of one matrix, as a numpy array."""

    sources: tuple["Tensor", ...]
    make: Callable[[int, range], Any]


@dataclass(frozen=True)
class Tensor:
    """A vector, a matrix of [columns, depth], or one such matrix for each expert."""

    shape: tuple[int, ...]
    type: WeightType  # in the file, or as its recipe makes it
    held_as: WeightType  # in a worker
    extents: tuple[Extent, ...]  # one for each matrix, or none with a recipe
    recipe: Recipe | None = None

    @property
    def matrices(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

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

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], kind: WeightType, start: Extent) -> Self:
        if len(shape) == 3 and (shape[1] == 1 or shape[0] > MOST_MATRICES):  # A convolution's, say.
            shape = (shape[0] * shape[1], shape[2])
        size = kind.bytes_for(math.prod(shape[-2:]))
        count = shape[0] if len(shape) == 3 else 1
        return cls(shape, kind, kind, tuple(Extent(start.path, start.offset + i * size) for i in range(count)))

    def halves(self) -> tuple[Self, Self]:
        """Gate and up, from a stored tensor that has each expert's gate columns and then its up columns."""
        shape = (*self.shape[:-2], self.shape[-2] // 2, self.shape[-1])
        size = self.type.bytes_for(math.prod(shape[-2:]))
        later = tuple(Extent(extent.path, extent.offset + size) for extent in self.extents)
        return replace(self, shape=shape), replace(self, shape=shape, extents=later)

    def as_matrix(self) -> Self:
        """A recipe makes only its own shape, which then stays."""
        if self.recipe:
            return self
        return replace(self, shape=(math.prod(self.shape[:-1]), self.shape[-1]), extents=self.extents[:1])

    def stored(self) -> Iterator["Tensor"]:
        """Itself, or what it is made of."""
        for source in self.recipe.sources if self.recipe else ():
            yield from source.stored()
        if not self.recipe:
            yield self


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    tensors: Mapping[str, Tensor]  # by GGUF's names
    skipped: Mapping[str, Tensor] = field(default_factory=dict)
    stamps: tuple[Stamp, ...] = ()  # of its files, when it was opened

    def granule(self, name: str) -> int:
        """A matrix's depth can be cut at multiples of this."""
        return max(32, self.tensors[name].type.block_weights)

    def unrouted(self, layer: int, part: str) -> str:
        """The name of the gate, up or down of a dense block, or of a block's shared expert."""
        return f"blk.{layer}.ffn_{part}{'_shexp' * (layer not in self.config.dense)}.weight"

    def head_granule(self, layer: int) -> int:
        """A block's head groups can be cut at multiples of this. The output projection is cut with them."""
        c, groups = self.config, self.config.head_groups(layer)
        name = f"blk.{layer}.{'ssm_out' if layer in c.recurrent else 'attn_output'}.weight"
        granule, inputs = self.granule(name), self.tensors[name].shape[-1] // groups
        if c.delta and c.delta.is_tiled and layer in c.recurrent:
            inputs = c.delta.head_size
            if groups * inputs % granule:
                return groups
        return groups if c.norms_across_heads else granule // math.gcd(granule, inputs)

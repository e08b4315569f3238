"""What a checkpoint is once it has been read, whichever format it came in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from numoe.checkpoint.weight_types import WeightType


@dataclass(frozen=True)
class Config:
    architecture: str  # GGUF's name for it
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int
    top_k: int
    expert_width: int
    vocabulary: int
    context_length: int
    norm_epsilon: float
    rope_base: float
    adjacent_rope: bool  # Q and K are stored with rotary pairs side by side, not as two halves.
    normalise_routes: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_divisor: float


@dataclass(frozen=True)
class Extent:
    path: Path
    offset: int


@dataclass(frozen=True)
class Tensor:
    """A vector, a matrix of [columns, depth], or one such matrix for each expert."""

    shape: tuple[int, ...]
    type: WeightType  # in the file
    held_as: WeightType  # in a worker
    extents: tuple[Extent, ...]  # one for each matrix

    @property
    def held_bytes(self) -> int:
        return self.held_as.bytes_for(math.prod(self.shape))

    @property
    def file_bytes(self) -> int:
        return self.type.bytes_for(math.prod(self.shape))

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], kind: WeightType, start: Extent) -> Self:
        size = kind.bytes_for(math.prod(shape[-2:]))
        count = shape[0] if len(shape) == 3 else 1
        return cls(shape, kind, kind, tuple(Extent(start.path, start.offset + i * size) for i in range(count)))

    def halves(self) -> tuple[Self, Self]:
        """Gate and up, from a tensor that has each expert's gate columns and then its up columns."""
        shape = (*self.shape[:-2], self.shape[-2] // 2, self.shape[-1])
        size = self.type.bytes_for(math.prod(shape[-2:]))
        later = tuple(Extent(extent.path, extent.offset + size) for extent in self.extents)
        return replace(self, shape=shape), replace(self, shape=shape, extents=later)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    tensors: Mapping[str, Tensor]  # by GGUF's names

    def granule(self, name: str) -> int:
        """A matrix's depth can be cut at multiples of this."""
        return max(32, self.tensors[name].type.block_weights)

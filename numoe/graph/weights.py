"""The slices of tensors that operations read. Tensors go by their GGUF names. A worker loads only what is named."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from numoe.checkpoint.tensor import Tensor

Tensors = Mapping[str, Tensor]

NGRAM_TABLE = "per_layer_token_embd"  # Tensors whose names begin with this are mapped, and never converted.


@dataclass(frozen=True)
class Vector:
    """A small tensor as one row of floats. With `slices`, it is just those values, one slice after another."""

    name: str
    slices: tuple[range, ...] = ()

    def size(self, tensors: Tensors) -> int:
        if self.slices:
            return sum(map(len, self.slices))
        return math.prod(tensors[self.name].shape)

    def counts(self, tensors: Tensors) -> dict[str, int]:
        """Returns how many weights this has of each tensor."""
        return {self.name: self.size(tensors)}


@dataclass(frozen=True)
class Matrix:
    """A matrix, or some of its output columns, or some of its inputs."""

    name: str
    columns: range | None = None
    inputs: range | None = None
    bias: Vector | None = None

    def shape(self, tensors: Tensors) -> tuple[int, int]:
        """Returns the number of columns, and the number of inputs."""
        all_columns, all_inputs = tensors[self.name].shape[-2:]
        columns = len(self.columns) if self.columns else all_columns
        inputs = len(self.inputs) if self.inputs else all_inputs
        return columns, inputs

    def counts(self, tensors: Tensors) -> dict[str, int]:
        counts = {self.name: math.prod(self.shape(tensors))}
        if self.bias:
            counts.update(self.bias.counts(tensors))
        return counts


@dataclass(frozen=True)
class ExpertWeights:
    """The gate, up and down matrices of some experts. A dense feed-forward network is a single expert."""

    names: tuple[str, ...]  # These name gate, up and down. Some activations have no gate.
    slices: tuple[range, ...]  # For each expert, these are its columns of gate and up, which are its inputs of down.
    biases: tuple[str, ...] = ()  # The slice that starts an expert also adds the bias of down.

    def counts(self, tensors: Tensors) -> dict[str, int]:
        columns = sum(map(len, self.slices))
        hidden = tensors[self.names[0]].shape[-1]
        counts = dict.fromkeys(self.names, columns * hidden)
        if self.biases:
            gate_bias, up_bias, down_bias = self.biases
            first_slices = sum(0 in each for each in self.slices)
            counts.update({gate_bias: columns, up_bias: columns, down_bias: first_slices * hidden})
        return counts


@dataclass(frozen=True)
class MappedTable:
    """A table that is too large to load, and is read from its file a few rows at a time. It takes no memory."""

    names: tuple[str, ...]  # Its rows are those of these matrices, one after another.

    def counts(self, tensors: Tensors) -> dict[str, int]:
        return {}


Weight = Vector | Matrix | ExpertWeights | MappedTable

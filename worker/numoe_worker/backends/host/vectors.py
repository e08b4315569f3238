"""Reads a checkpoint's small tensors as float32."""

from array import array
from dataclasses import replace
from functools import lru_cache

from numoe.checkpoint.contents import all_floats
from numoe.checkpoint.tensor import Checkpoint
from numoe.errors import InputError
from numoe.graph.parameters import Rope
from numoe.graph.weights import Vector


class VectorReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        # The biases of experts are read slice by slice, from three tensors in turn.
        self._read_whole = lru_cache(maxsize=4)(lambda name: all_floats(checkpoint.tensors[name]))

    def read(self, vector: Vector) -> "array[float]":
        whole = self._read_whole(vector.name)
        if not vector.slices:
            return whole
        values = array("f")
        for each in vector.slices:
            values += whole[each.start : each.stop : each.step]
        return values

    def divided(self, rope: Rope) -> Rope:
        """Returns the rope with its divisors applied to its frequencies."""
        if rope.divisors is None:
            return rope
        divisors = self._read_whole(rope.divisors)
        if not all(divisor > 1e-9 for divisor in divisors):
            raise InputError(f"{self._checkpoint.path}: {rope.divisors} holds a number that is not positive.")
        frequencies = [frequency / divisor for frequency, divisor in zip(rope.frequencies, divisors, strict=True)]
        return replace(rope, frequencies=tuple(frequencies), divisors=None)

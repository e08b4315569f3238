"""A kernel's launch, and what the launches of several operations have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from numoe.limits import divide_up
from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu.cuda.kernels import attention, history
from numoe_worker.backends.gpu.device import Scratch, Sizes
from numoe_worker.backends.gpu.ops import Constants
from numoe_worker.backends.gpu.step_table import MAX_ROW_PARTITIONS, Grid, Shape, next_power_of_two

CHUNK = 1024  # How many values a program of an elementwise kernel takes.
TILE_SIZE = 64  # The columns and the depth of a matrix-matrix tile, and the most tokens in a tile of keys.
MIN_DOT_SIZE = 16  # Tensor cores need at least this much in each dimension.
_RING_CHUNK = 256  # How many values of each of a ring's rows a program takes.
_RING_TOKENS = 16
_ATTENTION_TILE_VALUES = 64 * 128  # A tile of queries or keys must fit the shared memory.


@dataclass(frozen=True)
class Launch:
    kernel: Any
    tensors: tuple[torch.Tensor, ...]
    known_constants: Constants  # These may be more than the kernel takes.
    grid: Callable[[Shape], Grid]
    warps: int = 4

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": 2}

    @property
    def constants(self) -> Constants:
        names = self.kernel.arg_names[len(self.tensors) :]
        return {name: self.known_constants[name] for name in names}


class LaunchMaker:
    def __init__(self, sizes: Sizes, scratch: Scratch) -> None:
        self._sizes = sizes
        self._scratch = scratch
        self._step = ints(sizes.table)

    def _optional_floats(self, memory: ops.Memory | None) -> torch.Tensor:
        """A kernel needs a pointer even for what it will not read, so the step table stands in for None."""
        return floats(self._sizes.table if memory is None else memory)

    def _remember(self, x: ops.DeviceRows, slots: ops.Memory, ring_rows: int, slot_floats: int) -> Launch:
        constants = {"STRIDE": x.stride, "SLOT_FLOATS": slot_floats, "RING_ROWS": ring_rows}
        return Launch(
            history.remember,
            (self._step, floats(slots), floats(x.memory)),
            {**constants, "TOKENS": _RING_TOKENS, "CHUNK": _RING_CHUNK},
            lambda shape: (divide_up(x.stride, _RING_CHUNK), shape.sequences, divide_up(ring_rows, _RING_TOKENS)),
        )

    def _partials(self, heads: int, value_size: int) -> torch.Tensor:
        count = max(self._sizes.step_rows, MAX_ROW_PARTITIONS) * heads
        return floats(self._scratch.get("attention", 4 * count * (value_size + 2)))

    def _merge(
        self, partials: torch.Tensor, out: ops.DeviceRows, sinks: ops.Memory, constants: Constants, heads: int, dim: int
    ) -> Launch:
        heads_per_program = max(1, CHUNK // dim)
        return Launch(
            attention.merge,
            (self._step, partials, floats(out.memory), self._optional_floats(sinks)),
            {**constants, "DIM": dim, "TILE_HEADS": heads_per_program},
            flat_grid(out, heads, heads_per_program),
        )


def floats(memory: torch.Tensor) -> torch.Tensor:
    return memory.view(torch.float32)


def ints(memory: torch.Tensor) -> torch.Tensor:
    return memory.view(torch.int32)


def flat_grid(over: ops.DeviceRows, items_per_row: int, items_per_program: int) -> Callable[[Shape], Grid]:
    return lambda shape: (divide_up(shape.count(over.only_outputs) * items_per_row, items_per_program),)


def tile_keys(dim: int) -> int:
    return max(MIN_DOT_SIZE, min(TILE_SIZE, _ATTENTION_TILE_VALUES // dim))


def head_lanes(heads: int, dim: int) -> int:
    """Returns the lanes of a program that takes some of one row's query heads."""
    return min(tile_keys(dim), max(MIN_DOT_SIZE, next_power_of_two(heads)))

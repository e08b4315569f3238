"""Keeps copies of recently used experts on a GPU. The CPU workers run whichever experts it lacks.

A swap takes three phases, and no step waits for any of them. At the start of a step, an expert leaves its place. A
thread of its own then copies the newcomer there, from the model's file. At the start of a later step, the newcomer is
marked as being there.
"""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np

from numoe.checkpoint.stamps import check_unchanged
from numoe.checkpoint.tensor import Checkpoint
from numoe.errors import NumoeError
from numoe.graph.weights import Vector
from numoe.plan import WorkerPlan
from numoe_native import ffi
from numoe_worker.backends.gpu.cache_policy import CachePolicy, Swap
from numoe_worker.backends.gpu.device import Device, WeightCopy, filled
from numoe_worker.backends.gpu.ops import Memory, Slab
from numoe_worker.backends.host.cache_table import CacheTable
from numoe_worker.backends.host.loading import TensorSlice, load_slices
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.host.vectors import VectorReader

_MOST_BYTES_AT_ONCE = 32 << 20  # Experts that are on their way are of no use, so few leave at a time.

log = logging.getLogger(__name__)


class CachedLayer(NamedTuple):
    """Where one block's cached experts lie. The keys are the names of its tensors."""

    slabs: dict[str, tuple[Slab, ...]]
    biases: dict[str, Memory]

    @property
    def expert_bytes(self) -> int:
        return sum(slabs[0].columns * slabs[0].column_bytes for slabs in self.slabs.values())


class ExpertCache:
    def __init__(self, device: Device, checkpoint: Checkpoint, table: CacheTable) -> None:
        self.queries = 0
        self.hits = 0
        self.copied_bytes = 0
        self._device = device
        self._checkpoint = checkpoint
        self._routed_rows = np.frombuffer(ffi.buffer(table.routed_rows), np.uint32).reshape(table.shape)
        self._marks = np.frombuffer(ffi.buffer(table.marks), np.uint8).reshape(table.shape)
        self._counted_rows = self._routed_rows.copy()
        self._is_cacheable = np.zeros(table.shape, bool)
        self._places = np.full(table.shape, -1, np.int32)
        self._places_on_device: dict[int, Memory] = {}
        self._layers: dict[int, CachedLayer] = {}
        self._policy: CachePolicy | None = None
        self._copier = ThreadPoolExecutor(1, "expert cache")
        self._copying: Future[None] | None = None
        self._arriving: list[tuple[Swap, int]] = []  # Each swap comes with the place that is being filled.
        self._has_given_up = False

    def add_layer(
        self, layer: int, memory: CachedLayer, cacheable: list[int], held: tuple[int, ...], top_k: int
    ) -> Memory:
        """`memory` will be loaded with the experts of `held`. Returns each expert's place, as the kernels read it."""
        self._layers[layer] = memory
        self._is_cacheable[layer, cacheable] = True
        self._policy = CachePolicy(self._is_cacheable, top_k)
        self._places[layer, held] = range(len(held))
        self._marks[layer] = self._places[layer] >= 0
        self._places_on_device[layer] = filled(self._device, self._places[layer].data)
        return self._places_on_device[layer]

    def start_step(self) -> None:
        if self._policy is None:
            return
        routed_rows = self._routed_rows - self._counted_rows
        self._counted_rows += routed_rows
        self.queries += int(routed_rows[self._is_cacheable].sum())
        self.hits += int(routed_rows[self._places >= 0].sum())
        self._policy.note(routed_rows)
        if self._has_given_up or (self._copying and not self._copying.done()):
            return

        changed_layers = self._take_arrivals()
        if not self._has_given_up:
            changed_layers |= self._start_swaps(self._policy.swaps(self._places >= 0))
        for layer in changed_layers:
            self._marks[layer] = self._places[layer] >= 0
            self._device.write(self._places_on_device[layer], 0, self._places[layer].data.cast("B"))

    def _take_arrivals(self) -> set[int]:
        """Marks the experts that have been copied as present. Returns their layers."""
        copying = self._copying
        self._copying = None
        if copying is None:
            return set()
        try:
            copying.result()
        except (NumoeError, OSError) as error:
            log.warning("numoe: the cache of experts no longer follows the text. %s", error)
            self._has_given_up = True
            return set()
        for swap, place in self._arriving:
            self._places[swap.layer, swap.newcomer] = place
            self.copied_bytes += self._layers[swap.layer].expert_bytes
        return {swap.layer for swap, _ in self._arriving}

    def _start_swaps(self, swaps: list[Swap]) -> set[int]:
        """Starts the first few swaps, and returns their layers."""
        self._arriving = []
        size = 0
        for swap in swaps:
            self._arriving.append((swap, int(self._places[swap.layer, swap.leaver])))
            self._places[swap.layer, swap.leaver] = -1
            size += self._layers[swap.layer].expert_bytes
            if size >= _MOST_BYTES_AT_ONCE:
                break
        if self._arriving:
            self._copying = self._copier.submit(self._copy_newcomers)
        return {swap.layer for swap, _ in self._arriving}

    # These run on the copier's thread.

    def _copy_newcomers(self) -> None:
        for swap, place in self._arriving:
            memory = self._layers[swap.layer]
            for name, slabs in memory.slabs.items():
                self._device.copy_aside(self._matrix_copy(name, swap.newcomer, slabs, place))
            for name, biases in memory.biases.items():
                self._device.copy_aside(self._bias_copy(name, swap.newcomer, biases, place))
        check_unchanged(self._checkpoint.stamps)

    def _matrix_copy(self, name: str, expert: int, slabs: tuple[Slab, ...], place: int) -> WeightCopy:
        """The data is valid until the next call."""
        slab = slabs[place // slabs[0].capacity]
        size = slab.columns * slab.column_bytes
        target = ffi.new("NmMatrix *", (self._staging, slab.type.number, slab.columns, slab.depth, slab.column_bytes))
        tensor = self._checkpoint.tensors[name]
        matrix = TensorSlice(tensor, expert, range(slab.columns), range(slab.depth), target[0], size)
        loaded = sum(load_slices(self._runtime, [matrix]))
        return WeightCopy(slab.memory, (place - slab.first) * size, memoryview(ffi.buffer(self._staging, loaded)))

    def _bias_copy(self, name: str, expert: int, biases: Memory, place: int) -> WeightCopy:
        width = self._checkpoint.tensors[name].shape[1]
        values = VectorReader(self._checkpoint).read(Vector(name, (range(expert * width, (expert + 1) * width),)))
        data = memoryview(values).cast("B")
        return WeightCopy(biases, place * len(data), data)

    @cached_property
    def _runtime(self) -> Runtime:
        return Runtime(WorkerPlan("expert cache", (), threads=1, exclusive=False, isa="portable"))

    @cached_property
    def _staging(self) -> object:
        return ffi.new("uint8_t[]", max(memory.expert_bytes for memory in self._layers.values()))

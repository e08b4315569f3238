"""The experts of a model that is larger than memory. The kernels keep the most used, and read the others as needed."""

import io
from pathlib import Path
from typing import Any

from numoe.limits import EXPERT_MEMORY_ROWS, round_up, staging_bytes
from numoe.platform.files import native_file, open_uncached
from numoe_native import ffi, lib
from numoe_worker.backends.host.loading import TensorSlice
from numoe_worker.backends.host.memory import CACHE_LINE_BYTES, Arena


class ExpertStore:
    """Its slots start empty. So a holder never touches them, and its worker's use of them copies nothing."""

    def __init__(self, resident_fraction: float) -> None:
        self.native = ffi.gc(ffi.new("NmExpertStore *"), lib.nm_close_store)
        self._resident_fraction = resident_fraction
        self._arenas = (Arena(), Arena())  # An arena's first allocation is aligned to a page.
        self._files: dict[Path, io.FileIO] = {}
        self._owners: Any = None
        self._total_bytes = 0
        self._most_file_bytes = 0
        self._most_in_a_layer = 0

    @property
    def size(self) -> int:
        return int(self.native.slot_count * self.native.slot_bytes)

    def add_layer(self, experts: Any, sources: dict[int, list[TensorSlice]]) -> Any:
        """Takes an array of NmExpert, and each held expert's matrices. Returns an array of NmStoredExpert."""
        stored = ffi.new("NmStoredExpert[]", len(experts))
        for index, matrices in sources.items():
            stored[index] = (experts + index, [self._source_of(matrix) for matrix in matrices], len(matrices))
            size = sum(round_up(matrix.size, CACHE_LINE_BYTES) for matrix in matrices)
            file_bytes = sum(len(matrix.columns) * matrix.tensor.column_bytes for matrix in matrices)
            self.native.slot_bytes = max(self.native.slot_bytes, size)
            self._most_file_bytes = max(self._most_file_bytes, file_bytes)
            self._total_bytes += size
        self._most_in_a_layer = max(self._most_in_a_layer, len(sources))
        return stored

    def allocate(self) -> None:
        """Call this once all the layers are there."""
        store = self.native
        if not self._total_bytes:
            return
        fitting = int(self._resident_fraction * self._total_bytes / store.slot_bytes)
        store.slot_count = max(self._most_in_a_layer, fitting)
        store.slots = self._arenas[0].allocate(self.size)
        store.owners = self._owners = ffi.new("NmStoredExpert *[]", store.slot_count)
        store.staging_bytes = staging_bytes(self._most_file_bytes)
        store.staging = self._arenas[1].allocate(store.staging_bytes)
        store.memory_rows = EXPERT_MEMORY_ROWS

    def _source_of(self, matrix: TensorSlice) -> tuple[Any, ...]:
        if matrix.path not in self._files:
            self._files[matrix.path] = open_uncached(matrix.path)
        tensor = matrix.tensor
        return (
            matrix.target,
            tensor.type.number,
            native_file(self._files[matrix.path]),
            matrix.offset,
            tensor.column_bytes,
        )

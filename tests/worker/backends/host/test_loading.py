"""What loading leaves in the page cache."""

import ctypes
import mmap
import os
import subprocess

import pytest

from numoe.checkpoint.tensor import Checkpoint, Extent, Tensor
from numoe.checkpoint.weight_types import F32
from numoe.graph.weights import Matrix
from numoe.plan import WorkerPlan
from numoe_worker.backends.cpu.weights import Weights
from numoe_worker.backends.host import loading
from numoe_worker.backends.host.runtime import Runtime

SHAPE = (2048, 1024)
SIZE = 4 * SHAPE[0] * SHAPE[1]


def is_cached(path, offset):
    """A read that does not wait would start to fill the cache, and might find the page that it has brought."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping, offset))
        state = ctypes.c_ubyte()
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(1), ctypes.byref(state)) == 0
    return bool(state.value & 1)


@pytest.mark.parametrize(("unused_memory", "stays_cached"), [(3 * SIZE, True), (SIZE, False)])
def test_a_full_node_drops_the_pages_that_it_has_packed(tmp_path, monkeypatch, unused_memory, stays_cached):
    file_system = subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True).strip()
    if file_system not in ("ext2/ext3", "xfs", "btrfs"):
        pytest.skip(f"{file_system} does not say which pages are cached")
    path = tmp_path / "weights"
    with open(path, "wb") as file:
        file.write(bytes(SIZE))
        os.fsync(file.fileno())
    monkeypatch.setattr(loading, "unused_memory_on", lambda node: unused_memory)
    runtime = Runtime(WorkerPlan("cpu0", (), 1, exclusive=False, isa="portable"))
    runtime.numa_node = 0

    weights = Weights(Checkpoint(path, {"a.b": Tensor.contiguous(SHAPE, F32, Extent(path, 0))}), "packed")
    weights.matrix(Matrix("a.b"))
    assert sum(weights.load(runtime)) == SIZE
    assert is_cached(path, SIZE // 2) == stays_cached

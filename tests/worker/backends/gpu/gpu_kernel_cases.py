"""The kernels of the GPU that NUMOE_TEST_ISA names, around their tiles' sizes and the device's limits.

test_gpu.py runs this file in a process of its own. Each shape compiles kernels, so there are few of them.
"""

import os

import numpy as np
import pytest

from numoe.checkpoint.weight_types import BF16, F16, F32, Q4_0, Q8_0
from numoe.errors import InputError
from numoe.graph.parameters import RecurrentHeads, Routing
from numoe.graph.weights import Matrix
from numoe.v1.worker_pb2 import ReportReply
from numoe_worker.checks.experts import check_experts
from numoe_worker.checks.harness import Harness, Stored, open_gpu
from numoe_worker.checks.products import check_project
from numoe_worker.checks.recurrent import check_recurrence
from numoe_worker.checks.sequences import check_attention, plain_attention
from numoe_worker.checks.tolerances import FLOAT32_ERROR, attention_error, product_error
from tests.support.plans import TYPES

GPU = os.environ["NUMOE_TEST_ISA"]


@pytest.fixture
def small_bindings():
    """Gives a function that lowers the limit by which weights and caches are cut. Allocations keep the real limit."""
    device = open_gpu(GPU)
    real_limit = device.largest
    real_allocate = device.allocate

    def allocate(size):
        lowered_limit = device.largest
        device.largest = real_limit
        try:
            return real_allocate(size)
        finally:
            device.largest = lowered_limit

    def lower(limit):
        device.largest = limit

    device.allocate = allocate
    yield lower
    del device.allocate
    device.largest = real_limit


def test_products_around_every_edge():
    assert check_project(GPU, Q4_0, (1, 4, 5, 31, 32, 33, 70), 65, 288) < product_error(GPU, Q4_0)
    assert check_project(GPU, F16, (1, 9), 7, 33) < product_error(GPU, F16)


def test_a_matrix_in_several_bindings_whose_columns_are_not_whole_words(small_bindings):
    small_bindings(21 * 17 * 3)
    assert check_project(GPU, TYPES["MXFP4"], (1, 9), 40, 96) < product_error(GPU, Q4_0)


def test_some_experts_of_mixed_types_in_several_bindings(small_bindings):
    small_bindings(2 * 45 * 256 * 2)
    slices = tuple(map(range, (45, 0, 45, 45, 0)))
    assert check_experts(GPU, (Q8_0, BF16, F16), (3, 90), 45, slices) < product_error(GPU, Q8_0)


def test_a_kv_cache_in_several_bindings(small_bindings):
    small_bindings(2 * 64 * 32 * 96 * 2)
    steps = [(31, 1), (1, 32), (1, 0), (40, 1)]
    attention = plain_attention(66, adjacent=True)
    assert check_attention(GPU, steps, attention, 3, 5) < attention_error(GPU)


def test_a_context_of_several_passes_and_partitions():
    """Only WebGPU takes a context in passes, of 4,096 tokens."""
    prompt = [(1000,), (1000,), (1000,), (1000,), (130,)] if GPU.startswith("webgpu") else [(520,)]
    steps = [*prompt, (1,), (7,)]
    assert check_attention(GPU, steps, plain_attention(8), 1, 1) < attention_error(GPU)


def test_a_delta_net_whose_heads_are_tiled_and_not_a_power_of_two():
    assert check_recurrence(GPU, RecurrentHeads(2, 4, 96, 96, 4, is_tiled=True)) < FLOAT32_ERROR


def test_a_tie_goes_to_the_lower_expert_and_the_choices_are_counted():
    router = Stored(F32, (300, 32), np.eye(3, 32, dtype=np.float32).repeat(100, axis=0).tobytes())
    harness = Harness(
        GPU, {"r.w": router}, [32], lambda backend, rows: backend.route(rows, Matrix("r.w"), Routing(3), 0)
    )
    routes = harness.run(np.eye(3, 32) - 2)
    assert routes[:, ::2].view(np.int32).tolist() == [[0, 1, 2], [100, 101, 102], [200, 201, 202]]
    np.testing.assert_allclose(routes[:, 1::2], 1 / 3, rtol=1e-6)
    report = ReportReply()
    harness.backend.add_counters(report)
    assert list(report.routing[0].counts) == ([1] * 3 + [0] * 97) * 3


@pytest.mark.skipif(not GPU.startswith("webgpu"), reason="CUDA launches each kernel by itself")
def test_a_long_step_takes_several_command_buffers_and_a_short_step_one(monkeypatch):
    def add_five_times(backend, total, addend):
        for _ in range(5):
            backend.add(total, addend, 1.0)
        return total

    def submits_for(rows):
        submitted.clear()
        assert (harness.run(np.ones((rows, 32)), np.ones((rows, 32))) == 6).all()
        return len(submitted)

    harness = Harness(GPU, {}, [32, 32], add_five_times)
    queue = open_gpu(GPU)._queue
    real_submit = queue.submit
    submitted = []
    monkeypatch.setattr(queue, "submit", lambda work: submitted.append(real_submit(work)))
    for_one_row = submits_for(1)
    assert submits_for(1024) == for_one_row + 2


def test_what_no_binding_can_hold_is_refused(small_bindings):
    small_bindings(1000)
    with pytest.raises(InputError, match="A part of the KV cache"):
        check_attention(GPU, [(1,)], plain_attention(32))

"""The choices that a worker makes by timing. same_bits_cases.py shows that none of them changes a result."""

from numoe.checkpoint.weight_types import F16, Q4_0
from numoe.plan import WorkerPlan
from numoe_native import lib
from numoe_worker.backends.cpu import tuning
from numoe_worker.backends.cpu.timing import ProductTimer, made_up_matrices
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.runtime import Runtime
from tests.support.processes import numoe, numoe_json, serving


def tuned(monkeypatch, kind, count, rates):
    """Tunes on a machine where some ways of reading have these rates, and all others have 1."""
    arena, runtime = Arena(), Runtime(WorkerPlan("cpu0", (), 1, exclusive=False, isa="portable"))

    def in_force():
        reading = lib.nm_reading(runtime.handle)
        return reading.streams, reading.lead

    monkeypatch.setattr(ProductTimer, "rate", lambda *_, **__: rates.get(in_force(), 1))
    chosen = tuning.tune(runtime, made_up_matrices(arena, kind, 1, 768, 2048) * count)
    assert (chosen.read_streams, chosen.prefetch_bytes) == in_force()
    return in_force(), chosen.is_reading_timed


def test_the_fastest_way_of_reading_is_kept(monkeypatch):
    assert tuned(monkeypatch, Q4_0, 100, {(2, 512): 1.2, (1, 1024): 1.1}) == ((2, 512), True)


def test_a_gain_within_the_noise_leaves_the_default(monkeypatch):
    assert tuned(monkeypatch, Q4_0, 100, {(2, 512): 1.02}) == ((4, 0), True)


def test_few_weights_and_float_weights_are_not_timed(monkeypatch):
    assert tuned(monkeypatch, Q4_0, 10, {(2, 512): 2}) == ((4, 0), False)
    assert tuned(monkeypatch, F16, 100, {(2, 512): 2}) == ((4, 0), False)


def test_doctor_and_status_show_the_choices(granite):
    assert numoe_json("doctor")["tuning"]["read_streams"] in (1, 2, 4)
    assert "a thread, and prefetches" in numoe("doctor").stdout
    with serving("-m", granite.gguf) as server:
        shown = numoe_json("status", "--grpc", server.grpc)["workers"][0]["tuning"]
        assert (shown["read_streams"] > 0, shown["is_reading_timed"]) == (True, False)
        assert "bytes further (by default)" in numoe("status", "--grpc", server.grpc).stdout

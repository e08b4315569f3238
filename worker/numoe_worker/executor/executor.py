"""A worker's part of a plan, recorded and loaded."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numoe.checkpoint import Checkpoint, open_checkpoint
from numoe.checkpoint.stamps import OpenFiles, check_unchanged
from numoe.checkpoint.weight_types import CACHE_TYPES, FLOATS
from numoe.errors import InputError, UnavailableError
from numoe.plan import ModelPlan, Plan
from numoe.platform.memory import resident_by_node, resident_bytes
from numoe.v1 import worker_pb2 as pb
from numoe.v1.control_pb2 import Tuning
from numoe_native import ffi, lib
from numoe_worker.backends.cpu.backend import CpuBackend
from numoe_worker.backends.cpu.tuning import tune
from numoe_worker.backends.cpu.weights import Weights
from numoe_worker.backends.gpu.backend import GpuBackend
from numoe_worker.backends.gpu.device import Device, backend_named
from numoe_worker.backends.host.recorder import Recorder
from numoe_worker.backends.host.runtime import Runtime, check
from numoe_worker.backends.protocol import Room
from numoe_worker.executor.assembly import Assembly
from numoe_worker.executor.plan_checks import check_model
from numoe_worker.executor.steps import check_grant, run_grant, run_step
from numoe_worker.transport.shared_memory import Exchange, SharedMemoryTransport


def _host_buffers(exchange: Exchange, plan: ModelPlan, checkpoint: Checkpoint) -> dict[str, Any]:
    """A place in shared memory for each streamed tensor. Experts that stay on a GPU leave holes, which cost nothing."""
    starts = tuple(f"blk.{shard.layer}." for shard in plan.shards if shard.streamed)
    sizes = {
        name: t.held_bytes for name, t in checkpoint.tensors.items() if name.startswith(starts) and len(t.shape) == 3
    }
    places, place = {}, ffi.cast("uint8_t *", exchange.region(sum(sizes.values()) + 4))
    for name, size in sizes.items():
        places[name], place = place, place + size
    return places


class _RecordedModel:
    def __init__(self, plan: ModelPlan, worker: int, whole: Plan, exchange: Exchange, device: Device | None) -> None:
        checkpoint = open_checkpoint(Path(plan.path), plan.quantize)
        check_model(plan, checkpoint, whole)
        self.plan, self.vocabulary = plan, checkpoint.config.vocabulary
        self.stamps = checkpoint.stamps
        self.mapped_files = OpenFiles(self.stamps if plan.buffer == "mapped" else ())
        self.recorder = Recorder(exchange.step(plan, self.vocabulary), plan.step_rows)
        streamed = _host_buffers(exchange, plan, checkpoint)
        is_precise = all(tensor.held_as in FLOATS for tensor in checkpoint.tensors.values())
        room = Room(plan.pages, plan.slots, CACHE_TYPES[plan.key_type], CACHE_TYPES[plan.value_type], is_precise)
        self.backend = (
            GpuBackend(device, self.recorder, checkpoint, room, streamed)
            if device
            else CpuBackend(self.recorder, Weights(checkpoint, plan.buffer, streamed), room)
        )
        backend: Any = self.backend  # Each has its own kind of rows.
        self.transport = SharedMemoryTransport(exchange, self.recorder, plan, checkpoint.config, backend)
        Assembly(checkpoint, plan, worker, whole.workers, backend, self.transport).record()
        # Where a step enters this host, if that is at this worker.
        stages = [s for s in plan.stages if whole.workers[s.worker].address == whole.workers[worker].address]
        self.entry = exchange.programs[exchange.number_of(stages[0])] if stages else None
        self.embeds, self.picks = plan.stages[0] in stages, plan.stages[-1] in stages


class Part:
    """Made and driven by one thread. Others may call all but `load`, `run`, `run_leg`, `measure_limits` and `serve`."""

    def __init__(self, plan: Plan, worker: int, shared_memory: int) -> None:
        self.plan, self._recalled = plan, ffi.new("uint64_t *")
        self._process_bytes = resident_bytes()
        own = plan.workers[worker]
        self._runtime = Runtime(own)
        self._device: Device | None = backend_named(own.kind).open_device(own.device) if own.is_gpu else None
        self._isa = own.kind if own.is_gpu else self._runtime.isa
        self._exchange = Exchange(shared_memory, plan, worker)
        self._models = [_RecordedModel(model, worker, plan, self._exchange, self._device) for model in plan.models]
        self._name = own.name
        self._tuning: Tuning | None = None

    def load(self) -> Iterator[pb.LoadProgress]:
        done, total = 0, sum(model.backend.bytes_to_load for model in self._models)
        yield pb.LoadProgress(total_bytes=total, notices=self._runtime.notices)
        for model in self._models:
            for size in model.backend.load(self._runtime):
                done += size
                yield pb.LoadProgress(done_bytes=done, total_bytes=total)
            check_unchanged(model.stamps)
        yield pb.LoadProgress(done_bytes=done, total_bytes=total, notices=self._tune())

    def _tune(self) -> list[str]:
        """Returns what the user should hear of it."""
        backends = [model.backend for model in self._models if isinstance(model.backend, CpuBackend)]
        if not backends:
            return []
        self._tuning = tune(self._runtime, (matrix for backend in backends for matrix in backend.matrices))
        slower = ", ".join(sorted(name for name, rows in self._tuning.tile_rows.items() if not rows))
        if not slower:
            return []
        return [f"{self._name} timed AMX slower than AVX-512 VNNI for {slower}, and uses the latter there."]

    def later_hosts(self, grant: pb.RunRequest) -> list[int]:
        if not self._model_for(grant).embeds:
            raise InputError(f"This worker does not hold the first stage of model {grant.model}.")
        if later := self.plan.later_hosts(grant.model):
            self._checked(grant)  # `run` will not see it, and a leg is only one of its steps.
        return later

    def run(self, grant: pb.RunRequest) -> Iterator[pb.RunReport]:
        model = self._checked(grant)
        for report in run_grant(self._runtime, model.entry, model.recorder.step, grant, self._recalled):
            # A write changes a file's time before its bytes, so a report that passes this came from the old weights.
            model.mapped_files.check_unwritten()
            yield report

    def run_leg(self, leg: pb.Leg) -> pb.LegResult:
        model = self._checked(leg.step)
        rows = model.transport.residual(sum(len(segment.tokens) for segment in leg.step.segments))
        if leg.step.steps != 1 or not (model.embeds or len(leg.rows) == len(rows)):
            raise InputError("The step's rows do not fit the plan.")
        if not model.embeds:
            rows[:] = leg.rows
        if model.picks:
            return pb.LegResult(report=next(self.run(leg.step)))
        run_step(self._runtime, model.entry, model.recorder.step, leg.step)
        model.mapped_files.check_unwritten()
        return pb.LegResult(rows=bytes(rows))

    def recall(self, epoch: int, number: int) -> None:
        if epoch == self.plan.epoch:
            self._recalled[0] = max(self._recalled[0], number)

    def is_recalled(self, number: int) -> bool:
        return bool(self._recalled[0] >= number)

    def measure_limits(self) -> pb.Limits:
        limits = ffi.new("NmPeakRates *")
        check(lib.nm_measure_peak_rates(self._runtime.handle, limits))
        return pb.Limits(bytes_per_second=limits.bytes_per_second, int8_ops_per_second=limits.int8_ops_per_second)

    def serve(self) -> None:
        """Answers other workers' calls until `wake`."""
        lib.nm_channel_serve(self._exchange.port, self._runtime.handle)

    def wake(self) -> None:
        lib.nm_channel_wake(self._exchange.port)

    def stop(self) -> None:
        self._runtime.stop()

    def report(self, locate_pages: bool) -> pb.ReportReply:
        waits = lib.nm_channel_waits(self._exchange.port)
        report = pb.ReportReply(
            isa=self._isa, memory=self._memory(), resident_bytes=resident_bytes(), tuning=self._tuning
        )
        report.resident_by_node.update(resident_by_node() if locate_pages else {})
        report.call_buckets.extend(waits.counts)
        report.call_seconds = waits.nanoseconds / 1e9
        for model in reversed(self._models):  # The routing that is left is the first one's.
            report.routing.clear()
            model.backend.add_counters(report)
            self._add_counters(report, model.recorder)
        if self._device:
            report.macs.clear()
            report.macs[self._isa] = report.operations["gpu"].macs
        return report

    def _model_for(self, grant: pb.RunRequest) -> _RecordedModel:
        if grant.epoch != self.plan.epoch:
            raise UnavailableError(f"The step is for plan {grant.epoch}, but the worker holds plan {self.plan.epoch}.")
        if not 0 <= grant.model < len(self._models) or not self._models[grant.model].entry:
            raise InputError(f"Steps of model {grant.model} do not start at this worker.")
        return self._models[grant.model]

    def _checked(self, grant: pb.RunRequest) -> _RecordedModel:
        model = self._model_for(grant)
        check_grant(grant, model.plan, model.vocabulary)
        return model

    def _memory(self) -> Counter[str]:
        """Of a GPU worker, only its GPU's."""
        memory = sum((model.backend.memory() for model in self._models), Counter[str]())
        if self._device:
            return memory + Counter(compute=self._device.allocated - memory.total())
        rows = sum(model.recorder.arena.allocated + model.transport.written_bytes for model in self._models)
        return memory + Counter(compute=self._process_bytes + lib.nm_scratch_bytes(self._runtime.handle) + rows)

    def _add_counters(self, report: pb.ReportReply, recorder: Recorder) -> None:
        for label, counter in recorder.counters.items():
            totals = report.operations[label]
            totals.calls += counter.calls
            totals.seconds += counter.nanoseconds / 1e9
            totals.weight_bytes += counter.weight_bytes
            totals.cache_bytes += counter.cache_bytes
            totals.macs += counter.vector_macs + counter.tile_macs
            report.macs[self._runtime.vector_isa] += counter.vector_macs
            report.macs[self._runtime.isa] += counter.tile_macs
            if label != "wait":
                report.busy_seconds += counter.nanoseconds / 1e9

"""A worker's counters and memory, as the orchestrator asks for them. They can be read while steps run."""

from collections import Counter

from numoe.platform.memory import resident_by_node, resident_bytes
from numoe.v1 import worker_pb2 as pb
from numoe_native import lib
from numoe_worker.backends.host.recorder import Recorder
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.executor.executor import Executor


def report_of(executor: Executor, locate_pages: bool) -> pb.ReportReply:
    isa = executor.worker.kind if executor.device else executor.runtime.isa
    waits = lib.nm_channel_waits(executor.shared.channel)
    report = pb.ReportReply(
        isa=isa,
        memory=_memory_of(executor),
        resident_bytes=resident_bytes(),
        resident_by_node=resident_by_node() if locate_pages else None,
        call_buckets=list(waits.counts),
        call_seconds=waits.nanoseconds / 1e9,
        tuning=executor.tuning,
    )
    # The served model comes last, so that its routing replaces a draft model's.
    for recorded in reversed(executor.models):
        report.routing.clear()
        recorded.backend.add_counters(report)
        _add_operations(report, recorded.recorder, executor.runtime)
    if executor.encoder:
        _add_operations(report, executor.encoder.recorder, executor.runtime)
    if executor.device:
        report.macs.clear()
        report.macs[isa] = report.operations["gpu"].macs
    return report


def _memory_of(executor: Executor) -> Counter[str]:
    """A GPU worker reports only its GPU's memory."""
    memory: Counter[str] = Counter()
    for recorded in executor.models:
        memory += recorded.backend.memory()
    if executor.encoder:
        memory += executor.encoder.backend.weights.held
    if executor.device:
        compute = executor.device.allocated - memory.total()
    else:
        rows = sum(recorded.rows_bytes for recorded in executor.models)
        compute = executor.process_bytes + lib.nm_scratch_bytes(executor.runtime.handle) + rows
    return memory + Counter(compute=compute)


def _add_operations(report: pb.ReportReply, recorder: Recorder, runtime: Runtime) -> None:
    for label, counter in recorder.counters.items():
        totals = report.operations[label]
        totals.calls += counter.calls
        totals.seconds += counter.nanoseconds / 1e9
        totals.weight_bytes += counter.weight_bytes
        totals.cache_bytes += counter.cache_bytes
        totals.macs += counter.vector_macs + counter.tile_macs
        report.macs[runtime.vector_isa] += counter.vector_macs
        report.macs[runtime.isa] += counter.tile_macs
        if label != "wait":
            report.busy_seconds += counter.nanoseconds / 1e9

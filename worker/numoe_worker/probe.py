"""`python -m numoe_worker.probe` answers one ProbeRequest, from standard input to standard output.

It does without gRPC, which is slow to start.
"""

import sys

from numoe.checkpoint.weight_types import NATIVE, Q4_0
from numoe.errors import NumoeError
from numoe.plan_proto import worker_from_proto
from numoe.v1 import worker_pb2 as pb
from numoe.v1.control_pb2 import Tuning
from numoe_native import ffi, lib
from numoe_worker.backends.cpu.timing import made_up_matrices
from numoe_worker.backends.cpu.tuning import tune
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.runtime import Runtime, check

# A made-up matrix has the size of a usual expert's.
_COLUMNS = 768
_DEPTH = 2048


def answer(request: pb.ProbeRequest) -> pb.ProbeReply:
    if request.gpu_kind:
        return pb.ProbeReply(gpus=_find_gpus(request.gpu_kind))
    runtime = Runtime(worker_from_proto(request.worker))
    if request.tunes:
        return pb.ProbeReply(tuning=_tune_without_model(runtime, request.weight_bytes))
    return pb.ProbeReply(reached=_measure_products(runtime, request.weight_type, request.weight_bytes))


def _find_gpus(kind: str) -> list[pb.Gpu]:
    from numoe_worker.backends.gpu.device import backend_named

    return [pb.Gpu(**gpu._asdict()) for gpu in backend_named(kind).find_gpus()]


def _tune_without_model(runtime: Runtime, weight_bytes: int) -> Tuning:
    """Most of the weights are Q4_0, and one matrix has each of the other usual types."""
    arena = Arena()
    count = max(1, weight_bytes // Q4_0.bytes_for(_COLUMNS * _DEPTH))
    matrices = made_up_matrices(arena, Q4_0, count, _COLUMNS, _DEPTH)
    for kind in (NATIVE[lib.NM_Q4_K], NATIVE[lib.NM_Q6_K]):
        matrices += made_up_matrices(arena, kind, 1, _COLUMNS, _DEPTH)
    return tune(runtime, matrices)


def _measure_products(runtime: Runtime, weight_type: int, weight_bytes: int) -> pb.PeakRates:
    reached = ffi.new("NmPeakRates *")
    check(lib.nm_measure_products(runtime.handle, weight_type, weight_bytes, reached))
    return pb.PeakRates(bytes_per_second=reached.bytes_per_second, int8_ops_per_second=reached.int8_ops_per_second)


if __name__ == "__main__":
    try:
        reply = answer(pb.ProbeRequest.FromString(sys.stdin.buffer.read()))
    except NumoeError as error:
        reply = pb.ProbeReply(error=str(error))
    sys.stdout.buffer.write(reply.SerializeToString())

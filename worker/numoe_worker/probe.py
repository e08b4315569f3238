"""python -m numoe_worker.probe

Answers one ProbeRequest, from standard input to standard output. It serves those who cannot wait for gRPC to start.
"""

import sys

from numoe.errors import NumoeError
from numoe.plan_proto import worker_from_proto
from numoe.v1 import worker_pb2 as pb
from numoe_native import ffi, lib
from numoe_worker.cpu.runtime import Runtime, check


def answer(request: pb.ProbeRequest) -> pb.ProbeReply:
    if request.gpu_kind:
        from numoe_worker.gpu.device import backend_named

        return pb.ProbeReply(gpus=[pb.Gpu(**gpu._asdict()) for gpu in backend_named(request.gpu_kind).find_gpus()])
    runtime, reached = Runtime(worker_from_proto(request.worker)), ffi.new("NmLimits *")
    check(lib.nm_measure_products(runtime.handle, request.weight_type, request.weight_bytes, reached))
    return pb.ProbeReply(
        reached=pb.Limits(bytes_per_second=reached.bytes_per_second, int8_ops_per_second=reached.int8_ops_per_second)
    )


if __name__ == "__main__":
    try:
        reply = answer(pb.ProbeRequest.FromString(sys.stdin.buffer.read()))
    except NumoeError as error:
        reply = pb.ProbeReply(error=str(error))
    sys.stdout.buffer.write(reply.SerializeToString())

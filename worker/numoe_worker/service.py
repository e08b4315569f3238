"""The `Worker` gRPC service."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

import numoe_native
from numoe import rpc
from numoe.errors import InputError, NumoeError, UnavailableError
from numoe.plan_proto import plan_from_proto
from numoe.v1 import worker_pb2 as pb
from numoe.v1 import worker_pb2_grpc
from numoe_worker.driver import Driver
from numoe_worker.part import Part


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, driver: Driver, token: str, shared_memory: int) -> None:
        self._driver, self._token, self._shared_memory = driver, token, shared_memory

    def Describe(self, request: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.DescribeReply:
        with self._call(context):
            obstacles = {isa: reason for isa in numoe_native.ISAS if (reason := numoe_native.obstacle(isa))}
            reply = pb.DescribeReply(isas=numoe_native.usable_isas(), obstacles=obstacles)
            if request.check_kernels:
                from numoe_worker.checks import check_kernels  # It needs numpy, which serving does not.

                checks = (check for isa in (*reply.isas, *request.gpus) for check in check_kernels(isa))
                reply.checks.extend(pb.KernelCheck(**check._asdict()) for check in checks)
            return reply

    def Load(self, request: pb.LoadRequest, context: grpc.ServicerContext) -> Iterator[pb.LoadProgress]:
        def load() -> Iterator[pb.LoadProgress]:
            if self._driver.part:
                raise InputError("This worker already holds a plan.")
            self._driver.part = Part(plan_from_proto(request.plan), request.worker, self._shared_memory)
            return self._driver.part.load()

        with self._call(context):
            yield from self._driver.stream(load)

    def Run(self, request: pb.RunRequest, context: grpc.ServicerContext) -> Iterator[pb.RunReport]:
        with self._call(context):
            yield from self._driver.stream(lambda: self._part().run(request))

    def Recall(self, request: pb.RecallRequest, context: grpc.ServicerContext) -> pb.RecallReply:
        with self._call(context):
            self._part().recall(request.number)
            return pb.RecallReply()

    def Report(self, request: pb.ReportRequest, context: grpc.ServicerContext) -> pb.ReportReply:
        with self._call(context):
            return self._driver.part.report(request.locate_pages) if self._driver.part else pb.ReportReply()

    def Measure(self, request: pb.MeasureRequest, context: grpc.ServicerContext) -> pb.Limits:
        with self._call(context):
            return next(self._driver.stream(lambda: iter([self._part().measure_limits()])))

    def _part(self) -> Part:
        if self._driver.part is None:
            raise UnavailableError("This worker holds no plan yet.")
        return self._driver.part

    @contextmanager
    def _call(self, context: grpc.ServicerContext) -> Iterator[None]:
        if not rpc.is_authorised(context.invocation_metadata(), self._token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "A worker answers only its own orchestrator.")
        try:
            yield
        except NumoeError as error:
            context.abort(rpc.status_of(error), str(error))

"""The `Worker` gRPC service. It checks the token, converts the messages, and leaves the work to a `Runner`."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

import numoe_native
from numoe import rpc
from numoe.errors import InputError, NumoeError
from numoe.plan import Plan
from numoe.plan_proto import plan_from_proto
from numoe.step import PictureWork
from numoe.step_proto import result_to_proto, step_from_proto
from numoe.v1 import worker_pb2 as pb
from numoe.v1 import worker_pb2_grpc
from numoe_worker.executor import cache_transfers
from numoe_worker.executor.plan_checks import check_workers
from numoe_worker.executor.runner import Runner
from numoe_worker.server.claims import Claims
from numoe_worker.server.remote import RemoteHost
from numoe_worker.server.reports import report_of
from numoe_worker.server.store import Store


def checked_plan(request: pb.LoadRequest) -> Plan:
    if request.protocol != rpc.PROTOCOL:
        raise InputError(f"This worker speaks protocol {rpc.PROTOCOL}, not {request.protocol}.")
    plan = plan_from_proto(request.plan)
    check_workers(plan, request.worker)
    return plan


class WorkerService(worker_pb2_grpc.WorkerServicer):
    """`host` is a `RemoteHost`, or else the descriptor of the shared memory of the orchestrator's host."""

    def __init__(self, runner: Runner, token: str | None, host: RemoteHost | int) -> None:
        self._runner = runner
        self._token = token
        self._host = host
        self._claims = Claims()

    def Describe(self, request: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.DescribeReply:
        with self._call(context):
            executor = self._runner.current
            reply = pb.DescribeReply(protocol=rpc.PROTOCOL, pid=os.getpid())
            reply.is_taken = not self._claims.is_free_for(request.service)
            if executor:
                reply.epoch = executor.plan.epoch
                reply.worker = executor.index
            for isa in numoe_native.ISAS:
                obstacle = numoe_native.obstacle(isa)
                if obstacle:
                    reply.obstacles[isa] = obstacle
                else:
                    reply.isas.append(isa)
            if isinstance(self._host, RemoteHost):
                reply.host.CopyFrom(self._host.description)
            elif request.check_kernels:
                from numoe_worker.checks.suite import check_kernels  # It needs numpy, which serving does not.

                for isa in (*reply.isas, *request.gpus):
                    reply.checks.extend(pb.KernelCheck(**check._asdict()) for check in check_kernels(isa))
            return reply

    def FindMissing(self, request: pb.Manifest, context: grpc.ServicerContext) -> pb.MissingRanges:
        with self._call(context):
            return pb.MissingRanges(ranges=self._store().missing(request))

    def Receive(self, requests: Iterator[pb.Delivery], context: grpc.ServicerContext) -> pb.Receipt:
        with self._call(context):
            first = next(requests, pb.Delivery())
            self._store().receive(first.manifest, first.ranges, (request.chunk for request in requests))
            return pb.Receipt()

    def Load(self, request: pb.LoadRequest, context: grpc.ServicerContext) -> Iterator[pb.LoadProgress]:
        with self._call(context):
            plan = checked_plan(request)
            if isinstance(self._host, RemoteHost):
                plan = self._host.adapt(plan, request.worker, request.manifest)
                loading = self._runner.replace_plan(plan, request.worker)
            else:
                loading = self._runner.load_once(plan, request.worker, self._host)
            for progress in loading:
                yield pb.LoadProgress(**progress._asdict())

    def Claim(self, request: pb.ClaimRequest, context: grpc.ServicerContext) -> Iterator[pb.Done]:
        ended = threading.Event()
        with self._call(context), self._claims.held_by(request.service):
            is_open = context.add_callback(ended.set)
            yield pb.Done()
            if is_open:
                ended.wait()

    def Halt(self, request: pb.HaltRequest, context: grpc.ServicerContext) -> pb.Done:
        with self._call(context):
            self._runner.halt()
            return pb.Done()

    def Resume(self, request: pb.ResumeRequest, context: grpc.ServicerContext) -> pb.Done:
        with self._call(context):
            self._runner.resume(self._runner.executor, request.epoch)
            return pb.Done()

    def ListCaches(self, request: pb.ListCachesRequest, context: grpc.ServicerContext) -> pb.HeldCaches:
        with self._call(context):
            return cache_transfers.list_caches(self._runner.executor)

    def SaveCache(self, request: pb.CacheTransfer, context: grpc.ServicerContext) -> pb.CacheTransferReply:
        with self._call(context):
            self._check_paths(request)
            return self._runner.with_caches(lambda executor: cache_transfers.save(executor, request))

    def RestoreCache(self, request: pb.CacheTransfer, context: grpc.ServicerContext) -> pb.CacheTransferReply:
        with self._call(context):
            self._check_paths(request)
            return self._runner.with_caches(lambda executor: cache_transfers.restore(executor, request))

    def Run(self, request: pb.Step, context: grpc.ServicerContext) -> Iterator[pb.StepResult]:
        with self._call(context):
            for result in self._runner.run(step_from_proto(request), context.is_active):
                yield result_to_proto(result)

    def Encode(self, request: pb.PictureWork, context: grpc.ServicerContext) -> pb.EncodeReply:
        with self._call(context):
            work = PictureWork(request.handle, request.rows, request.columns, request.pixels, list(request.kept))
            return pb.EncodeReply(is_done=self._runner.encode(work))

    def RunStage(
        self, requests: Iterator[pb.PipelineStep], context: grpc.ServicerContext
    ) -> Iterator[pb.PipelineResult]:
        with self._call(context):
            for request in requests:
                done = self._runner.run_and_pass_on(step_from_proto(request.step), request.residual)
                yield pb.PipelineResult(residual=done.residual, result=result_to_proto(done.result), hosts=done.hosts)

    def Interrupt(self, request: pb.InterruptRequest, context: grpc.ServicerContext) -> pb.InterruptReply:
        with self._call(context):
            self._runner.executor.interrupt(request.epoch, request.number)
            return pb.InterruptReply()

    def Report(self, request: pb.ReportRequest, context: grpc.ServicerContext) -> pb.ReportReply:
        with self._call(context):
            executor = self._runner.current
            return report_of(executor, request.locate_pages) if executor else pb.ReportReply()

    def Measure(self, request: pb.MeasureRequest, context: grpc.ServicerContext) -> pb.PeakRates:
        with self._call(context):
            bandwidth, arithmetic = self._runner.measure_peak_rates()
            return pb.PeakRates(bytes_per_second=bandwidth, int8_ops_per_second=arithmetic)

    def _check_paths(self, transfer: pb.CacheTransfer) -> None:
        if isinstance(self._host, RemoteHost) and any(entry.path for entry in transfer.entries):
            raise InputError("A remote worker opens no path that a call names.")

    def _store(self) -> Store:
        if not isinstance(self._host, RemoteHost):
            raise InputError("This worker reads its orchestrator's own files.")
        return self._host.store

    @contextmanager
    def _call(self, context: grpc.ServicerContext) -> Iterator[None]:
        needs_token = self._token or not isinstance(self._host, RemoteHost)
        if needs_token and not rpc.is_authorised(context.invocation_metadata(), self._token or ""):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong.")
        try:
            yield
        except NumoeError as error:
            context.abort(rpc.status_of(error), str(error))

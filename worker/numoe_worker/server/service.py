"""The `Worker` gRPC service."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import grpc

import numoe_native
from numoe import rpc
from numoe.errors import InputError, NumoeError, UnavailableError
from numoe.plan import Plan
from numoe.plan_proto import plan_from_proto, worker_from_proto
from numoe.security import Security
from numoe.v1 import worker_pb2 as pb
from numoe.v1 import worker_pb2_grpc
from numoe_worker.executor.compute_thread import Driver
from numoe_worker.executor.executor import Part
from numoe_worker.executor.plan_checks import check_workers
from numoe_worker.server.store import Store
from numoe_worker.transport.streams import Link, run_across


class Remote(NamedTuple):
    """What a worker has that was not started by its orchestrator."""

    host: pb.Host
    store: Store


class WorkerService(worker_pb2_grpc.WorkerServicer):
    """`home` is a `Remote`, or the shared memory of the orchestrator's host."""

    def __init__(self, driver: Driver, token: str | None, home: Remote | int) -> None:
        self._driver, self._token, self._home = driver, token, home
        self._links: dict[int, Link] = {}

    def Describe(self, request: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.DescribeReply:
        with self._call(context):
            obstacles = {isa: reason for isa in numoe_native.ISAS if (reason := numoe_native.obstacle(isa))}
            reply = pb.DescribeReply(isas=numoe_native.usable_isas(), obstacles=obstacles, protocol=rpc.PROTOCOL)
            reply.pid, reply.epoch = os.getpid(), part.plan.epoch if (part := self._driver.part) else 0
            if isinstance(self._home, Remote):
                reply.host.CopyFrom(self._home.host)
            elif request.check_kernels:
                from numoe_worker.checks import check_kernels  # It needs numpy, which serving does not.

                checks = (check for isa in (*reply.isas, *request.gpus) for check in check_kernels(isa))
                reply.checks.extend(pb.KernelCheck(**check._asdict()) for check in checks)
            return reply

    def Lacks(self, request: pb.Manifest, context: grpc.ServicerContext) -> pb.Lacking:
        with self._call(context):
            return pb.Lacking(pieces=self._remote().store.missing(request))

    def Receive(self, requests: Iterator[pb.Delivery], context: grpc.ServicerContext) -> pb.Receipt:
        with self._call(context):
            first, store = next(requests, pb.Delivery()), self._remote().store
            store.receive(first.manifest, first.pieces, (request.chunk for request in requests))
            return pb.Receipt()

    def Load(self, request: pb.LoadRequest, context: grpc.ServicerContext) -> Iterator[pb.LoadProgress]:
        with self._call(context):
            if request.protocol != rpc.PROTOCOL:
                raise InputError(f"This worker speaks protocol {rpc.PROTOCOL}, not {request.protocol}.")
            plan = plan_from_proto(request.plan)
            check_workers(plan, request.worker)
            if isinstance(self._home, Remote):
                plan = _as_seen_from(self._home, plan, request)
                self._driver.interrupt()
            yield from self._driver.stream(partial(self._load, plan, request.worker))

    def Run(self, request: pb.RunRequest, context: grpc.ServicerContext) -> Iterator[pb.RunReport]:
        with self._call(context):
            if not (later := [self._links[worker].run for worker in self._part().later_hosts(request)]):
                yield from self._driver.stream(lambda: self._part().run(request))
                return
            yield from run_across(
                request,
                [self._run_leg, *later],
                lambda: self._part().is_recalled(request.number) or not context.is_active(),
            )

    def Pass(self, requests: Iterator[pb.Leg], context: grpc.ServicerContext) -> Iterator[pb.LegResult]:
        with self._call(context):
            yield from map(self._run_leg, requests)

    def Recall(self, request: pb.RecallRequest, context: grpc.ServicerContext) -> pb.RecallReply:
        with self._call(context):
            self._part().recall(request.epoch, request.number)
            return pb.RecallReply()

    def Report(self, request: pb.ReportRequest, context: grpc.ServicerContext) -> pb.ReportReply:
        with self._call(context):
            return part.report(request.locate_pages) if (part := self._driver.part) else pb.ReportReply()

    def Measure(self, request: pb.MeasureRequest, context: grpc.ServicerContext) -> pb.Limits:
        with self._call(context):
            return self._driver.call(lambda: self._part().measure_limits())

    def close_links(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _load(self, plan: Plan, worker: int) -> Iterator[pb.LoadProgress]:
        """A remote worker gives up the plan that it holds, and first frees its memory."""
        if isinstance(self._home, Remote):
            self._driver.part = None
            self.close_links()
            gc.collect()
            with open(os.memfd_create("numoe")) as shared_memory:
                self._driver.part = Part(plan, worker, shared_memory.fileno())
        elif self._driver.part:
            raise InputError("This worker already holds a plan.")
        else:
            self._driver.part = Part(plan, worker, self._home)
        for index in plan.later_hosts(0) if worker == plan.models[0].stages[0].worker else ():
            self._links[index] = Link(plan.workers[index], Security.from_environment())
        return self._driver.part.load()

    def _run_leg(self, leg: pb.Leg) -> pb.LegResult:
        return self._driver.call(lambda: self._part().run_leg(leg))

    def _remote(self) -> Remote:
        if not isinstance(self._home, Remote):
            raise InputError("This worker reads its orchestrator's own files.")
        return self._home

    def _part(self) -> Part:
        if (part := self._driver.part) is None:
            raise UnavailableError("This worker holds no plan yet.")
        return part

    @contextmanager
    def _call(self, context: grpc.ServicerContext) -> Iterator[None]:
        needs_token = self._token or not isinstance(self._home, Remote)
        if needs_token and not rpc.is_authorised(context.invocation_metadata(), self._token or ""):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong.")
        try:
            yield
        except NumoeError as error:
            context.abort(rpc.status_of(error), str(error))


def _as_seen_from(remote: Remote, plan: Plan, request: pb.LoadRequest) -> Plan:
    """It chooses its own threads, and reads no path that a plan names. Drafts stay on the orchestrator's host."""
    path = remote.store.verified_path(request.manifest)
    workers, planned = list(plan.workers), plan.workers[request.worker]
    own = worker_from_proto(remote.host.worker)
    workers[request.worker] = replace(own, name=planned.name, address=planned.address, isa=own.isa or planned.isa)
    if not planned.address or [worker.address for worker in workers].count(planned.address) > 1:
        raise InputError("The plan puts other workers on this one's host.")
    buffer = "packed" if plan.models[0].buffer == "host" else plan.models[0].buffer
    model = replace(plan.models[0], path=str(path), buffer=buffer)
    return Plan(plan.epoch, tuple(workers), (model,))

"""One worker of a cluster. It may be several processes in turn."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

import grpc

from numoe import rpc
from numoe.errors import NumoeError
from numoe.models.model import LanguageModel
from numoe.plan import Plan, WorkerPlan
from numoe.plan_proto import plan_to_proto
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cluster.launchers import Connection, remote
from numoe_orchestrator.cluster.launchers.local import Holder, LocalWorker
from numoe_orchestrator.cluster.watchdog import FROZEN_SECONDS, PATIENT_SECONDS
from numoe_orchestrator.hardware.units import size_text

OnProgress = Callable[[pb.LoadProgress], None]

log = logging.getLogger(__name__)


class Member:
    """To start the worker, call `connect` and then `load`."""

    def __init__(self, plan: WorkerPlan, index: int) -> None:
        self.connection: Connection | None = None
        self.caches = pb.HeldCaches()
        self._plan = plan
        self._index = index
        self._holder: Holder | None = None
        self._stack = AsyncExitStack()

    @property
    def has_weights_held(self) -> bool:
        """Whether the worker can start without reading the model's files."""
        return self._holder is not None and self._holder.can_fork and self._holder.is_loaded

    async def inherit_weights(self, old: "Member") -> None:
        """Forks the old member's holder, if the two members are the same worker on the same NUMA node."""
        is_same = (old._plan.name, old._plan.memory_nodes) == (self._plan.name, self._plan.memory_nodes)
        if is_same and self._is_loaded_by_holder and old._holder and old._holder.can_fork:
            with suppress(NumoeError, OSError):
                self._holder = await old._holder.fork_holder(self._cpus)

    async def connect(self, plan: Plan, shared_memory: int, on_progress: OnProgress) -> Connection:
        if self._plan.address:
            self.connection = await self._stack.enter_async_context(remote.claimed(self._plan.name, self._plan.address))
            return self.connection
        if self._holder is None or not self._holder.can_fork:
            await self._close_holder()
            self._holder = await Holder.spawn(self._plan.name, self._cpus)
        if self._is_loaded_by_holder and not self._holder.is_loaded:
            await self._holder.load(self._load_request(plan), shared_memory, on_progress)
        self.connection = await self._stack.enter_async_context(self._holder.fork_worker(shared_memory, plan.epoch))
        return self.connection

    async def load(self, plan: Plan, model: LanguageModel, on_progress: OnProgress) -> None:
        """Gives the worker its plan, unless its holder has done so. The caller must handle gRPC's errors."""
        worker = self.connection
        assert worker
        if not self._is_loaded_by_holder:
            request = self._load_request(plan)
            if self._plan.address:
                request.manifest.CopyFrom(await self._deliver(worker, plan, model))
            async for update in worker.stub.Load(request, metadata=worker.metadata):
                on_progress(update)
        if not worker.pid:
            worker.pid = (await worker.stub.Describe(pb.DescribeRequest(), metadata=worker.metadata)).pid
        self.caches = await worker.stub.ListCaches(pb.ListCachesRequest(), metadata=worker.metadata)

    async def halt(self) -> bool:
        """Returns whether the worker has halted, and so can be resumed."""
        worker = self.connection
        assert worker
        seconds = PATIENT_SECONDS if self._plan.is_gpu else FROZEN_SECONDS
        try:
            await worker.stub.Halt(pb.HaltRequest(), metadata=worker.metadata, timeout=seconds)
        except grpc.RpcError:
            return False
        return True

    async def resume(self, epoch: int) -> None:
        """The caller must handle gRPC's errors."""
        assert self.connection
        await self.connection.stub.Resume(pb.ResumeRequest(epoch=epoch), metadata=self.connection.metadata)

    async def kill(self) -> None:
        if isinstance(self.connection, LocalWorker):
            self.connection.process.kill()
        await self.stop()

    async def stop(self) -> None:
        """A local worker ends, and its weights stay. A remote worker stays as it is, until it is given another plan."""
        self.connection = None
        await self._stack.aclose()

    async def close(self) -> None:
        await self.stop()
        await self._close_holder()

    @property
    def _is_loaded_by_holder(self) -> bool:
        return not self._plan.address and not self._plan.is_gpu

    @property
    def _cpus(self) -> tuple[int, ...]:
        return self._plan.cpus + self._plan.spare_cpus

    def _load_request(self, plan: Plan) -> pb.LoadRequest:
        return pb.LoadRequest(plan=plan_to_proto(plan), worker=self._index, protocol=rpc.PROTOCOL)

    async def _deliver(self, worker: Connection, plan: Plan, model: LanguageModel) -> pb.Manifest:
        """Sends a remote worker the weights that it lacks."""
        manifest = await asyncio.to_thread(remote.manifest_for, model, plan.models[0], self._index)
        sent_bytes = await remote.deliver(worker, model.checkpoint, manifest)
        if sent_bytes:
            log.info("Sent %s of the model to %s, which keeps it.", size_text(sent_bytes), worker.name)
        return manifest

    async def _close_holder(self) -> None:
        holder = self._holder
        self._holder = None
        if holder:
            await holder.aclose()

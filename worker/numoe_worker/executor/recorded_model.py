"""One model's graphs on one worker, recorded as programs of the C library."""

from dataclasses import dataclass
from typing import Any

from numoe.checkpoint.stamps import OpenFiles
from numoe.checkpoint.weight_types import CACHE_TYPES, FLOATS
from numoe.errors import InputError
from numoe.graph import operations as ops
from numoe.graph.builder import Graph
from numoe.graph.rows import Rows, RowsShape
from numoe.graph.support import runs_on
from numoe.graph.weights import NGRAM_TABLE
from numoe.limits import GPU_WORD_BYTES
from numoe.models.model import LanguageModel
from numoe.partition import Partition, Program
from numoe.plan import Callee, ModelPlan, WorkerPlan
from numoe_native import ffi
from numoe_worker.backends.cpu.backend import CpuBackend
from numoe_worker.backends.cpu.weight_memory import WeightMemory
from numoe_worker.backends.cpu.weights import Weights
from numoe_worker.backends.gpu.backend import GpuBackend
from numoe_worker.backends.gpu.device import Device
from numoe_worker.backends.host.cache_table import CacheTable
from numoe_worker.backends.host.recorder import HostRows, Recorder
from numoe_worker.backends.protocol import Backend, CacheSettings
from numoe_worker.executor.given_rows import GivenRows
from numoe_worker.transport.hidden_states import HiddenStates
from numoe_worker.transport.returned_states import ReturnedStates
from numoe_worker.transport.shared_memory import SharedFile, SharedMemoryTransport


@dataclass(frozen=True)
class WorkerResources:
    """What all the models on one worker use."""

    worker: WorkerPlan
    device: Device | None  # A CPU worker has none.
    shared: SharedFile
    weight_memory: WeightMemory
    hidden_states: HiddenStates | None  # Only a plan with a predictor has these.
    given: GivenRows | None


class RecordedModel:
    """`index` is the model's place in the plan."""

    def __init__(
        self, index: int, model: LanguageModel, plan: ModelPlan, partition: Partition, resources: WorkerResources
    ) -> None:
        shared = resources.shared
        self._index = index
        self._resources = resources
        self.model = model
        self.plan = plan
        self.stages = partition.stages  # These are the stages of this host.
        self.mapped_files = OpenFiles(model.checkpoint.stamps if _steps_read_files(model, plan) else ())
        self.recorder = Recorder(shared.step_region(plan.pages, model.vocabulary), plan.step_rows)
        self.cache_settings = _cache_settings(model, plan)
        states_shape = RowsShape(model.embedding.hidden, model.most_outputs)
        self.returned_states = ReturnedStates(shared, states_shape, plan.step_rows)
        host_buffers = _map_host_buffers(shared, model, plan)
        cache_table = CacheTable(shared.region, model, plan, partition.worker) if plan.cache_shards else None
        self.backend = self._make_backend(host_buffers, cache_table)
        self.transport = SharedMemoryTransport(shared, self.recorder, index, partition)
        self.entry: Any = None  # If a step enters this host at this worker, this is the program that it starts.
        self._written: dict[Any, int] = {}  # This has the size of each shared buffer that the worker fills.
        for program in partition.programs():
            self._record_program(program)

    @property
    def embeds(self) -> bool:
        """Says whether this host has the first stage."""
        return self.plan.stages[0] in self.stages

    @property
    def samples(self) -> bool:
        """Says whether this host has the last stage."""
        return self.plan.stages[-1] in self.stages

    @property
    def rows_bytes(self) -> int:
        """The host's memory for rows: the worker's own buffers, and the shared ones that it fills."""
        return self.recorder.arena.allocated + sum(self._written.values())

    def _make_backend(self, host_buffers: dict[str, Any], cache_table: CacheTable | None) -> Backend:
        plan = self.plan
        checkpoint = self.model.checkpoint
        device = self._resources.device
        if device:
            return GpuBackend(device, self.recorder, checkpoint, self.cache_settings, host_buffers, cache_table)
        memory = self._resources.weight_memory
        origin = (self._index, checkpoint.stamps, plan.quantize, plan.changes)
        weights = Weights(checkpoint, plan.buffer, host_buffers, memory, origin, plan.resident_fraction)
        return CpuBackend(self.recorder, weights, self.cache_settings, cache_table)

    def _record_program(self, program: Program) -> None:
        recorded = self._record_graph(program.callee, program.graph)
        if program.streaming_graph:
            streaming = self._record_graph(program.callee, program.streaming_graph)
            recorded = self.recorder.branch(self.plan.offload_rows, recorded, streaming)
        self.transport.offer(program.callee, recorded)
        if program.callee == self.stages[0]:
            self.entry = recorded

    def _record_graph(self, callee: Callee, graph: Graph) -> Any:
        with self.recorder.program() as recorded:
            self.recorder.emit_threads(self._resources.worker)
            graph = self.backend.start_graph(graph)
            self._place_partials(graph)
            for rows, host in zip(graph.inputs, self.transport.inputs_of(callee), strict=True):
                self.backend.read_from_host(rows, host)
            for operation in graph.operations:
                self._record_operation(operation)
            if graph.result:
                self._write_shared(graph.result, self.transport.result_of(callee))
        return recorded

    def _place_partials(self, graph: Graph) -> None:
        """A worker makes its partial results right where its team reads them."""
        for operation in graph.operations:
            if not isinstance(operation, ops.Exchange):
                continue
            for worker, rows in operation.partials:
                host = self.transport.partial_of(worker, rows.shape, operation.number)
                self.backend.read_from_host(rows, host)
                if worker not in operation.peers:
                    self._count_written(host)

    def _record_operation(self, operation: ops.Operation) -> None:
        """The backend gets every operation that does not move rows into or out of the graph."""
        resources = self._resources
        match operation:
            case ops.Send():
                self._record_send(operation)
            case ops.Receive():
                self._record_receive(operation)
            case ops.Exchange():
                self.transport.record_exchange(operation)
            case ops.InsertGiven() if resources.given:
                assert isinstance(self.backend, CpuBackend)
                self.backend.record_insertion(operation, resources.given.buffer)
            case ops.ReturnStates():
                self._write_shared(operation.x, self.returned_states.rows)
            case ops.KeepStates() | ops.RecallStates() if resources.hidden_states:
                resources.hidden_states.record(operation, self.recorder, self.backend)
            case _ if runs_on(resources.worker.kind, operation):
                self.backend.record(operation)
            case _:
                raise InputError(f"The plan gives a {resources.worker.kind} worker an operation that it lacks.")

    def _record_send(self, send: ops.Send) -> None:
        """All the callees read their inputs from the same buffers."""
        for rows, host in zip(send.inputs, self.transport.inputs_of(send.callees[0]), strict=True):
            self._write_shared(rows, host)
        for callee in send.callees:
            self.transport.record_send(callee)

    def _record_receive(self, receive: ops.Receive) -> None:
        self.transport.record_wait(receive.callee)
        if receive.out:
            self.backend.read_from_host(receive.out, self.transport.result_of(receive.callee))

    def _write_shared(self, rows: Rows, host: HostRows) -> None:
        self._count_written(host)
        self.backend.write_to_host(rows, host)

    def _count_written(self, host: HostRows) -> None:
        size = host.shape.buffer_bytes(self.plan.step_rows)
        self._written[host.data] = max(size, self._written.get(host.data, 0))


def _steps_read_files(model: LanguageModel, plan: ModelPlan) -> bool:
    has_mapped_table = any(name.startswith(NGRAM_TABLE) for name in model.checkpoint.tensors)
    return plan.buffer == "mapped" or plan.resident_fraction < 1 or has_mapped_table


def _cache_settings(model: LanguageModel, plan: ModelPlan) -> CacheSettings:
    is_precise = all(tensor.held_as in FLOATS for tensor in model.checkpoint.tensors.values())
    key_type = CACHE_TYPES[plan.key_type]
    value_type = CACHE_TYPES[plan.value_type]
    return CacheSettings(plan.pages, plan.slots, key_type, value_type, is_precise, plan.window_pages)


def _map_host_buffers(shared: SharedFile, model: LanguageModel, plan: ModelPlan) -> dict[str, Any]:
    """Gives each streamed matrix a place in shared memory. Experts that stay on a GPU leave holes, at no cost."""
    sizes = {}
    for shard in plan.shards:
        if not shard.streamed:
            continue
        for name, shape in model.module_shapes(shard.kind, shard.layer).items():
            if len(shape) == 3:
                sizes[name] = model.checkpoint.tensors[name].held_bytes

    region_bytes = sum(sizes.values()) + GPU_WORD_BYTES  # A GPU's last word may reach past the last tensor.
    place = ffi.cast("uint8_t *", shared.region(region_bytes, wants_huge_pages=bool(sizes)))
    places = {}
    for name, size in sizes.items():
        places[name] = place
        place += size
    return places

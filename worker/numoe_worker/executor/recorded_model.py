"""One model's graphs on one worker, recorded as programs of the C library."""

from typing import Any

from numoe.checkpoint.stamps import OpenFiles
from numoe.checkpoint.weight_types import CACHE_TYPES, FLOATS
from numoe.errors import InputError
from numoe.graph import operations as ops
from numoe.graph.builder import Graph
from numoe.graph.rows import Rows, RowsShape
from numoe.graph.support import runs_on
from numoe.graph.weights import NGRAM_TABLE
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
from numoe_worker.transport.hidden_states import HiddenStates
from numoe_worker.transport.returned_states import ReturnedStates
from numoe_worker.transport.shared_memory import SharedFile, SharedMemoryTransport

_WORD_BYTES = 4  # A GPU copies whole words, and so may read this far past the last tensor.


class RecordedModel:
    """`index` is the model's place in the plan. Without a device, it runs on the CPU."""

    def __init__(
        self,
        index: int,
        model: LanguageModel,
        plan: ModelPlan,
        partition: Partition,
        shared: SharedFile,
        worker: WorkerPlan,
        device: Device | None,
        weight_memory: WeightMemory,
        hidden_states: HiddenStates | None,
        given: HostRows | None,
    ) -> None:
        self._given = given
        self._hidden_states = hidden_states
        self._index = index
        self._weight_memory = weight_memory
        self._worker = worker
        self.model = model
        self.plan = plan
        self.stages = partition.stages  # These are the stages of this host.
        has_mapped_table = any(name.startswith(NGRAM_TABLE) for name in model.checkpoint.tensors)
        reads_files = plan.buffer == "mapped" or plan.resident_fraction < 1 or has_mapped_table
        self.mapped_files = OpenFiles(model.checkpoint.stamps if reads_files else ())
        self.recorder = Recorder(shared.step_region(plan.pages, model.vocabulary), plan.step_rows)
        self.cache_settings = _cache_settings(model, plan)
        self.returned_states = ReturnedStates(
            shared, RowsShape(model.embedding.hidden, model.most_outputs), plan.step_rows
        )
        host_buffers = _map_host_buffers(shared, model, plan)
        cache_table = CacheTable(shared.region, model, plan, partition.worker) if plan.cache_shards else None
        self.backend = self._make_backend(device, host_buffers, cache_table)
        self.transport = SharedMemoryTransport(shared, self.recorder, index, partition)
        self.entry: Any = None  # If a step enters this host at this worker, this is the program that it starts.
        self._written: dict[Any, int] = {}
        for program in partition.programs():
            self._record_program(program)

    @property
    def embeds(self) -> bool:
        return self.plan.stages[0] in self.stages

    @property
    def samples(self) -> bool:
        return self.plan.stages[-1] in self.stages

    @property
    def rows_bytes(self) -> int:
        """The host's memory for rows: the worker's own buffers, and the shared ones that it fills."""
        return self.recorder.arena.allocated + sum(self._written.values())

    def _make_backend(
        self, device: Device | None, host_buffers: dict[str, Any], cache_table: CacheTable | None
    ) -> Backend:
        plan = self.plan
        checkpoint = self.model.checkpoint
        if device:
            return GpuBackend(device, self.recorder, checkpoint, self.cache_settings, host_buffers, cache_table)
        origin = (self._index, checkpoint.stamps, plan.quantize, plan.changes)
        weights = Weights(checkpoint, plan.buffer, host_buffers, self._weight_memory, origin, plan.resident_fraction)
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
            self.recorder.emit_threads(self._worker)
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
        if isinstance(operation, ops.Send):
            for rows, host in zip(operation.inputs, self.transport.inputs_of(operation.callees[0]), strict=True):
                self._write_shared(rows, host)
            for callee in operation.callees:
                self.transport.record_send(callee)
        elif isinstance(operation, ops.Receive):
            self.transport.record_wait(operation.callee)
            if operation.out:
                self.backend.read_from_host(operation.out, self.transport.result_of(operation.callee))
        elif isinstance(operation, ops.Exchange):
            self.transport.record_exchange(operation)
        elif self._given and isinstance(operation, ops.InsertGiven):
            assert isinstance(self.backend, CpuBackend)
            self.backend.record_insertion(operation, self._given)
        elif isinstance(operation, ops.ReturnStates):
            self._write_shared(operation.x, self.returned_states.rows)
        elif self._hidden_states and isinstance(operation, ops.KeepStates | ops.RecallStates):
            self._hidden_states.record(operation, self.recorder, self.backend)
        elif runs_on(self._worker.kind, operation):
            self.backend.record(operation)
        else:
            raise InputError(f"The plan gives a {self._worker.kind} worker an operation that it lacks.")

    def _write_shared(self, rows: Rows, host: HostRows) -> None:
        self._count_written(host)
        self.backend.write_to_host(rows, host)

    def _count_written(self, host: HostRows) -> None:
        size = host.shape.buffer_bytes(self.plan.step_rows)
        self._written[host.data] = max(size, self._written.get(host.data, 0))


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

    place = ffi.cast("uint8_t *", shared.region(sum(sizes.values()) + _WORD_BYTES, wants_huge_pages=bool(sizes)))
    places = {}
    for name, size in sizes.items():
        places[name] = place
        place += size
    return places

"""Records a graph for any GPU. Its operations become plain data, which a `Device` runs."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from numoe.checkpoint.tensor import Checkpoint
from numoe.graph import operations
from numoe.graph.buffers import BufferName, assign_buffers
from numoe.graph.builder import Graph
from numoe.graph.parameters import Attention, Entries, History, Pooling, Rope
from numoe.graph.rows import ROUTE_FLOATS, Rows, RowsShape, stride_of
from numoe.graph.weights import ExpertWeights, Vector
from numoe_native import ffi, lib
from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu.caches import DeviceCaches
from numoe_worker.backends.gpu.device import Device, Transfer, filled
from numoe_worker.backends.gpu.player import Player
from numoe_worker.backends.gpu.streaming import Streamer
from numoe_worker.backends.gpu.weights import DeviceWeights
from numoe_worker.backends.host.cache_table import CacheTable
from numoe_worker.backends.host.caches import HeldCache
from numoe_worker.backends.host.recorder import HostRows, Recorder
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.host.vectors import VectorReader
from numoe_worker.backends.protocol import CacheSettings

if TYPE_CHECKING:  # The checks of a GPU run without protobuf.
    from numoe.v1.worker_pb2 import ReportReply
    from numoe_worker.backends.gpu.expert_cache import ExpertCache

_ONE_AS_BITS = 0x3F800000  # This is the float32 1, for a table of int32.


class _ExpertSize(NamedTuple):
    weights: int
    bytes: int


class GpuBackend:
    def __init__(
        self,
        device: Device,
        recorder: Recorder,
        checkpoint: Checkpoint,
        cache_settings: CacheSettings,
        streamed: Mapping[str, Any] = {},
        cache_table: CacheTable | None = None,
    ) -> None:
        self._cache_table = cache_table
        self._expert_cache: ExpertCache | None = None
        if cache_table:
            from numoe_worker.backends.gpu import expert_cache  # It needs numpy, which CPU workers do without.

            self._expert_cache = expert_cache.ExpertCache(device, checkpoint, cache_table)
        self._device = device
        self._recorder = recorder
        self._tensors = checkpoint.tensors
        self._reader = VectorReader(checkpoint)
        self._weights = DeviceWeights(device, checkpoint)
        self._streamer = Streamer(device, checkpoint, streamed)
        self._player = Player(device, recorder, cache_settings, self._streamer)
        if self._expert_cache:
            self._player.before_step = self._expert_cache.start_step
        self._buffers: dict[BufferName, ops.DeviceRows] = {}
        self._places: dict[Rows, ops.DeviceRows] = {}  # These are the values of the graph that is being recorded.
        self._host_logits: HostRows | None = None
        self._caches = DeviceCaches(device, cache_settings)
        self._tables: dict[tuple[int, ...], ops.Memory] = {}
        self._expert_sizes: dict[ExpertWeights, _ExpertSize] = {}
        self._recorders: dict[type[operations.Operation], Callable[[Any], None]] = {
            operations.Norm: self._norm,
            operations.Project: self._project,
            operations.Attend: self._attend,
            operations.Recur: self._recur,
            operations.Scale: self._scale,
            operations.ScaleRoutes: self._scale_routes,
            operations.SoftCap: self._soft_cap,
            operations.Route: self._route,
            operations.Experts: self._experts,
            operations.Add: self._add,
            operations.Gate: self._gate,
            operations.Splice: self._splice,
            operations.KeepOutputs: self._keep_outputs,
            operations.Sample: self._sample,
        }

    def start_graph(self, graph: Graph) -> Graph:
        self._places = {}
        for rows, name in assign_buffers(graph).items():
            if name not in self._buffers:
                memory = self._device.allocate(name.shape.buffer_bytes(self._recorder.step_rows))
                self._buffers[name] = ops.DeviceRows(memory, rows.width, rows.only_outputs)
            self._places[rows] = self._buffers[name]
        return graph

    def record(self, operation: operations.Operation) -> None:
        self._recorders.get(type(operation), self._place)(operation)

    def read_from_host(self, rows: Rows, host: HostRows) -> None:
        if self._player.submission.ops:  # Uploads come before the operations that they are submitted with.
            self._player.end_submission()
        self._player.submission.uploads.append(self._transfer(rows, host))

    def write_to_host(self, rows: Rows, host: HostRows) -> None:
        self._player.submission.downloads.append(self._transfer(rows, host))

    @property
    def bytes_to_load(self) -> int:
        return self._weights.bytes_to_load

    def load(self, runtime: Runtime) -> Iterator[int]:
        yield from self._weights.load(runtime)
        for _ in self._device.warm_up():
            yield 0

    def memory(self) -> Counter[str]:
        return Counter(device=self._weights.held, context=self._caches.allocated)

    def held_caches(self, runtime: Runtime) -> list[HeldCache]:
        return self._caches.held(self._player)

    def add_counters(self, report: "ReportReply") -> None:
        self._player.refresh_tally()
        events = self._player.tally.events
        totals = report.operations["gpu"]
        totals.macs += events["macs"]
        totals.weight_bytes += events["weight_bytes"]
        for key, counts in self._player.tally.totals.items():
            if isinstance(key, ExpertWeights):
                rows, reads = counts
                totals.macs += rows * self._expert_sizes[key].weights
                totals.weight_bytes += reads * self._expert_sizes[key].bytes
            elif isinstance(key, int):
                report.routing[key].counts[:] = counts
        report.gpu.submissions += events["submissions"]
        report.gpu.waits += events["waits"]
        report.gpu.moved_bytes["rows"] += events["rows_bytes"]
        report.gpu.moved_bytes["steps"] += events["steps_bytes"]
        report.gpu.moved_bytes["weights"] += self._streamer.sent_bytes
        if self._expert_cache:
            report.gpu.moved_bytes["experts"] += self._expert_cache.copied_bytes
            report.expert_cache.queries += self._expert_cache.queries
            report.expert_cache.hits += self._expert_cache.hits
            report.expert_cache.read_bytes += self._expert_cache.copied_bytes

    def _norm(self, op: operations.Norm) -> None:
        weight = self._weights.vector(op.weight) if op.weight else self._table([_ONE_AS_BITS] * op.size)
        runs = op.weight.size(self._tensors) // op.size if op.weight else 1
        bias = self._weights.vector(op.bias)
        self._emit(ops.Norm(self._places[op.x], self._places[op.out], weight, op.size, op.epsilon, runs, bias))

    def _project(self, op: operations.Project) -> None:
        for matrix, out in zip(op.matrices, op.outs, strict=True):
            bias = self._weights.vector(matrix.bias)
            for slab in self._weights.matrix(matrix):
                self._emit(ops.Project(self._places[op.x], self._places[out], slab, bias))

    def _attend(self, op: operations.Attend) -> None:
        attention = replace(op.attention, rope=self._reader.divided(op.attention.rope))
        queries, keys, values, out = (self._places[x] for x in (op.queries, op.keys, op.values or op.keys, op.out))
        turns = self._turns(attention.rope)
        sinks = self._weights.vector(attention.sinks)
        choices = self._places[op.choices] if op.choices else None
        for cache in self._caches.kv(op):
            self._emit(ops.Attend(queries, keys, values, out, cache, attention, turns, sinks, choices))

    def _recur(self, op: operations.Recur) -> None:
        recurrence = op.recurrence
        vector = self._weights.vector
        self._emit(
            ops.Recur(
                self._places[op.x],
                self._places[op.out],
                recurrence,
                filter=vector(recurrence.filter),
                rates=vector(recurrence.rates),
                offsets=vector(recurrence.offsets),
                slots=self._caches.states(op),
                bias=vector(recurrence.bias),
                skips=vector(recurrence.skips),
            )
        )

    def _place(self, op: operations.Operation) -> None:
        """Records an operation that has no form of its own in ops.py. Finds memory for everything that it names."""
        memories: dict[Hashable, ops.Memory] = {}
        for value in _named_by(op):
            match value:
                case Vector():
                    memories[value] = self._weights.vector(value)
                case Rope():
                    memories[value] = self._turns(self._reader.divided(value))
                case Entries():
                    memories[value] = self._caches.entries(value)
                case History():
                    remembered = op.keys if isinstance(op, operations.AttendToEntries) else op.reads[0]
                    memories[value] = self._caches.history(value, stride_of(remembered.width))
        self._emit(ops.Placed(op, {rows: self._places[rows] for rows in (*op.reads, *op.writes)}, memories))

    def _route(self, op: operations.Route) -> None:
        counts = self._player.tally.counters(op.counted_layer, op.x.width)
        preferences = self._weights.vector(op.preferences)
        given = self._places[op.given] if op.given else None
        self._emit(ops.Route(self._places[op.x], self._places[op.out], op.routing, counts, preferences, given))

    def _experts(self, op: operations.Experts) -> None:
        names = op.experts.names
        count = len(op.experts.slices)
        held = tuple(expert for expert, columns in enumerate(op.experts.slices) if columns)
        turn = None
        if op.streamed:
            in_slabs = tuple(range(count))
            turn, slabs = self._streamer.add(names, held)
        else:
            in_slabs = op.cached or held
            slabs = [self._weights.experts(name, in_slabs) for name in names]

        tensors = [self._tensors[name] for name in names]
        self._expert_sizes[op.experts] = _ExpertSize(
            weights=sum(math.prod(tensor.shape[-2:]) for tensor in tensors),
            bytes=sum(tensor.held_bytes for tensor in tensors) // count,
        )
        biases = tuple(self._weights.biases(name, in_slabs) for name in op.experts.biases)
        places = self._cache_places(op, slabs, biases) if op.cached else self._fixed_places(op, in_slabs)
        *gates, up, down = slabs
        self._emit(
            ops.Experts(
                x=self._places[op.x],
                routes=self._places[op.routes] if op.routes else self._routes_to_first_expert(op.x.shape),
                out=self._places[op.out],
                gate=gates[0] if gates else (),
                up=up,
                down=down,
                count=count,
                places=places,
                visits=self._player.tally.counters(op.experts, 2),
                biases=biases or (None, None, None),
                activation=op.activation,
            )
        )
        if op.streamed:  # The next block's experts are sent for while these run.
            self._player.end_submission(turn)

    def _fixed_places(self, op: operations.Experts, in_slabs: tuple[int, ...]) -> ops.Memory:
        places = [-1] * len(op.experts.slices)
        for place, expert in enumerate(in_slabs):
            if op.experts.slices[expert]:
                places[expert] = place
        return self._table(places)

    def _cache_places(
        self, op: operations.Experts, slabs: list[tuple[ops.Slab, ...]], biases: tuple[ops.Memory, ...]
    ) -> ops.Memory:
        from numoe_worker.backends.gpu.expert_cache import CachedLayer

        assert self._expert_cache
        assert self._cache_table
        layer = self._cache_table.layer_of(op.experts)
        assert layer is not None
        experts = op.experts
        slabs_by_name = dict(zip(experts.names, slabs, strict=True))
        biases_by_name = dict(zip(experts.biases, biases, strict=True))
        memory = CachedLayer(slabs_by_name, biases_by_name)
        cacheable = [expert for expert, columns in enumerate(experts.slices) if columns]
        return self._expert_cache.add_layer(layer, memory, cacheable, op.cached, op.top_k)

    def _add(self, op: operations.Add) -> None:
        self._emit(ops.Add(self._places[op.x], self._places[op.addend], op.scale))

    def _scale(self, op: operations.Scale) -> None:
        kind = ops.RescaleKind.BY_ROW if op.is_by_row else ops.RescaleKind.BY_FACTOR
        self._emit(ops.Rescale(self._places[op.x], kind, self._weights.vector(op.factor)))

    def _scale_routes(self, op: operations.ScaleRoutes) -> None:
        self._emit(ops.Rescale(self._places[op.x], ops.RescaleKind.ROUTES, self._weights.vector(op.factors)))

    def _soft_cap(self, op: operations.SoftCap) -> None:
        self._emit(ops.Rescale(self._places[op.x], ops.RescaleKind.SOFT_CAP, limit=op.limit))

    def _gate(self, op: operations.Gate) -> None:
        self._emit(ops.Gate(self._places[op.x], self._places[op.by], op.is_silu))

    def _splice(self, op: operations.Splice) -> None:
        self._emit(ops.Splice(self._places[op.x], self._places[op.out], op.heads, op.size, op.x_at, op.out_at))

    def _keep_outputs(self, op: operations.KeepOutputs) -> None:
        self._emit(ops.KeepOutputs(self._places[op.x], self._places[op.out]))

    def _sample(self, op: operations.Sample) -> None:
        """The host samples, so that a seed gives the same text wherever the logits come from."""
        recorder = self._recorder
        if self._host_logits is None:
            self._host_logits = recorder.allocate_rows(op.logits.shape)
        self.write_to_host(op.logits, self._host_logits)
        fields = vars(op) | {"logits": self._host_logits}
        recorder.emit("sample", lib.NM_SAMPLE, "NmSample", step=recorder.step, **fields)
        if op.probability_scale:
            self.read_from_host(op.logits, self._host_logits)

    def _emit(self, op: ops.Op) -> None:
        self._player.submission.ops.append(op)

    def _transfer(self, rows: Rows, host: HostRows) -> Transfer:
        view = memoryview(ffi.buffer(host.data, host.shape.buffer_bytes(self._recorder.step_rows)))
        self._device.pin(view)
        return self._places[rows], view

    def _table(self, values: list[int]) -> ops.Memory:
        key = tuple(values)
        if key not in self._tables:
            self._tables[key] = filled(self._device, array("i", values))
        return self._tables[key]

    def _turns(self, rope: Rope) -> ops.Memory:
        """Returns a table of int32: each frequency in 2^-32 of a turn, and then any axes of the rope's pairs.

        No memory may be empty, so a rope that turns nothing gets a single frequency of 0.
        """
        fractions = [round(frequency / math.tau * 2**32) for frequency in rope.frequencies or (0.0,)]
        return self._table([(fraction + 2**31) % 2**32 - 2**31 for fraction in fractions] + list(rope.axes))

    def _routes_to_first_expert(self, shape: RowsShape) -> ops.DeviceRows:
        row = [0] * stride_of(ROUTE_FLOATS)
        row[1] = _ONE_AS_BITS
        return ops.DeviceRows(self._table(row * self._recorder.step_rows), ROUTE_FLOATS, shape.only_outputs)


def _named_by(op: operations.Operation) -> list[object]:
    """Returns the values of the operation's fields, and then those of its settings' fields."""
    own = list(vars(op).values())
    settings = [value for value in own if isinstance(value, Attention | Pooling)]
    return own + [value for each in settings for value in vars(each).values()]

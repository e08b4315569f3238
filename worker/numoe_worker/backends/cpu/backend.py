"""Records a graph as operations of the C library."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from numoe.graph import operations as ops
from numoe.graph.buffers import BufferName, assign_buffers
from numoe.graph.builder import Graph
from numoe.graph.parameters import Activation, ClampedSwiglu, Geglu, Rope
from numoe.graph.rows import FLOAT_BYTES, ROUTE_FLOATS, Rows
from numoe_native import ffi, lib
from numoe_worker.backends.cpu import fusion
from numoe_worker.backends.cpu.weights import Weights
from numoe_worker.backends.host.caches import HeldCache, page_spans, state_spans
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.recorder import HostRows, Recorder
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.protocol import CacheSettings

if TYPE_CHECKING:  # The checks of a GPU run without protobuf.
    from numoe.v1.worker_pb2 import ReportReply

_FIRST_EXPERT = ffi.new("NmRoute *", (0, 1.0))  # With a stride of 0, every row has this route.


class _Cache(NamedTuple):
    op: ops.Attend | ops.DeltaNet  # This is the first operation that uses it.
    data: Any
    item_bytes: int  # This is the size of a page or a slot.


class CpuBackend:
    def __init__(self, recorder: Recorder, weights: Weights, cache_settings: CacheSettings) -> None:
        self.weights = weights
        self._recorder = recorder
        self._cache_settings = cache_settings
        self._buffers: dict[BufferName, HostRows] = {}
        self._places: dict[Rows, HostRows] = {}  # These are the values of the graph that is being recorded.
        self._cache_arena = Arena()
        self._caches: dict[str, _Cache] = {}
        self._ropes: dict[Rope, Any] = {}
        self._expert_tokens: dict[int, Any] = {}
        self._recorders: dict[type[ops.Operation], Callable[[Any], None]] = {
            ops.Embed: self._embed,
            ops.Norm: self._norm,
            ops.UnitNorm: self._unit_norm,
            fusion.ProjectInto: self._project,
            ops.Attend: self._attend,
            fusion.NormedAttend: self._attend,
            ops.Reweigh: self._reweigh,
            ops.DeltaNet: self._delta_net,
            fusion.GatedDeltaNet: self._delta_net,
            ops.Route: self._route,
            ops.ScaleRoutes: self._scale_routes,
            ops.Experts: self._experts,
            fusion.ExpertsWithShared: self._experts,
            ops.Add: self._add,
            ops.Sum: self._sum,
            fusion.AddSum: self._add_sum,
            ops.Scale: self._scale,
            ops.SoftCap: self._soft_cap,
            ops.Gate: self._gate,
            ops.Splice: self._splice,
            ops.KeepOutputs: self._keep_outputs,
            ops.Sample: self._sample,
        }

    def supports(self, operation: ops.Operation) -> bool:
        return type(operation) in self._recorders

    def start_graph(self, graph: Graph) -> Graph:
        graph = fusion.fuse(graph, self.weights.tensors)
        self._places = {}
        for rows, name in assign_buffers(graph, placed=graph.handed_in).items():
            if name not in self._buffers:
                self._buffers[name] = self._recorder.allocate_rows(name.shape)
            self._places[rows] = self._buffers[name]
        return graph

    def record(self, operation: ops.Operation) -> None:
        self._recorders[type(operation)](operation)

    def read_from_host(self, rows: Rows, host: HostRows) -> None:
        self._places[rows] = host

    def write_to_host(self, rows: Rows, host: HostRows) -> None:
        if self._places[rows].data != host.data:
            self._emit("copy", lib.NM_COPY, "NmCopy", in_=rows, out=host)

    @property
    def bytes_to_load(self) -> int:
        return self.weights.bytes_to_load

    def load(self, runtime: Runtime) -> Iterator[int]:
        return self.weights.load(runtime)

    def memory(self) -> Counter[str]:
        return self.weights.held + Counter(context=self._cache_arena.allocated)

    def held_caches(self, runtime: Runtime) -> list[HeldCache]:
        return [_held_cache(cache, runtime.isa) for cache in self._caches.values()]

    def add_counters(self, report: "ReportReply") -> None:
        for layer, counts in self._expert_tokens.items():
            report.routing[layer].counts[:] = list(counts)

    def _embed(self, op: ops.Embed) -> None:
        self._emit(
            "embed",
            lib.NM_EMBED,
            "NmEmbed",
            step=self._recorder.step,
            table=self.weights.matrix(op.table),
            first_token=op.table.columns.start if op.table.columns else 0,
            scale=op.scale,
            out=op.out,
        )

    def _norm(self, op: ops.Norm) -> None:
        weight = self.weights.vector(op.weight)
        self._emit(
            "norm", lib.NM_NORM, "NmNorm", in_=op.x, out=op.out, weight=weight, size=len(weight), epsilon=op.epsilon
        )

    def _unit_norm(self, op: ops.UnitNorm) -> None:
        ones = self._recorder.keep(ffi.new("float[]", [1.0] * op.size))
        self._emit("norm", lib.NM_NORM, "NmNorm", in_=op.x, out=op.out, weight=ones, size=op.size, epsilon=op.epsilon)

    def _project(self, op: fusion.ProjectInto) -> None:
        for first in range(0, len(op.matrices), lib.NM_MAX_PROJECTIONS):
            group = slice(first, first + lib.NM_MAX_PROJECTIONS)
            matrices = op.matrices[group]
            placed = [self.weights.matrix(matrix) for matrix in matrices]
            stems = dict.fromkeys(matrix.name.split(".")[-2] for matrix in matrices)
            self._emit(
                "+".join(stems),
                lib.NM_PROJECT,
                "NmProject",
                in_=op.x,
                count=len(placed),
                matrices=placed,
                outs=[self._struct_of_columns(out) for out in op.outs[group]],
                biases=[self.weights.vector(matrix.bias) for matrix in matrices],
                heads=op.x.width // placed[0].depth,
            )

    def _attend(self, op: ops.Attend) -> None:
        attention = op.attention
        settings = self._cache_settings
        is_latent = op.values is None
        value_type = settings.key_type if is_latent else settings.value_type
        fields = (ffi.NULL, op.kv_heads, attention.head_size, settings.key_type.number, value_type.number, is_latent)
        cache = ffi.new("NmCache *", fields)
        norms = {}
        if isinstance(op, fusion.NormedAttend):
            norms = {"query_norm": self._head_norm(op.query_norm), "key_norm": self._head_norm(op.key_norm)}
        division = {}
        if op.log_sums:
            division = {"part": attention.context.number, "parts": attention.context.parts, "log_sums": op.log_sums}
        cache.data = self._cache(op, settings.pages, lib.nm_cache_page_bytes(cache))
        self._emit(
            "attention",
            lib.NM_ATTEND,
            "NmAttend",
            step=self._recorder.step,
            queries=op.queries,
            keys=op.keys,
            values=op.values or op.keys,
            out=op.out,
            cache=cache[0],
            scale=attention.scale,
            rope=self._rope(attention.rope),
            rope_at=attention.rope_at,
            window=attention.window,
            sinks=self.weights.vector(attention.sinks),
            is_precise=settings.is_precise,
            **norms,
            **division,
        )

    def _reweigh(self, op: ops.Reweigh) -> None:
        self._emit(
            "attention",
            lib.NM_REWEIGH,
            "NmReweigh",
            rows=op.x,
            log_sums=op.log_sums,
            all_log_sums=self._pointers_to(op.all_log_sums),
            parts=len(op.all_log_sums),
        )

    def _delta_net(self, op: ops.DeltaNet) -> None:
        recurrence = op.recurrence
        sizes = vars(recurrence.delta)
        slot_bytes = lib.nm_slot_bytes(ffi.new("NmDeltaNet *", {**sizes, "in": self._struct_of(op.x)}))
        slots = self._cache(op, self._cache_settings.slots, slot_bytes)
        gating = {}
        if isinstance(op, fusion.GatedDeltaNet):
            gating = {"norm": self._head_norm(op.norm), "gates": op.gates}
        self._emit(
            "delta-net",
            lib.NM_DELTA_NET,
            "NmDeltaNet",
            step=self._recorder.step,
            in_=op.x,
            out=op.out,
            filter=self.weights.vector(recurrence.filter),
            rates=self.weights.vector(recurrence.rates),
            offsets=self.weights.vector(recurrence.offsets),
            slots=ffi.cast("float *", slots),
            **sizes,
            **gating,
        )

    def _route(self, op: ops.Route) -> None:
        expert_tokens = ffi.NULL
        if op.counted_layer is not None:
            expert_tokens = self._expert_tokens.setdefault(op.counted_layer, ffi.new("uint64_t[]", op.x.width))
        self._emit(
            "top-k",
            lib.NM_ROUTE,
            "NmRouting",
            logits=op.x,
            routes=op.out,
            preferences=self.weights.vector(op.preferences),
            expert_tokens=expert_tokens,
            **vars(op.routing),
        )

    def _scale_routes(self, op: ops.ScaleRoutes) -> None:
        self._emit("top-k", lib.NM_SCALE_ROUTES, "NmScale", rows=op.x, factors=self.weights.vector(op.factors))

    def _experts(self, op: ops.Experts) -> None:
        shared = {}
        if isinstance(op, fusion.ExpertsWithShared):
            shared = {"shared": self.weights.experts(op.shared.experts), "shared_routes": self._routes_of(op.shared)}
        experts = self.weights.experts(op.experts)
        self._emit(
            op.label,
            lib.NM_EXPERTS,
            "NmExperts",
            in_=op.x,
            routes=self._routes_of(op),
            out=op.out,
            top_k=op.top_k,
            expert_count=len(experts),
            experts=experts,
            activation=_activation_fields(op.activation),
            **shared,
        )

    def _add(self, op: ops.Add) -> None:
        self._emit("add", lib.NM_ADD, "NmAdd", in_=op.addend, out=op.x, scale=op.scale)

    def _sum(self, op: ops.Sum) -> None:
        self._emit_sum(op.terms, out=op.out)

    def _add_sum(self, op: fusion.AddSum) -> None:
        self._emit_sum(op.terms, out=op.x, accumulates=True, scale=op.scale)

    def _emit_sum(self, terms: tuple[Rows, ...], **fields: Any) -> None:
        self._emit("add", lib.NM_SUM, "NmSum", terms=self._pointers_to(terms), count=len(terms), **fields)

    def _scale(self, op: ops.Scale) -> None:
        self._emit("scale", lib.NM_SCALE, "NmScale", rows=op.x, factors=self.weights.vector(op.factor))

    def _soft_cap(self, op: ops.SoftCap) -> None:
        self._emit("soft cap", lib.NM_SOFT_CAP, "NmSoftCap", rows=op.x, limit=op.limit)

    def _gate(self, op: ops.Gate) -> None:
        self._emit("gate", lib.NM_GATE, "NmGate", in_=op.by, out=op.x, is_silu=op.is_silu)

    def _splice(self, op: ops.Splice) -> None:
        self._emit(
            "copy",
            lib.NM_SPLICE,
            "NmSplice",
            in_=op.x,
            out=op.out,
            runs=op.heads,
            size=op.size,
            in_at=op.x_at,
            out_at=op.out_at,
        )

    def _keep_outputs(self, op: ops.KeepOutputs) -> None:
        self._emit("copy", lib.NM_COPY, "NmCopy", in_=op.x, out=op.out, step=self._recorder.step)

    def _sample(self, op: ops.Sample) -> None:
        self._emit("sample", lib.NM_SAMPLE, "NmSample", step=self._recorder.step, logits=op.logits, scale=op.scale)

    def _emit(self, label: str, kind: int, struct: str, /, **arguments: Any) -> None:
        """Values of the graph stand for their places."""
        fields = {name: self._places[value] if isinstance(value, Rows) else value for name, value in arguments.items()}
        self._recorder.emit(label, kind, struct, **fields)

    def _pointers_to(self, values: tuple[Rows, ...]) -> Any:
        return self._recorder.keep(ffi.new("float *[]", [self._places[rows].data for rows in values]))

    def _struct_of(self, rows: Rows) -> tuple[Any, ...]:
        return self._recorder.struct_of(self._places[rows])

    def _struct_of_columns(self, columns: fusion.Columns) -> tuple[Any, ...]:
        data, *rest = self._struct_of(columns.rows)
        return (data + columns.first, *rest)

    def _routes_of(self, op: ops.Experts) -> tuple[Any, ...]:
        if op.routes:
            return self._struct_of(op.routes)
        return (ffi.cast("float *", _FIRST_EXPERT), self._recorder.row_count_of(op.x.shape), ROUTE_FLOATS, 0)

    def _head_norm(self, norm: ops.Norm) -> tuple[Any, float]:
        return self.weights.vector(norm.weight), norm.epsilon

    def _cache(self, op: ops.Attend | ops.DeltaNet, items: int, item_bytes: int) -> Any:
        if op.cache not in self._caches:
            self._caches[op.cache] = _Cache(op, self._cache_arena.allocate(items * item_bytes), item_bytes)
        return self._caches[op.cache].data

    def _rope(self, rope: Rope) -> Any:
        """Layers with the same rope share one NmRope, so that a step computes its angles once."""
        if rope not in self._ropes:
            recorder = self._recorder
            frequencies = recorder.keep(ffi.new("float[]", self.weights.reader.divided(rope).frequencies))
            angles = recorder.arena.allocate(FLOAT_BYTES * 2 * rope.size * recorder.step_rows, "float")
            fields = (frequencies, rope.size, rope.adjacent, rope.magnitude, angles)
            self._ropes[rope] = recorder.keep(ffi.new("NmRope *", fields))
        return self._ropes[rope]


def _held_cache(cache: _Cache, isa: str) -> HeldCache:
    """Each instruction set encodes the pages in the form that it multiplies fastest."""
    op = cache.op
    name = f"{op.cache} {isa}"
    if isinstance(op, ops.Attend):
        spans = page_spans(name, op.attention.first_kv_head, op.kv_heads, cache.item_bytes)
    else:
        spans = state_spans(name, op)
    return HeldCache(
        isinstance(op, ops.DeltaNet),
        cache.item_bytes,
        spans,
        read_bytes=lambda offset, size: memoryview(ffi.buffer(cache.data + offset, size)),
        write_bytes=lambda offset, data: ffi.memmove(cache.data + offset, data, len(data)),
    )


def _activation_fields(activation: Activation) -> dict[str, Any]:
    if isinstance(activation, ClampedSwiglu):
        return {"kind": lib.NM_CLAMPED_SWIGLU, "limit": activation.limit, "slope": activation.slope}
    if isinstance(activation, Geglu):
        return {"kind": lib.NM_GEGLU}
    return {"kind": lib.NM_SWIGLU}

"""Records a graph as operations of the C library."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from numoe.graph import operations as ops
from numoe.graph.buffers import BufferName, assign_buffers
from numoe.graph.builder import Graph
from numoe.graph.parameters import Rope
from numoe.graph.rows import FLOAT_BYTES, ROUTE_FLOATS, Rows
from numoe_native import ffi, lib
from numoe_worker.backends.cpu import fusion
from numoe_worker.backends.cpu.caches import Caches
from numoe_worker.backends.cpu.weights import Weights
from numoe_worker.backends.host.cache_table import CacheTable
from numoe_worker.backends.host.caches import HeldCache
from numoe_worker.backends.host.recorder import HostRows, Recorder
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.protocol import CacheSettings

if TYPE_CHECKING:  # The checks of a GPU run without protobuf.
    from numoe.v1.worker_pb2 import ReportReply

_FIRST_EXPERT = ffi.new("NmRoute *", (0, 1.0))  # With a stride of 0, every row has this route.


class CpuBackend:
    def __init__(
        self, recorder: Recorder, weights: Weights, cache_settings: CacheSettings, cache_table: CacheTable | None = None
    ) -> None:
        self._cache_table = cache_table
        self.weights = weights
        self._recorder = recorder
        self._is_precise = cache_settings.is_precise
        self._buffers: dict[BufferName, HostRows] = {}
        self._places: dict[Rows, HostRows] = {}  # These are the values of the graph that is being recorded.
        self._caches = Caches(cache_settings)
        self._vectors_of_ones: dict[int, Any] = {}
        self._ropes: dict[Rope, Any] = {}
        self._expert_tokens: dict[int, Any] = {}
        self._recorders: dict[type[ops.Operation], Callable[[Any], None]] = {
            ops.Embed: self._embed,
            ops.Norm: self._norm,
            ops.Gelu: self._gelu,
            fusion.ProjectInto: self._project,
            ops.Attend: self._attend,
            fusion.NormedAttend: self._attend,
            ops.Reweigh: self._reweigh,
            ops.AttendToEntries: self._attend_to_entries,
            ops.Rotate: self._rotate,
            ops.Remember: self._remember,
            ops.Pool: self._pool,
            ops.Choose: self._choose,
            ops.Convolve: self._convolve,
            ops.LookUpNGrams: self._look_up_ngrams,
            ops.MergeStreams: self._merge_streams,
            ops.UpdateStreams: self._update_streams,
            ops.MatchStreams: self._match_streams,
            ops.Recur: self._recur,
            fusion.GatedRecur: self._recur,
            ops.Route: self._route,
            ops.ScaleRoutes: self._scale_routes,
            ops.Experts: self._experts,
            fusion.ExpertsWithShared: self._experts,
            ops.Add: self._add,
            ops.Sum: self._sum,
            fusion.AddSum: self._add_sum,
            ops.Scale: self._scale,
            ops.SoftCap: self._soft_cap,
            ops.CopyGivenRows: self._copy_given_rows,
            ops.Gate: self._gate,
            ops.Splice: self._splice,
            ops.KeepOutputs: self._keep_outputs,
            ops.Sample: self._sample,
        }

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
        return self.weights.held + Counter(context=self._caches.allocated)

    def held_caches(self, runtime: Runtime) -> list[HeldCache]:
        return self._caches.held(runtime.isa)

    def add_counters(self, report: "ReportReply") -> None:
        for layer, counts in self._expert_tokens.items():
            report.routing[layer].counts[:] = list(counts)
        if self.weights.store:
            store = self.weights.store.native
            report.expert_cache.queries += store.queries
            report.expert_cache.hits += store.hits
            report.expert_cache.read_bytes += store.read_bytes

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
        weight = self.weights.vector(op.weight) if op.weight else self._ones(op.size)
        self._emit(
            "norm",
            lib.NM_NORM,
            "NmNorm",
            in_=op.x,
            out=op.out,
            weight=weight,
            size=op.size,
            weight_size=len(weight),
            epsilon=op.epsilon,
            bias=self.weights.vector(op.bias),
        )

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
        fields: dict[str, Any] = {}
        if isinstance(op, fusion.NormedAttend):
            fields |= {"query_norm": self._head_norm(op.query_norm), "key_norm": self._head_norm(op.key_norm)}
        if op.log_sums:
            fields |= {"part": attention.context.number, "parts": attention.context.parts, "log_sums": op.log_sums}
        if op.choices:
            fields["sparse"] = {"choices": self._struct_of(op.choices), "entries": {"ratio": attention.ratio}}
        self._emit_attention(
            op, values=op.values or op.keys, cache=self._caches.kv(op), window=attention.window, **fields
        )

    def _attend_to_entries(self, op: ops.AttendToEntries) -> None:
        size = op.attention.head_size
        sparse = {"window": op.attention.window, "history": self._caches.history(op.history, op.keys)}
        if op.entries:
            sparse["entries"] = self._caches.entries(op.entries)
        if op.choices:
            sparse["choices"] = self._struct_of(op.choices)
        no_cache = (ffi.NULL, 1, size, size, lib.NM_F16, lib.NM_F16, True)
        self._emit_attention(op, cache=no_cache, query_norm=(self._ones(size), op.epsilon), sparse=sparse)

    def _emit_attention(self, op: ops.Attend | ops.AttendToEntries, **fields: Any) -> None:
        attention = op.attention
        self._emit_in_step(
            "attention",
            lib.NM_ATTEND,
            "NmAttend",
            queries=op.queries,
            keys=op.keys,
            out=op.out,
            scale=attention.scale,
            rope=self._rope(attention.rope),
            rope_at=attention.rope_at,
            sinks=self.weights.vector(attention.sinks),
            is_precise=self._is_precise,
            sees_ahead=attention.sees_ahead,
            **fields,
        )

    def _rotate(self, op: ops.Rotate) -> None:
        rope = self._rope(op.rope)
        self._emit_in_step(
            "rope", lib.NM_ROTATE, "NmRotate", rows=op.x, rope=rope, head_size=op.head_size, rope_at=op.rope_at
        )

    def _remember(self, op: ops.Remember) -> None:
        self._emit_in_step(
            "copy", lib.NM_REMEMBER, "NmRemember", in_=op.x, history=self._caches.history(op.history, op.x)
        )

    def _pool(self, op: ops.Pool) -> None:
        pooling = op.pooling
        self._emit_in_step(
            "pool",
            lib.NM_POOL,
            "NmPool",
            in_=op.x,
            history=self._caches.history(op.history, op.x) if op.history else {},
            entries=self._caches.entries(op.entries),
            place_logits=self.weights.vector(pooling.place_logits),
            overlaps=pooling.overlaps,
            norm=(self.weights.vector(pooling.norm), pooling.epsilon),
            rope=self._rope(pooling.rope),
            rope_at=pooling.rope_at,
        )

    def _choose(self, op: ops.Choose) -> None:
        self._emit_in_step(
            "indexer",
            lib.NM_CHOOSE,
            "NmChoose",
            queries=op.x,
            weights=op.head_weights or {},
            out=op.out,
            entries=self._caches.entries(op.entries),
            is_precise=self._is_precise,
        )

    def _convolve(self, op: ops.Convolve) -> None:
        self._emit_in_step(
            "n-grams",
            lib.NM_CONVOLVE,
            "NmConvolve",
            in_=op.x,
            out=op.out,
            history=self._caches.history(op.history, op.x),
            filter=self.weights.vector(op.filter),
            taps=op.taps,
            dilation=op.dilation,
        )

    def _look_up_ngrams(self, op: ops.LookUpNGrams) -> None:
        hashes = op.hashes
        arrays = {name: getattr(hashes, name) for name in ("multipliers", "offsets", "sizes")}
        self._emit_in_step(
            "n-grams",
            lib.NM_NGRAMS,
            "NmNGrams",
            tokens=op.tokens,
            out=op.out,
            history=self._caches.history(op.history, op.tokens),
            parts=self.weights.mapped_table(op.table),
            heads=len(hashes.sizes),
            heads_per_order=len(hashes.sizes) // (len(hashes.multipliers) - 1),
            separator=hashes.separator,
            **{name: self._recorder.keep(ffi.new("uint64_t[]", values)) for name, values in arrays.items()},
        )

    def _merge_streams(self, op: ops.MergeStreams) -> None:
        gates: object = op.gates or {}
        self._emit(
            "streams", lib.NM_MERGE_STREAMS, "NmMergeStreams", in_=op.x, gates=gates, out=op.out, epsilon=op.epsilon
        )

    def _update_streams(self, op: ops.UpdateStreams) -> None:
        self._emit(
            "streams",
            lib.NM_UPDATE_STREAMS,
            "NmUpdateStreams",
            rows=op.x,
            addend=op.addend,
            gates=op.gates,
            gates_at=op.gates_at,
            iterations=op.iterations,
            epsilon=op.epsilon,
        )

    def _match_streams(self, op: ops.MatchStreams) -> None:
        self._emit(
            "n-grams", lib.NM_MATCH_STREAMS, "NmMatchStreams", in_=op.x, keys=op.keys, values=op.values, out=op.out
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

    def _recur(self, op: ops.Recur) -> None:
        recurrence = op.recurrence
        gating = {}
        if isinstance(op, fusion.GatedRecur):
            gating = {"norm": self._head_norm(op.norm), "gates": op.gates, "gates_by_silu": op.is_silu}
        self._emit_in_step(
            "recurrence",
            lib.NM_RECUR,
            "NmRecur",
            in_=op.x,
            out=op.out,
            filter=self.weights.vector(recurrence.filter),
            bias=self.weights.vector(recurrence.bias),
            rates=self.weights.vector(recurrence.rates),
            offsets=self.weights.vector(recurrence.offsets),
            skips=self.weights.vector(recurrence.skips),
            lowest_log_decay=recurrence.lowest_log_decay,
            slots=self._caches.states(op),
            **vars(recurrence.heads),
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
            given=op.given or {},
            **vars(op.routing),
        )

    def _scale_routes(self, op: ops.ScaleRoutes) -> None:
        self._emit("top-k", lib.NM_SCALE_ROUTES, "NmScale", rows=op.x, factors=self.weights.vector(op.factors))

    def _experts(self, op: ops.Experts) -> None:
        options: dict[str, Any] = {}
        if isinstance(op, fusion.ExpertsWithShared):
            options = {"shared": self.weights.experts(op.shared.experts), "shared_routes": self._routes_of(op.shared)}
        experts = self.weights.experts(op.experts)
        if self.weights.store and op.experts in self.weights.stored:
            options |= {"store": self.weights.store.native, "stored": self.weights.stored[op.experts]}
        if self._cache_table:
            options |= self._cache_table.fields_for(op.experts)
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
            activation=vars(op.activation),
            **options,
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
        step = self._recorder.step if op.is_by_row else ffi.NULL
        self._emit("scale", lib.NM_SCALE, "NmScale", rows=op.x, factors=self.weights.vector(op.factor), step=step)

    def _soft_cap(self, op: ops.SoftCap) -> None:
        self._emit("soft cap", lib.NM_SOFT_CAP, "NmSoftCap", rows=op.x, limit=op.limit)

    def _gelu(self, op: ops.Gelu) -> None:
        self._emit("gelu", lib.NM_GELU, "NmGelu", rows=op.x)

    def record_insertion(self, op: ops.InsertGiven, given: HostRows) -> None:
        self._emit_in_step("copy", lib.NM_INSERT, "NmInsert", given=given, out=op.x, at=op.at, keeps_text=op.keeps_text)

    def _copy_given_rows(self, op: ops.CopyGivenRows) -> None:
        self._emit_in_step("copy", lib.NM_INSERT, "NmInsert", given=op.source, out=op.x, keeps_text=True)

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
        self._emit_in_step("sample", lib.NM_SAMPLE, "NmSample", **vars(op))

    def _emit(self, label: str, kind: int, struct: str, /, **arguments: Any) -> None:
        """Values of the graph stand for their places."""
        fields = {name: self._places[value] if isinstance(value, Rows) else value for name, value in arguments.items()}
        self._recorder.emit(label, kind, struct, **fields)

    def _emit_in_step(self, label: str, kind: int, struct: str, /, **arguments: Any) -> None:
        self._emit(label, kind, struct, step=self._recorder.step, **arguments)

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

    def _ones(self, count: int) -> Any:
        if count not in self._vectors_of_ones:
            self._vectors_of_ones[count] = ffi.new("float[]", [1.0] * count)
        return self._vectors_of_ones[count]

    def _rope(self, rope: Rope) -> Any:
        """Layers with the same rope share one NmRope, so that a step computes its angles once."""
        if rope not in self._ropes:
            recorder = self._recorder
            frequencies = recorder.keep(ffi.new("float[]", self.weights.reader.divided(rope).frequencies))
            angles = recorder.arena.allocate(FLOAT_BYTES * 2 * rope.size * recorder.step_rows, "float")
            axes = recorder.keep(ffi.new("int32_t[]", rope.axes)) if rope.axes else ffi.NULL
            fields = (frequencies, rope.size, rope.adjacent, rope.magnitude, angles, axes)
            self._ropes[rope] = recorder.keep(ffi.new("NmRope *", fields))
        return self._ropes[rope]

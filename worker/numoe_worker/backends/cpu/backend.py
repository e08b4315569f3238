"""The `Backend` protocol as operations of the C library."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from numoe.checkpoint.config import Rope, Routing
from numoe.plan import Shard
from numoe_native import ffi, lib
from numoe_worker.backends.cpu.weights import Weights
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.recorder import Recorder, Rows
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.protocol import Attention, Experts, Matrix, Recurrence, Room, Vector, spliced

if TYPE_CHECKING:  # The checks of a GPU run without protobuf.
    from numoe.v1.worker_pb2 import ReportReply

ROUTE_FLOATS = ffi.sizeof("NmRoute") // ffi.sizeof("float")
_ONLY_ROUTE = ffi.new("NmRoute *", (0, 1.0))  # With a stride of 0, every row has it.


class CpuBackend:
    def __init__(self, recorder: Recorder, weights: Weights, room: Room) -> None:
        self._cache = Arena()
        self._caches: dict[int, Any] = {}
        self._expert_tokens: dict[int, Any] = {}
        self._recorder, self._weights, self._room = recorder, weights, room
        self._emit, self._rows, self._step = recorder.emit, recorder.rows, recorder.step
        self._ropes: dict[Rope, Any] = {}

    @property
    def bytes_to_load(self) -> int:
        return self._weights.bytes_to_load

    @property
    def matrices(self) -> list[Any]:
        return self._weights.matrices

    def load(self, runtime: Runtime) -> Iterator[int]:
        return self._weights.load(runtime)

    def memory(self) -> Counter[str]:
        return self._weights.held + Counter(context=self._cache.allocated)

    def add_counters(self, report: "ReportReply") -> None:
        for layer, counts in self._expert_tokens.items():
            report.routing[layer].counts[:] = list(counts)

    def from_host(self, rows: Rows) -> Rows:
        return rows

    def to_host(self, x: Rows, rows: Rows) -> None:
        if x.data != rows.data:
            self._recorder.copy(x, rows)

    def embed(self, table: Matrix, scale: float) -> Rows:
        packed = self._weights.matrix(table)
        out = self._rows(packed.depth, self._recorder.all_rows)
        first = table.columns.start if table.columns else 0
        self._emit(
            "embed", lib.NM_EMBED, "NmEmbed", step=self._step, table=packed, first_token=first, scale=scale, out=out
        )
        return out

    def norm(self, x: Rows, weight: str, epsilon: float) -> Rows:
        floats, out = self._weights.vector(Vector(weight)), self._rows(x.width, x.count)
        self._emit("norm", lib.NM_NORM, "NmNorm", in_=x, out=out, weight=floats, size=len(floats), epsilon=epsilon)
        return out

    def project(self, x: Rows, *matrices: Matrix) -> list[Rows]:
        if len(matrices) > (most := lib.NM_MAX_PROJECTIONS):
            return self.project(x, *matrices[:most]) + self.project(x, *matrices[most:])
        packed = [self._weights.matrix(matrix) for matrix in matrices]
        outs = [self._rows(matrix.columns, x.count) for matrix in packed]
        self._emit(
            "+".join(dict.fromkeys(matrix.name.split(".")[-2] for matrix in matrices)),
            lib.NM_PROJECT,
            "NmProject",
            in_=x,
            count=len(packed),
            matrices=packed,
            outs=[out.struct for out in outs],
            biases=[self._weights.vector(matrix.bias) for matrix in matrices],
            heads=x.width // packed[0].depth,
        )
        return outs

    def attend(self, queries: Rows, keys: Rows, values: Rows | None, attention: Attention, layer: int) -> Rows:
        size, room = attention.head_size, self._room
        out = self._rows(queries.width // size * (attention.latent_size or size), queries.count)
        types = room.key_type.number, (room.value_type if values else room.key_type).number
        cache = ffi.new("NmCache *", (ffi.NULL, keys.width // size, size, *types, values is None))
        cache.data = self._kept_for(layer, room.pages * lib.nm_cache_page_bytes(cache))
        self._emit(
            "attention",
            lib.NM_ATTEND,
            "NmAttend",
            step=self._step,
            queries=queries,
            keys=keys,
            values=values or keys,
            is_precise=room.is_precise,
            out=out,
            cache=cache[0],
            scale=attention.scale,
            rope=self._rope(attention.rope),
            rope_at=attention.rope_at,
            window=attention.window,
            sinks=self._weights.vector(attention.sinks),
        )
        return out

    def recur(self, x: Rows, recurrence: Recurrence, layer: int) -> Rows:
        delta, vectors = recurrence.delta, ("filter", "rates", "offsets")
        out = self._rows(delta.value_heads * delta.head_size, x.count)
        fields = asdict(delta) | {name: self._weights.vector(getattr(recurrence, name)) for name in vectors}
        size = self._room.slots * lib.nm_slot_bytes(ffi.new("NmDeltaNet *", fields | {"in": x.struct}))
        slots = ffi.cast("float *", self._kept_for(layer, size))
        self._emit("delta-net", lib.NM_DELTA_NET, "NmDeltaNet", step=self._step, in_=x, out=out, slots=slots, **fields)
        return out

    def route(
        self, x: Rows, router: Matrix, routing: Routing, layer: int | None, preferences: Vector | None = None
    ) -> Rows:
        (logits,), routes = self.project(x, router), self._rows(ROUTE_FLOATS * routing.top_k, x.count)
        if layer is not None:
            self._expert_tokens.setdefault(layer, ffi.new("uint64_t[]", logits.width))
        self._emit(
            "top-k",
            lib.NM_ROUTE,
            "NmRouting",
            logits=logits,
            routes=routes,
            preferences=self._weights.vector(preferences),
            expert_tokens=ffi.NULL if layer is None else self._expert_tokens[layer],
            **asdict(routing),
        )
        return routes

    def experts(self, x: Rows, routes: Rows | None, experts: Experts, shard: Shard) -> Rows:
        held, out = self._weights.experts(experts, shard), self._rows(x.width, x.count)
        self._emit(
            shard.kind,
            lib.NM_EXPERTS,
            "NmExperts",
            in_=x,
            routes=routes or (ffi.cast("float *", _ONLY_ROUTE), x.count, ROUTE_FLOATS, 0),
            out=out,
            top_k=routes.width // ROUTE_FLOATS if routes else 1,
            expert_count=len(held),
            experts=held,
            clamp=asdict(experts.clamp) if experts.clamp else (),
        )
        return out

    def add(self, x: Rows, addend: Rows, scale: float) -> Rows:
        self._emit("add", lib.NM_ADD, "NmAdd", in_=addend, out=x, scale=scale)
        return x

    def gate(self, x: Rows, by: Rows, is_silu: bool) -> Rows:
        self._emit("gate", lib.NM_GATE, "NmGate", in_=by, out=x, is_silu=is_silu)
        return x

    def splice(self, pieces: Sequence[tuple[Rows, slice]], runs: int = 1) -> Rows:
        width, places = spliced([x.width for x, _ in pieces], [part for _, part in pieces], runs)
        out = self._rows(width, pieces[0][0].count)
        for (x, _), (size, in_at, out_at) in zip(pieces, places, strict=True):
            fields = {"runs": runs, "size": size, "in_at": in_at, "out_at": out_at}
            self._emit("copy", lib.NM_SPLICE, "NmSplice", in_=x, out=out, **fields)
        return out

    def keep_outputs(self, x: Rows) -> Rows:
        out = self._rows(x.width, self._recorder.output_rows)
        self._emit("copy", lib.NM_COPY, "NmCopy", in_=x, out=out, step=self._step)
        return out

    def pick(self, logits: Rows, scale: float) -> None:
        self._emit("pick", lib.NM_SAMPLE, "NmSample", step=self._step, logits=logits, scale=scale)

    def _kept_for(self, layer: int, size: int) -> Any:
        if layer not in self._caches:
            self._caches[layer] = self._cache.allocate(size)
        return self._caches[layer]

    def _rope(self, rope: Rope) -> Any:
        if rope not in self._ropes:
            angles = self._recorder.arena.allocate(4 * 2 * rope.size * self._recorder.step_rows, "float")
            frequencies = self._recorder.keep(ffi.new("float[]", rope.frequencies))
            fields = (frequencies, rope.size, rope.adjacent, rope.magnitude, angles)
            self._ropes[rope] = self._recorder.keep(ffi.new("NmRope *", fields))
        return self._ropes[rope]

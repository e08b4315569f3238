"""The `Backend` protocol as operations of the C library."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from numoe.plan import Share
from numoe_native import ffi, lib
from numoe_worker.backend import Matrix, Rope
from numoe_worker.cpu.memory import Arena
from numoe_worker.cpu.recorder import Recorder, Rows
from numoe_worker.cpu.runtime import Runtime
from numoe_worker.cpu.weights import Weights

if TYPE_CHECKING:  # The checks of a GPU run without protobuf.
    from numoe.v1.worker_pb2 import ReportReply

ROUTE_FLOATS = ffi.sizeof("NmRoute") // ffi.sizeof("float")


class CpuBackend:
    def __init__(self, recorder: Recorder, weights: Weights, pages: int) -> None:
        self._cache = Arena()
        self._caches: dict[int, Any] = {}
        self._expert_tokens: dict[int, Any] = {}
        self._recorder, self._weights, self._pages = recorder, weights, pages
        self._emit, self._rows, self._step = recorder.emit, recorder.rows, recorder.step
        self._ropes: dict[Rope, Any] = {}

    @property
    def bytes_to_load(self) -> int:
        return self._weights.bytes_to_load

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
        floats, size = self._weights.vector(weight)
        out = self._rows(x.width, x.count)
        self._emit("norm", lib.NM_NORM, "NmNorm", in_=x, out=out, weight=floats, size=size, epsilon=epsilon)
        return out

    def project(self, x: Rows, *matrices: Matrix) -> list[Rows]:
        packed = [self._weights.matrix(matrix) for matrix in matrices]
        outs = [self._rows(matrix.columns, x.count) for matrix in packed]
        label = "+".join(matrix.name.split(".")[-2] for matrix in matrices)
        structs = [out.struct for out in outs]
        self._emit(label, lib.NM_PROJECT, "NmProject", in_=x, count=len(packed), matrices=packed, outs=structs)
        return outs

    def attend(self, queries: Rows, keys: Rows, values: Rows, rope: Rope, scale: float, layer: int) -> Rows:
        out = self._rows(queries.width, queries.count)
        page_bytes = lib.nm_cache_page_bytes(keys.width // rope.head_size, rope.head_size)
        if layer not in self._caches:
            self._caches[layer] = self._cache.allocate(self._pages * page_bytes)
        self._emit(
            "attention",
            lib.NM_ATTEND,
            "NmAttend",
            step=self._step,
            queries=queries,
            keys=keys,
            values=values,
            out=out,
            head_size=rope.head_size,
            scale=scale,
            rope=self._rope(rope),
            cache=self._caches[layer],
        )
        return out

    def route(self, x: Rows, router: Matrix, top_k: int, normalise: bool, layer: int) -> Rows:
        (logits,) = self.project(x, router)
        routes = self._rows(ROUTE_FLOATS * top_k, x.count)
        counts = self._expert_tokens.setdefault(layer, ffi.new("uint64_t[]", logits.width))
        self._emit(
            "top-k",
            lib.NM_CHOOSE,
            "NmChoose",
            logits=logits,
            routes=routes,
            top_k=top_k,
            normalise=normalise,
            expert_tokens=counts,
        )
        return routes

    def experts(self, x: Rows, routes: Rows, gate: str, up: str, down: str, share: Share) -> Rows:
        experts = self._weights.experts(gate, up, down, share)
        out = self._rows(x.width, x.count)
        self._emit(
            "experts",
            lib.NM_EXPERTS,
            "NmExperts",
            in_=x,
            routes=routes,
            out=out,
            top_k=routes.width // ROUTE_FLOATS,
            expert_count=len(experts),
            experts=experts,
        )
        return out

    def add(self, x: Rows, addend: Rows, scale: float) -> Rows:
        self._emit("add", lib.NM_ADD, "NmAdd", in_=addend, out=x, scale=scale)
        return x

    def join(self, parts: Sequence[Rows]) -> Rows:
        out, before = self._rows(sum(part.width for part in parts), parts[0].count), 0
        for part in parts:
            self._emit("copy", lib.NM_COPY, "NmCopy", in_=part, out=(out.data + before, *out.struct[1:]))
            before += part.width
        return out

    def keep_outputs(self, x: Rows) -> Rows:
        out = self._rows(x.width, self._recorder.output_rows)
        self._emit("copy", lib.NM_COPY, "NmCopy", in_=x, out=out, step=self._step)
        return out

    def pick(self, logits: Rows, scale: float) -> None:
        self._emit("pick", lib.NM_PICK, "NmPick", step=self._step, logits=logits, scale=scale)

    def _rope(self, rope: Rope) -> Any:
        if rope not in self._ropes:
            frequencies = [rope.base ** (-i / rope.head_size) for i in range(0, rope.head_size, 2)]
            angles = self._recorder.arena.allocate(4 * 2 * rope.head_size * self._recorder.step_rows, "float")
            fields = (self._recorder.keep(ffi.new("float[]", frequencies)), rope.adjacent, angles)
            self._ropes[rope] = self._recorder.keep(ffi.new("NmRope *", fields))
        return self._ropes[rope]

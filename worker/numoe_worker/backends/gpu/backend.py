"""The `Backend` protocol for any GPU. It records operations as data, and a `Device` runs them."""

import math
import weakref
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numoe.checkpoint import Checkpoint
from numoe.checkpoint.config import Routing
from numoe.errors import InputError
from numoe.plan import PAGE_TOKENS, Shard
from numoe_native import ffi, lib
from numoe_worker.backends.gpu import ops
from numoe_worker.backends.gpu.device import Device, Transfer, filled
from numoe_worker.backends.gpu.player import Player
from numoe_worker.backends.gpu.streaming import Streamer
from numoe_worker.backends.gpu.weights import DeviceWeights, room_for
from numoe_worker.backends.host.recorder import Recorder, Rows, stride_of
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.protocol import Attention, Experts, Matrix, Recurrence, Room, Vector, spliced

if TYPE_CHECKING:  # The checks of a GPU run without protobuf.
    from numoe.v1.worker_pb2 import ReportReply

_ONE_AS_BITS = 0x3F800000


@dataclass(frozen=True, eq=False)
class Handle:
    """Once it is gone no later operation can name its rows, whose memory is then used again."""

    rows: ops.DeviceRows

    @property
    def width(self) -> int:
        return self.rows.width


class GpuBackend:
    def __init__(
        self, device: Device, recorder: Recorder, checkpoint: Checkpoint, room: Room, streamed: Mapping[str, Any] = {}
    ) -> None:
        self._device, self._recorder, self._tensors, self._room = device, recorder, checkpoint.tensors, room
        self._weights, self._streamer = DeviceWeights(device, checkpoint), Streamer(device, checkpoint, streamed)
        self._player = Player(device, recorder, room, self._streamer)
        self._spare: dict[tuple[int, bool], list[ops.DeviceRows]] = defaultdict(list)
        self._caches: dict[int, list[ops.Cache]] = {}
        self._states: dict[int, ops.Memory] = {}
        self._tables: dict[tuple[int, ...], ops.Memory] = {}
        self._expert_sizes: dict[Shard, tuple[int, int]] = {}  # the weights and the bytes of one
        self._cache_bytes = 0

    # What a worker asks of it.

    @property
    def bytes_to_load(self) -> int:
        return self._weights.bytes_to_load

    def load(self, runtime: Runtime) -> Iterator[int]:
        return self._weights.load(runtime)

    def memory(self) -> Counter[str]:
        return Counter(device=self._weights.held, context=self._cache_bytes)

    def add_counters(self, report: "ReportReply") -> None:
        self._player.refresh_tally()
        tally, totals = self._player.tally, report.operations["gpu"]
        totals.macs += tally.events["macs"]
        totals.weight_bytes += tally.events["weight_bytes"]
        for key, counts in tally.totals.items():
            if isinstance(key, Shard):
                totals.macs += counts[0] * self._expert_sizes[key][0]
                totals.weight_bytes += counts[1] * self._expert_sizes[key][1]
            elif isinstance(key, int):
                report.routing[key].counts[:] = counts
        report.gpu.submissions += tally.events["submissions"]
        report.gpu.waits += tally.events["waits"]
        moved = {
            "rows": tally.events["rows_bytes"],
            "steps": tally.events["steps_bytes"],
            "weights": self._streamer.sent_bytes,
        }
        for what, size in moved.items():
            report.gpu.moved_bytes[what] += size

    def from_host(self, rows: Rows) -> Handle:
        if self._player.segment.ops:  # Uploads come first in a segment.
            self._player.end_segment()
        x = self._new(rows.width, rows.count == self._recorder.output_rows)
        self._player.segment.uploads.append(self._transfer(x, rows))
        return x

    def to_host(self, x: Handle, rows: Rows) -> None:
        self._player.segment.downloads.append(self._transfer(x, rows))

    # What a model asks of it.

    def embed(self, table: Matrix, scale: float) -> Handle:
        raise InputError("The plan puts embeddings on a GPU. They belong to CPU workers.")

    def norm(self, x: Handle, weight: str, epsilon: float) -> Handle:
        out, (size,) = self._like(x, x.width), self._tensors[weight].shape
        self._emit(ops.Norm(x.rows, out.rows, self._weights.vector(Vector(weight)), size, epsilon))
        return out

    def project(self, x: Handle, *matrices: Matrix) -> list[Handle]:
        outs = []
        for matrix in matrices:
            slabs, bias = self._weights.matrix(matrix), self._weights.vector(matrix.bias)
            outs.append(self._like(x, sum(slab.columns for slab in slabs)))
            self._emit(*(ops.Project(x.rows, outs[-1].rows, slab, bias) for slab in slabs))
        return outs

    def attend(self, queries: Handle, keys: Handle, values: Handle | None, attention: Attention, layer: int) -> Handle:
        size, sinks = attention.head_size, self._weights.vector(attention.sinks)
        out = self._like(queries, queries.width // size * (attention.latent_size or size))
        fractions = (round(frequency / math.tau * 2**32) for frequency in attention.rope.frequencies)
        turns = self._table([(fraction + 2**31) % 2**32 - 2**31 for fraction in fractions])
        for cache in self._cache(layer, keys.width // size, size, values is None):
            rows = queries.rows, keys.rows, (values or keys).rows, out.rows
            self._emit(ops.Attend(*rows, cache, attention, turns, sinks))
        return out

    def recur(self, x: Handle, recurrence: Recurrence, layer: int) -> Handle:
        delta, vectors = recurrence.delta, (recurrence.filter, recurrence.rates, recurrence.offsets)
        if layer not in self._states:
            room_for(self._device, "the states", size := 4 * self._room.slots * ops.slot_floats(delta, x.rows))
            self._states[layer] = self._device.allocate(size)
            self._cache_bytes += size
        out = self._like(x, delta.value_heads * delta.head_size)
        weights, rates, offsets = map(self._weights.vector, vectors)
        self._emit(ops.Recur(x.rows, out.rows, delta, weights, rates, offsets, self._states[layer]))
        return out

    def route(
        self, x: Handle, router: Matrix, routing: Routing, layer: int | None, preferences: Vector | None = None
    ) -> Handle:
        (logits,), routes = self.project(x, router), self._like(x, 2 * routing.top_k)
        counts = self._player.tally.counters(layer, logits.width)
        self._emit(ops.Choose(logits.rows, routes.rows, routing, counts, self._weights.vector(preferences)))
        return routes

    def experts(self, x: Handle, routes: Handle | None, experts: Experts, shard: Shard) -> Handle:
        names, count, turn = experts.names, len(shard.parts), None
        held = tuple(expert for expert, part in enumerate(shard.parts) if part)
        if shard.streamed:
            turn, slabs = self._streamer.add(names, held)
        else:
            slabs = [self._weights.experts(name, held) for name in names]
        placed = range(count) if shard.streamed else held
        place_of = {expert: place for place, expert in enumerate(placed) if shard.parts[expert]}
        places = self._table([place_of.get(expert, -1) for expert in range(count)])
        biases = tuple(self._weights.biases(name, placed) for name in experts.biases) or ops.Experts.biases
        out, tensors = self._like(x, x.width), [self._tensors[name] for name in names]
        self._expert_sizes[shard] = (
            sum(math.prod(t.shape[-2:]) for t in tensors),
            sum(t.held_bytes for t in tensors) // count,
        )
        rows = x.rows, routes.rows if routes else self._only_route(x), out.rows
        visits, (gate, up, down) = self._player.tally.counters(shard, 2), slabs
        self._emit(ops.Experts(*rows, gate, up, down, count, places, visits, biases, experts.clamp))
        if shard.streamed:  # The next block's experts are sent for while these run.
            self._player.end_segment(turn)
        return out

    def gate(self, x: Handle, by: Handle, is_silu: bool) -> Handle:
        self._emit(ops.Gate(x.rows, by.rows, is_silu))
        return x

    def splice(self, pieces: Sequence[tuple[Handle, slice]], runs: int = 1) -> Handle:
        width, places = spliced([x.width for x, _ in pieces], [part for _, part in pieces], runs)
        out = self._like(pieces[0][0], width)
        self._emit(*(ops.Splice(x.rows, out.rows, runs, *place) for (x, _), place in zip(pieces, places, strict=True)))
        return out

    def add(self, x: Handle, addend: Handle, scale: float) -> Handle:
        self._emit(ops.Add(x.rows, addend.rows, scale))
        return x

    def keep_outputs(self, x: Handle) -> Handle:
        out = self._new(x.width, only_outputs=True)
        self._emit(ops.KeepOutputs(x.rows, out.rows))
        return out

    def pick(self, logits: Handle, scale: float) -> None:
        """On the host, so that a seed gives the same text wherever the logits come from."""
        rows = self._recorder.rows(logits.rows.width, self._count_of(logits.rows))
        self.to_host(logits, rows)
        self._recorder.emit("pick", lib.NM_SAMPLE, "NmSample", step=self._recorder.step, logits=rows, scale=scale)

    def _emit(self, *recorded: ops.Op) -> None:
        self._player.segment.ops += recorded

    def _count_of(self, rows: ops.DeviceRows) -> Any:
        return self._recorder.output_rows if rows.only_outputs else self._recorder.all_rows

    def _like(self, x: Handle, width: int) -> Handle:
        return self._new(width, x.rows.only_outputs)

    def _new(self, width: int, only_outputs: bool) -> Handle:
        spare = self._spare[width, only_outputs]
        if not spare:
            capacity = self._recorder.capacity(self._recorder.output_rows if only_outputs else self._recorder.all_rows)
            spare.append(ops.DeviceRows(self._device.allocate(4 * capacity * stride_of(width)), width, only_outputs))
        handle = Handle(spare.pop())
        weakref.finalize(handle, spare.append, handle.rows)
        return handle

    def _transfer(self, x: Handle, rows: Rows) -> Transfer:
        host = memoryview(ffi.buffer(rows.data, 4 * self._recorder.capacity(rows.count) * x.rows.stride))
        self._device.pin(host)
        return x.rows, host

    def _table(self, values: list[int]) -> ops.Memory:
        if tuple(values) not in self._tables:
            self._tables[tuple(values)] = filled(self._device, array("i", values))
        return self._tables[tuple(values)]

    def _only_route(self, x: Handle) -> ops.DeviceRows:
        row = [0, _ONE_AS_BITS, *[0] * (stride_of(2) - 2)]
        return ops.DeviceRows(self._table(row * self._recorder.step_rows), 2, x.rows.only_outputs)

    def _cache(self, layer: int, heads: int, head_size: int, is_latent: bool) -> list[ops.Cache]:
        if layer not in self._caches:
            kinds = (self._room.key_type, self._room.value_type)[: 1 if is_latent else 2]
            blocks = self._room.pages * PAGE_TOKENS * stride_of(head_size) // 32
            sizes = [blocks * ops.cached_block_bytes(kind) for kind in kinds]
            room, self._caches[layer] = room_for(self._device, "the KV cache", max(sizes)), []
            for part in (range(first, min(heads, first + room)) for first in range(0, heads, room)):
                memories = [self._device.allocate(len(part) * size) for size in sizes]
                self._caches[layer].append(ops.Cache(memories[0], memories[-1], part, kinds[0], kinds[-1]))
            self._cache_bytes += heads * sum(sizes)
        return self._caches[layer]

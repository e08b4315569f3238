"""A graph, and the builder that models are written against."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from numoe.graph import operations as ops
from numoe.graph.parameters import (
    SWIGLU,
    Activation,
    Attention,
    Entries,
    History,
    NGramHashes,
    Pooling,
    Recurrence,
    Rope,
    Routing,
)
from numoe.graph.rows import ROUTE_FLOATS, Rows, RowsShape
from numoe.graph.weights import ExpertWeights, MappedTable, Matrix, Tensors, Vector
from numoe.limits import MAX_OUTPUTS

WHOLE = slice(None)


@dataclass(frozen=True)
class Graph:
    """Operations in the order in which they run."""

    inputs: tuple[Rows, ...]
    operations: tuple[ops.Operation, ...]
    result: Rows | None

    @property
    def handed_in(self) -> list[Rows]:
        """The values whose memory lies outside the graph, because they are shared with other workers."""
        values = list(self.inputs)
        for operation in self.operations:
            if isinstance(operation, ops.Receive | ops.Exchange | ops.RecallStates):
                values += operation.writes
        return values

    def last_uses(self) -> dict[Rows, int]:
        """Returns the index of the last operation that touches each value. The result outlives them all."""
        uses = {}
        for index, operation in enumerate(self.operations):
            for rows in (*operation.reads, *operation.writes):
                uses[rows] = index
        if self.result:
            uses[self.result] = len(self.operations)
        return uses


class GraphBuilder:
    """Each method adds the operation of its name, which operations.py describes, and returns the operation's result."""

    def __init__(self, tensors: Tensors, input_shapes: Sequence[RowsShape] = ()) -> None:
        self.inputs = tuple(Rows(shape) for shape in input_shapes)
        self._tensors = tensors
        self.operations: list[ops.Operation] = []

    def finish(self, result: Rows | None) -> Graph:
        return Graph(self.inputs, tuple(self.operations), result)

    def append(self, operation: ops.Operation) -> None:
        self.operations.append(operation)

    def insert_after(self, earlier: ops.Operation, *operations: ops.Operation) -> None:
        place = self.operations.index(earlier) + 1
        self.operations[place:place] = operations

    def embed(self, table: Matrix, scale: float) -> Rows:
        _, width = table.shape(self._tensors)
        out = Rows(RowsShape(width))
        self.append(ops.Embed(out, table, scale))
        return out

    def norm(self, x: Rows, weight: str, epsilon: float, bias: str | None = None) -> Rows:
        """Norms each run of values that is as long as the weight."""
        out = Rows(x.shape)
        size = Vector(weight).size(self._tensors)
        self.append(ops.Norm(x, out, Vector(weight), size, epsilon, Vector(bias) if bias else None))
        return out

    def norm_groups(self, x: Rows, size: int, epsilon: float, weight: Vector | None = None) -> Rows:
        out = Rows(x.shape)
        self.append(ops.Norm(x, out, weight, size, epsilon))
        return out

    def project(self, x: Rows, *matrices: Matrix) -> tuple[Rows, ...]:
        outs = tuple(_with_width(x, matrix.shape(self._tensors)[0]) for matrix in matrices)
        self.append(ops.Project(x, outs, matrices))
        return outs

    def attend(
        self,
        queries: Rows,
        keys: Rows,
        values: Rows | None,
        attention: Attention,
        cache: str,
        choices: Rows | None = None,
    ) -> Rows:
        heads = queries.width // attention.head_size
        value_size = values.width * attention.head_size // keys.width if values else attention.latent_size
        out = _with_width(queries, heads * value_size)
        log_sums = _with_width(queries, heads) if attention.context.parts > 1 else None
        self.append(ops.Attend(queries, keys, values, out, attention, cache, log_sums, choices))
        return out

    def attend_to_entries(
        self,
        queries: Rows,
        keys: Rows,
        attention: Attention,
        epsilon: float,
        cache: str,
        entries: Entries | None,
        choices: Rows | None = None,
    ) -> Rows:
        out = Rows(queries.shape)
        history = History(cache, attention.window - 1)
        self.append(ops.AttendToEntries(queries, keys, out, attention, epsilon, history, entries, choices))
        self.append(ops.Remember(keys, history))
        return out

    def rotate(self, x: Rows, head_size: int, rope: Rope, rope_at: int = 0) -> Rows:
        if rope.size:
            self.append(ops.Rotate(x, head_size, rope, rope_at))
        return x

    def pool(self, x: Rows, entries: Entries, pooling: Pooling) -> None:
        pooled_tokens = 2 * entries.ratio if pooling.overlaps else entries.ratio
        history = History(f"{entries.name}.tokens", pooled_tokens - 1) if pooled_tokens > 1 else None
        self.append(ops.Pool(x, history, entries, pooling))
        if history:
            self.append(ops.Remember(x, history))

    def choose(self, queries: Rows, head_weights: Rows | None, entries: Entries, count: int) -> Rows:
        out = _with_width(queries, count)
        self.append(ops.Choose(queries, out, head_weights, entries))
        return out

    def convolve(self, x: Rows, filter: Vector, dilation: int, cache: str) -> Rows:
        out = Rows(x.shape)
        taps = filter.size(self._tensors) // x.width
        history = History(cache, (taps - 1) * dilation)
        self.append(ops.Convolve(x, out, history, filter, taps, dilation))
        self.append(ops.Remember(x, history))
        return out

    def look_up_ngrams(self, table: MappedTable, hashes: NGramHashes, cache: str) -> Rows:
        tokens = Rows(RowsShape(1))
        out = Rows(RowsShape(len(hashes.sizes) * self._tensors[table.names[0]].shape[-1]))
        history = History(cache, len(hashes.multipliers) - 1)
        self.append(ops.LookUpNGrams(tokens, out, history, table, hashes))
        self.append(ops.Remember(tokens, history))
        return out

    def merge_streams(self, x: Rows, streams: int, gates: Rows | None = None, epsilon: float = 0) -> Rows:
        out = _with_width(x, x.width // streams)
        self.append(ops.MergeStreams(x, out, gates, epsilon))
        return out

    def update_streams(
        self, x: Rows, addend: Rows, gates: Rows, gates_at: int = 0, iterations: int = 0, epsilon: float = 0
    ) -> None:
        self.append(ops.UpdateStreams(x, addend, gates, gates_at, iterations, epsilon))

    def match_streams(self, x: Rows, keys: Rows, values: Rows) -> Rows:
        out = Rows(x.shape)
        self.append(ops.MatchStreams(x, out, keys, values))
        return out

    def recur(self, x: Rows, recurrence: Recurrence, cache: str) -> Rows:
        out = _with_width(x, recurrence.heads.value_heads * recurrence.heads.value_size)
        self.append(ops.Recur(x, out, recurrence, cache))
        return out

    def route(
        self,
        x: Rows,
        router: Matrix,
        routing: Routing,
        counted_layer: int | None,
        preferences: Vector | None = None,
        given: Rows | None = None,
    ) -> Rows:
        (logits,) = self.project(x, router)
        routes = _with_width(x, ROUTE_FLOATS * routing.top_k)
        self.append(ops.Route(logits, routes, routing, preferences, counted_layer, given))
        return routes

    def scale_routes(self, routes: Rows, factors: Vector) -> Rows:
        self.append(ops.ScaleRoutes(routes, factors))
        return routes

    def experts(
        self,
        x: Rows,
        routes: Rows | None,
        experts: ExpertWeights,
        activation: Activation = SWIGLU,
        label: str = "experts",
        streamed: bool = False,
        cached: tuple[int, ...] = (),
    ) -> Rows:
        out = Rows(x.shape)
        self.append(ops.Experts(x, out, routes, experts, activation, label, streamed, cached))
        return out

    def add(self, x: Rows, addend: Rows, scale: float = 1.0) -> Rows:
        self.append(ops.Add(x, addend, scale))
        return x

    def sum(self, terms: Sequence[Rows]) -> Rows:
        """Adds the other terms to the first, in their order."""
        total, *others = terms
        for term in others:
            self.add(total, term)
        return total

    def scale(self, x: Rows, factor: Vector, is_by_row: bool = False) -> Rows:
        self.append(ops.Scale(x, factor, is_by_row))
        return x

    def gelu(self, x: Rows) -> Rows:
        self.append(ops.Gelu(x))
        return x

    def insert_given(self, x: Rows) -> Rows:
        self.append(ops.InsertGiven(x, at=0, keeps_text=True))
        return x

    def given_values(self, width: int, at: int) -> Rows:
        out = Rows(RowsShape(width))
        self.append(ops.InsertGiven(out, at, keeps_text=False))
        return out

    def copy_given_rows(self, x: Rows, source: Rows) -> Rows:
        self.append(ops.CopyGivenRows(x, source))
        return x

    def soft_cap(self, x: Rows, limit: float) -> Rows:
        self.append(ops.SoftCap(x, limit))
        return x

    def gate(self, x: Rows, by: Rows, is_silu: bool) -> Rows:
        self.append(ops.Gate(x, by, is_silu))
        return x

    def splice(self, sources: Sequence[tuple[Rows, slice]], heads: int = 1) -> Rows:
        """Cuts every row into `heads` heads. Each head of the result joins the sources' slices of that same head."""
        taken = [range(x.width // heads)[wanted] for x, wanted in sources]
        out = _with_width(sources[0][0], heads * sum(map(len, taken)))
        out_at = 0
        for (x, _), values in zip(sources, taken, strict=True):
            if values:
                self.append(ops.Splice(x, out, heads, len(values), values.start, out_at))
            out_at += len(values)
        return out

    def join(self, values: Sequence[Rows]) -> Rows:
        """Puts whole rows side by side. A single value is returned as it is."""
        return values[0] if len(values) == 1 else self.splice([(rows, WHOLE) for rows in values])

    def split(self, x: Rows, widths: Sequence[int]) -> list[Rows]:
        """Undoes `join`."""
        if len(widths) == 1:
            return [x]
        starts = itertools.accumulate(widths, initial=0)
        return [self.splice([(x, slice(start, stop))]) for start, stop in itertools.pairwise(starts)]

    def keep_outputs(self, x: Rows, most_outputs: int = MAX_OUTPUTS) -> Rows:
        out = Rows(RowsShape(x.width, most_outputs))
        self.append(ops.KeepOutputs(x, out))
        return out

    def keep_states(self, x: Rows) -> None:
        self.append(ops.KeepStates(x))

    def recall_states(self, width: int) -> Rows:
        out = Rows(RowsShape(width))
        self.append(ops.RecallStates(out))
        return out

    def return_states(self, x: Rows) -> None:
        self.append(ops.ReturnStates(x))

    def sample(self, logits: Rows, scale: float, probability_scale: float = 0) -> None:
        self.append(ops.Sample(logits, scale, probability_scale))


def _with_width(x: Rows, width: int) -> Rows:
    """Returns a new value that has as many rows as `x`."""
    return Rows(x.shape._replace(width=width))

"""Fuses small operations into their neighbours. On many threads, each would be serial work or one more barrier."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from numoe.graph import operations as ops
from numoe.graph.builder import Graph
from numoe.graph.rows import Rows
from numoe.graph.weights import Matrix, Tensors

AnyOperation = TypeVar("AnyOperation", bound=ops.Operation)


class Columns(NamedTuple):
    """The columns of a value from `first` on."""

    rows: Rows
    first: int


@dataclass(frozen=True)
class ProjectInto(ops.Operation):
    """A `Project` whose results may lie side by side in wider rows."""

    x: Rows
    outs: tuple[Columns, ...]
    matrices: tuple[Matrix, ...]

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x,)

    @property
    def writes(self) -> tuple[Rows, ...]:
        return tuple(out.rows for out in self.outs)


@dataclass(frozen=True)
class NormedAttend(ops.Attend):
    """It first norms each head of its queries and keys."""

    query_norm: ops.Norm
    key_norm: ops.Norm


@dataclass(frozen=True)
class GatedRecur(ops.Recur):
    """It norms each head of its result, and multiplies that by the sigmoid or the SiLU of `gates`."""

    norm: ops.Norm
    gates: Rows
    is_silu: bool

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x, self.gates)


@dataclass(frozen=True)
class ExpertsWithShared(ops.Experts):
    """It adds the result of a shared expert, which has the same input."""

    shared: ops.Experts

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (*super().reads, *self.shared.reads)


@dataclass(frozen=True)
class AddSum(ops.InPlace):
    """x += scale * (the sum of the terms, in their order)"""

    terms: tuple[Rows, ...]
    scale: float

    @property
    def reads(self) -> tuple[Rows, ...]:
        return (self.x, *self.terms)


def fuse(graph: Graph, tensors: Tensors) -> Graph:
    """Each rule looks at the newest operation, and may join it with the operations just before it."""
    fuser = _Fuser(graph, tensors)
    rules: dict[type[ops.Operation], Callable[..., bool]] = {
        ops.Project: fuser.join_projections,
        ops.Splice: fuser.project_in_place,
        ops.Attend: fuser.norm_heads,
        ops.Gate: fuser.gate_recurrence,
        ops.Add: lambda add: fuser.add_shared_expert(add) or fuser.add_sum(add),
    }
    for operation in graph.operations:
        rule = rules.get(type(operation))
        if rule is None or not rule(operation):
            fuser.done.append(operation)
    return replace(graph, operations=tuple(fuser.done))


class _Fuser:
    """Each rule returns whether it has taken care of the operation."""

    def __init__(self, graph: Graph, tensors: Tensors) -> None:
        self.done: list[ops.Operation] = []
        self._tensors = tensors
        self._readers = Counter(rows for operation in graph.operations for rows in operation.reads)
        if graph.result:
            self._readers[graph.result] += 1

    def join_projections(self, project: ops.Project) -> bool:
        """A shared expert's gate joins the router, although that router's top-k has come between them."""
        fused = ProjectInto(project.x, tuple(Columns(out, 0) for out in project.outs), project.matrices)
        earlier = self._before(2, ProjectInto)
        is_after_router = earlier and earlier.x is project.x and self._before(1, ops.Route)
        if earlier and is_after_router and self._depth(earlier) == self._depth(fused):
            self.done[-2] = ProjectInto(project.x, earlier.outs + fused.outs, earlier.matrices + fused.matrices)
        else:
            self.done.append(fused)
        return True

    def project_in_place(self, splice: ops.Splice) -> bool:
        project = self._before(1, ProjectInto)
        takes_whole_rows = splice.heads == 1 and splice.size == splice.x.width
        if not (project and takes_whole_rows and self._readers[splice.x] == 1):
            return False
        if project.writes.count(splice.x) != 1 or Columns(splice.x, 0) not in project.outs:
            return False
        outs = tuple(Columns(splice.out, splice.out_at) if out.rows is splice.x else out for out in project.outs)
        self.done[-1] = replace(project, outs=outs)
        self._readers[splice.out] += 1  # Other operations may write the rest of it, so it must stay where it is.
        return True

    def norm_heads(self, attend: ops.Attend) -> bool:
        query_norm = self._before(2, ops.Norm)
        key_norm = self._before(1, ops.Norm)
        if not (query_norm and key_norm) or key_norm.x is query_norm.out:
            return False
        for norm, heads in ((query_norm, attend.queries), (key_norm, attend.keys)):
            if not self._only_norms_heads(norm, heads, attend.attention.head_size) or self._readers[heads] != 1:
                return False
        before_norms = replace(attend, queries=query_norm.x, keys=key_norm.x)
        self.done[-2:] = [NormedAttend(**vars(before_norms), query_norm=query_norm, key_norm=key_norm)]
        return True

    def gate_recurrence(self, gate: ops.Gate) -> bool:
        recur = self._before(2, ops.Recur)
        norm = self._before(1, ops.Norm)
        if not (recur and norm) or norm.x is not recur.out or self._readers[norm.x] != 1:
            return False
        if not self._only_norms_heads(norm, gate.x, recur.recurrence.heads.value_size):
            return False
        gated = GatedRecur(**vars(replace(recur, out=gate.x)), norm=norm, gates=gate.by, is_silu=gate.is_silu)
        self.done[-2:] = [gated]
        return True

    def add_shared_expert(self, add: ops.Add) -> bool:
        shared = self._before(2, ops.Experts)
        routed = self._before(1, ops.Experts)
        if not (shared and routed) or (add.x, add.addend, add.scale) != (shared.out, routed.out, 1):
            return False
        is_one_expert = len(shared.experts.slices) == 1 and shared.top_k == 1
        is_alike = shared.x is routed.x and shared.activation == routed.activation
        if not (is_one_expert and is_alike and self._readers[routed.out] == 1):
            return False
        self.done[-2:] = [ExpertsWithShared(**vars(replace(routed, out=shared.out)), shared=shared)]
        return True

    def add_sum(self, add: ops.Add) -> bool:
        total = self._before(1, ops.Sum)
        if not total or add.addend is not total.out or self._readers[total.out] != 1:
            return False
        self.done[-1] = AddSum(add.x, total.terms, add.scale)
        return True

    def _before(self, distance: int, kind: type[AnyOperation]) -> AnyOperation | None:
        """Returns the operation so many places back, if it is of just this kind."""
        if len(self.done) < distance:
            return None
        operation = self.done[-distance]
        return operation if isinstance(operation, kind) and type(operation) is kind else None

    def _only_norms_heads(self, norm: ops.Norm, heads: Rows, head_size: int) -> bool:
        if norm.weight is None or norm.bias:
            return False
        return norm.out is heads and norm.size == norm.weight.size(self._tensors) == head_size

    def _depth(self, project: ProjectInto) -> int:
        return project.matrices[0].shape(self._tensors)[1]

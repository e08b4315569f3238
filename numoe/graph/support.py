"""Which operations each kind of worker runs. The planner keeps a layer on the CPU if a GPU cannot run it."""

from numoe.graph import operations as ops
from numoe.graph.parameters import Rule, Scoring

GPU_KINDS = ("cuda", "webgpu")

_ONLY_ON_CPUS = (ops.CopyGivenRows, ops.Embed, ops.Gelu, ops.InsertGiven, ops.LookUpNGrams, ops.Reweigh, ops.Sum)
_NOT_ON_WEBGPU = (
    ops.AttendToEntries,
    ops.Choose,
    ops.Convolve,
    ops.MatchStreams,
    ops.MergeStreams,
    ops.Pool,
    ops.Remember,
    ops.Rotate,
    ops.UpdateStreams,
)


def runs_on(worker_kind: str, operation: ops.Operation) -> bool:
    if worker_kind == "cpu":
        return True
    if isinstance(operation, _ONLY_ON_CPUS):
        return False
    return worker_kind != "webgpu" or _runs_on_webgpu(operation)


def _runs_on_webgpu(operation: ops.Operation) -> bool:
    match operation:
        case ops.Attend():
            return operation.choices is None
        case ops.Norm():
            return operation.bias is None
        case ops.Route():
            return operation.given is None and operation.routing.scoring != Scoring.ROOT_SOFTPLUS
        case ops.Recur():
            heads = operation.recurrence.heads
            return heads.rule == Rule.GATED_DELTA and heads.key_size == heads.value_size
    return not isinstance(operation, _NOT_ON_WEBGPU)

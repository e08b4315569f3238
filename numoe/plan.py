"""The plan: which worker runs which part of which model. worker.proto explains each field."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self

from numoe.v1 import worker_pb2 as pb

# The kernels are built with the same limits.
PAGE_TOKENS = 32
MAX_STEP_ROWS = 16384
MAX_OUTPUTS = 128
MAX_RECENT = 1024

ShareKind = Literal["attention", "experts"]


@dataclass(frozen=True)
class WorkerPlan:
    name: str
    cpus: tuple[int, ...]
    threads: int
    exclusive: bool
    numa_node: int | None = None
    isa: str | None = None


@dataclass(frozen=True)
class Stage:
    worker: int
    first: int
    end: int


@dataclass(frozen=True)
class Share:
    worker: int
    layer: int
    kind: ShareKind
    first: int
    end: int
    slice: int = 0
    slices: int = 1

    def columns_of(self, expert: int, width: int, granule: int) -> range:
        """This share's part of an expert's width. Uneven slices rotate among the experts."""
        if not self.first <= expert < self.end:
            return range(0)
        part = even_part(-(-width // granule), self.slices, (self.slice + expert) % self.slices)
        return range(part.start * granule, min(width, part.stop * granule))


@dataclass(frozen=True)
class ModelPlan:
    path: str
    quantize: str
    pages: int
    step_rows: int
    stages: tuple[Stage, ...]
    shares: tuple[Share, ...]


@dataclass(frozen=True)
class Plan:
    epoch: int
    workers: tuple[WorkerPlan, ...]
    models: tuple[ModelPlan, ...]

    def to_proto(self) -> pb.Plan:
        return pb.Plan(**asdict(self))

    @classmethod
    def from_proto(cls, plan: pb.Plan) -> Self:
        workers = tuple(_parse(WorkerPlan, worker, cpus=tuple(worker.cpus)) for worker in plan.workers)
        models = tuple(
            _parse(
                ModelPlan,
                model,
                stages=tuple(_parse(Stage, stage) for stage in model.stages),
                shares=tuple(_parse(Share, share) for share in model.shares),
            )
            for model in plan.models
        )
        return cls(plan.epoch, workers, models)


def _parse(kind: Any, message: Any, **parsed: object) -> Any:
    unset = {
        field.name for field in message.DESCRIPTOR.fields if field.has_presence and not message.HasField(field.name)
    }
    values = {field.name: None if field.name in unset else getattr(message, field.name) for field in fields(kind)}
    return kind(**values | parsed)


def even_part(total: int, parts: int, index: int) -> range:
    return range(total * index // parts, total * (index + 1) // parts)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)

"""A plan on the wire."""

from dataclasses import asdict, fields
from typing import Any

from numoe.plan import ModelPlan, Plan, Shard, Stage, WorkerPlan
from numoe.v1 import worker_pb2 as pb


def plan_to_proto(plan: Plan) -> pb.Plan:
    message = pb.Plan(epoch=plan.epoch, workers=[pb.WorkerPlan(**asdict(worker)) for worker in plan.workers])
    for model in plan.models:
        stages = [pb.Stage(**asdict(stage)) for stage in model.stages]
        shards = [
            pb.Shard(**_values(s, "parts"), bounds=[end for part in s.parts for end in (part.start, part.stop)])
            for s in model.shards
        ]
        message.models.add(**_values(model, "stages", "shards"), stages=stages, shards=shards)
    return message


def plan_from_proto(plan: pb.Plan) -> Plan:
    return Plan(plan.epoch, tuple(map(worker_from_proto, plan.workers)), tuple(map(_model_from_proto, plan.models)))


def worker_from_proto(worker: pb.WorkerPlan) -> WorkerPlan:
    lists = {"cpus": tuple(worker.cpus), "memory_nodes": tuple(worker.memory_nodes)}
    parsed: WorkerPlan = _parse(WorkerPlan, worker, **lists, isa=worker.isa or None)
    return parsed


def _model_from_proto(model: pb.ModelPlan) -> ModelPlan:
    stages = tuple(_parse(Stage, stage) for stage in model.stages)
    shards = tuple(_parse(Shard, s, parts=tuple(map(range, s.bounds[::2], s.bounds[1::2]))) for s in model.shards)
    parsed: ModelPlan = _parse(ModelPlan, model, stages=stages, shards=shards)
    return parsed


def _values(value: Any, *but: str) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value) if field.name not in but}


def _parse(kind: Any, message: Any, **parsed: object) -> Any:
    return kind(**{f.name: getattr(message, f.name) for f in fields(kind) if f.name not in parsed}, **parsed)

"""Converts a plan to worker.proto's messages, and back."""

from dataclasses import fields
from typing import cast

from numoe.checkpoint.changes import Adapter, Changes
from numoe.plan import Buffer, ContextPart, EncoderPlan, ModelPlan, Plan, Shard, Stage, WorkerPlan
from numoe.v1 import worker_pb2 as pb


def plan_to_proto(plan: Plan) -> pb.Plan:
    workers = [worker_to_proto(worker) for worker in plan.workers]
    models = [_model_to_proto(model) for model in plan.models]
    encoder = pb.EncoderPlan(**vars(plan.encoder)) if plan.encoder else None
    return pb.Plan(epoch=plan.epoch, workers=workers, models=models, encoder=encoder)


def plan_from_proto(message: pb.Plan) -> Plan:
    workers = tuple(worker_from_proto(worker) for worker in message.workers)
    models = tuple(_model_from_proto(model) for model in message.models)
    encoder = None
    if message.HasField("encoder"):
        encoder = EncoderPlan(**{field.name: getattr(message.encoder, field.name) for field in fields(EncoderPlan)})
    return Plan(message.epoch, workers, models, encoder)


def worker_to_proto(worker: WorkerPlan) -> pb.WorkerPlan:
    return pb.WorkerPlan(**vars(worker))


def worker_from_proto(message: pb.WorkerPlan) -> WorkerPlan:
    return WorkerPlan(
        name=message.name,
        cpus=tuple(message.cpus),
        threads=message.threads,
        exclusive=message.exclusive,
        memory_nodes=tuple(message.memory_nodes),
        isa=message.isa or None,
        kind=message.kind,
        device=message.device,
        address=message.address,
        generation_threads=message.generation_threads,
        batch_threads=message.batch_threads,
        spare_cpus=tuple(message.spare_cpus),
    )


def _model_to_proto(model: ModelPlan) -> pb.ModelPlan:
    return pb.ModelPlan(
        path=model.path,
        quantize=model.quantize,
        pages=model.pages,
        step_rows=model.step_rows,
        stages=[pb.Stage(**vars(stage)) for stage in model.stages],
        shards=[_shard_to_proto(shard) for shard in model.shards],
        buffer=model.buffer,
        offload_rows=model.offload_rows,
        slots=model.slots,
        key_type=model.key_type,
        value_type=model.value_type,
        window_pages=model.window_pages,
        window=model.window,
        is_predictor=model.is_predictor,
        cached_experts=[pb.CachedExperts(experts=experts) for experts in model.cached_experts],
        resident_fraction=model.resident_fraction,
        overrides=model.changes.overrides,
        adapters=[pb.Adapter(**adapter._asdict()) for adapter in model.changes.adapters],
    )


def _model_from_proto(message: pb.ModelPlan) -> ModelPlan:
    return ModelPlan(
        path=message.path,
        quantize=message.quantize,
        pages=message.pages,
        step_rows=message.step_rows,
        stages=tuple(Stage(stage.worker, stage.first, stage.end) for stage in message.stages),
        shards=tuple(_shard_from_proto(shard) for shard in message.shards),
        buffer=cast(Buffer, message.buffer),  # A worker checks it with the rest of the plan.
        offload_rows=message.offload_rows,
        slots=message.slots,
        key_type=message.key_type,
        value_type=message.value_type,
        window_pages=message.window_pages,
        window=message.window,
        is_predictor=message.is_predictor,
        cached_experts=tuple(tuple(block.experts) for block in message.cached_experts),
        resident_fraction=message.resident_fraction,
        changes=Changes(tuple(message.overrides), tuple(Adapter(each.path, each.scale) for each in message.adapters)),
    )


def _shard_to_proto(shard: Shard) -> pb.Shard:
    return pb.Shard(
        worker=shard.worker,
        layer=shard.layer,
        kind=shard.kind,
        starts=[each.start for each in shard.slices],
        stops=[each.stop for each in shard.slices],
        streamed=shard.streamed,
        context_part=shard.context.number,
        context_parts=shard.context.parts,
    )


def _shard_from_proto(message: pb.Shard) -> Shard:
    slices = tuple(map(range, message.starts, message.stops))
    context = ContextPart(message.context_part, message.context_parts)
    return Shard(message.worker, message.layer, message.kind, slices, message.streamed, context)

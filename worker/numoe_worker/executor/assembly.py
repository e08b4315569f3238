"""Records one worker's part of a model: its stages, and the shares that other workers call."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Generic, Protocol

from numoe.checkpoint import Checkpoint
from numoe.plan import ModelPlan, Shard, ShardKind, Stage, WorkerPlan
from numoe_worker.backends.protocol import Backend, R
from numoe_worker.models.decoder import Decoder

Call = tuple[Shard, ...]  # what one worker does of one sublayer: a shared expert, its own, and streamed ones


class Transport(Protocol[R]):
    """Carries rows between workers. Like a backend, it records."""

    def offer_stage(self, stage: Stage, run: Callable[[R | None, bool], R | None]) -> None:
        """Records a stage, for short steps and for those that stream. The first stage is given no rows."""

    def call_stage(self, stage: Stage, x: R) -> R: ...

    def offer(self, call: Call, run: Callable[[Sequence[R]], R]) -> None:
        """Records shares for another worker's stage to call."""

    def send(self, calls: Sequence[Call], inputs: Sequence[R]) -> None: ...

    def wait(self, call: Call) -> R: ...


def calls_of(plan: ModelPlan, kind: ShardKind, layer: int, gpus: set[int], streams: bool) -> list[Call]:
    shards = plan.sublayer(kind, layer, gpus, streams)
    workers = dict.fromkeys(shard.worker for shard in shards)
    return [tuple(shard for shard in shards if shard.worker == worker) for worker in workers]


class Assembly(Generic[R]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: ModelPlan,
        worker: int,
        workers: Sequence[WorkerPlan],
        backend: Backend[R],
        transport: Transport[R],
    ) -> None:
        self._model, self._plan, self._worker = Decoder(checkpoint, backend), plan, worker
        self._gpus = {index for index, each in enumerate(workers) if each.is_gpu}
        self._stages = [s for s in plan.stages if workers[s.worker].address == workers[worker].address]  # of this host
        self._backend, self._transport = backend, transport
        self._streams = False  # in the steps that are being recorded

    def record(self) -> None:
        first = self._plan.stages[0]
        for stage in (stage for stage in self._plan.stages if stage.worker == self._worker):
            if stage is first or self._worker != first.worker:
                self._transport.offer_stage(stage, partial(self._run_stage, stage))
        called = dict.fromkeys(
            call
            for shard in self._plan.shards
            if shard.worker == self._worker != self._caller_of(shard)
            for streams in (False, True)
            for call in calls_of(self._plan, shard.kind, shard.layer, self._gpus, streams)
            if shard in call
        )
        for call in called:
            self._transport.offer(call, partial(self._run_call, call))

    def send(self, kind: ShardKind, layer: int, *inputs: R) -> Callable[[], list[R]]:
        calls = calls_of(self._plan, kind, layer, self._gpus, self._streams)
        if remote := [call for call in calls if call[0].worker != self._worker]:
            self._transport.send(remote, inputs)

        def wait() -> list[R]:
            local = [self._run_call(call, inputs) for call in calls if call[0].worker == self._worker]
            return [local[0] if call[0].worker == self._worker else self._transport.wait(call) for call in calls]

        return wait

    def _caller_of(self, shard: Shard) -> int:
        return (self._plan.stages[0] if shard.kind == "embeddings" else self._plan.stage_of(shard.layer)).worker

    def _run_stage(self, stage: Stage, x: R | None, streams: bool) -> R | None:
        self._streams = streams
        if x is not None:
            return self._run_blocks(stage, x)
        x = self._model.embed(self)
        for each in self._stages:
            assert x is not None
            x = self._run_blocks(each, x) if each.worker == self._worker else self._transport.call_stage(each, x)
        return x

    def _run_blocks(self, stage: Stage, x: R) -> R | None:
        model, b, layers = self._model, self._backend, self._model.config.layers
        for layer in range(stage.first, min(stage.end, layers)):
            x = model.attention(self, x, layer)
            if layer == layers - 1:  # From here on, nothing reads the other rows.
                x = b.keep_outputs(x)
            x = model.feed_forward(self, x, layer)
        if stage.end <= layers:
            return x
        model.pick(self, x)
        return None

    def _run_call(self, call: Call, inputs: Sequence[R]) -> R:
        model, b = self._model, self._backend
        runs: dict[ShardKind, Callable[..., R]] = {
            "embeddings": model.embeddings_share,
            "attention": model.attention_share,
            "dense": model.dense_share,
            "experts": model.experts_share,
            "output": model.output_share,
        }
        return reduce(lambda x, y: b.add(x, y, 1.0), (runs[shard.kind](shard, *inputs) for shard in call))

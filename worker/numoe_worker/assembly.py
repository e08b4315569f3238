"""Records one worker's part of a model: its stage, and the shares that other workers call."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Generic, Protocol

from numoe.plan import ModelPlan, Share, ShareKind, Stage
from numoe_worker.backend import Backend, R
from numoe_worker.models.decoder import Decoder


class Transport(Protocol[R]):
    """Carries rows between workers. Like a backend, it records."""

    def stage(self, stage: Stage) -> AbstractContextManager[R]:
        """Records this worker's stage. Yields the rows that the stage before it passes on."""

    def pass_on(self, x: R, stage: Stage) -> None:
        """Runs the next stage, and waits until the last one has picked."""

    def offer(self, share: Share, only_outputs: bool, run: Callable[[Sequence[R]], R]) -> None:
        """Records a share for another worker's stage to call."""

    def send(self, shares: Sequence[Share], inputs: Sequence[R]) -> None: ...

    def wait(self, share: Share, like: R) -> R:
        """The share's partial sum, which has as many rows as `like`."""


class Assembly(Generic[R]):
    def __init__(self, model: Decoder, plan: ModelPlan, worker: int, backend: Backend[R], transport: Transport[R]):
        self._model, self._plan, self._worker = model, plan, worker
        self._backend, self._transport = backend, transport
        self._last_layer = model.config.layers - 1

    def record(self) -> None:
        own_layers = range(0)
        for index, stage in enumerate(self._plan.stages):
            if stage.worker == self._worker:
                own_layers = range(stage.first, stage.end)
                self._record_stage(stage, self._plan.stages[index + 1 :])
        for share in self._plan.shares:
            if share.worker == self._worker and share.layer not in own_layers:
                self._offer(share)

    def send(self, kind: ShareKind, layer: int, *inputs: R) -> Callable[[], list[R]]:
        shares = [share for share in self._plan.shares if (share.kind, share.layer) == (kind, layer)]
        if remote := [share for share in shares if share.worker != self._worker]:
            self._transport.send(remote, inputs)

        def wait() -> list[R]:
            local = {share: self._run(share, inputs) for share in shares if share not in remote}
            return [local[share] if share in local else self._transport.wait(share, inputs[0]) for share in shares]

        return wait

    def _record_stage(self, stage: Stage, later: Sequence[Stage]) -> None:
        model, b = self._model, self._backend
        with self._transport.stage(stage) as passed:
            x = passed if stage.first else model.embed(b)
            for layer in range(stage.first, stage.end):
                x = model.attention(b, self, x, layer)
                if layer == self._last_layer:  # From here on, nothing reads the other rows.
                    x = b.keep_outputs(x)
                x = model.feed_forward(b, self, x, layer)
            if later:
                self._transport.pass_on(x, later[0])
            else:
                model.pick(b, x)

    def _offer(self, share: Share) -> None:
        only_outputs = share.kind == "experts" and share.layer == self._last_layer
        self._transport.offer(share, only_outputs, lambda inputs: self._run(share, inputs))

    def _run(self, share: Share, inputs: Sequence[R]) -> R:
        if share.kind == "attention":
            return self._model.attention_share(self._backend, share, inputs[0])
        return self._model.experts_share(self._backend, share, inputs[0], inputs[1])

"""Generation replays a graph for each segment, but only one that has given the same bits as plain launches."""

import logging
from collections.abc import Callable

import torch

from numoe_worker.backends.gpu.cuda.card import Capture, Work
from numoe_worker.backends.gpu.step_table import Shape

MOST_ROWS = 32  # With more, launching is a small part of a step.

Launches = Callable[[Shape], None]
Touched = Callable[[Shape], list[torch.Tensor]]  # all that they read and then change, or leave for later ones

log = logging.getLogger(__name__)


class Graphs:
    def __init__(self, capture: Capture | None) -> None:
        self._capture = capture

    def around(self, launch: Launches, touched: Touched) -> Launches:
        graphs: dict[Shape, Work] = {}

        def run(shape: Shape) -> None:
            key = shape._replace(context=0)  # Kernels read it from the step's table.
            if not self._capture or not shape.is_generation or shape.rows > MOST_ROWS:
                launch(shape)
            elif key in graphs:
                graphs[key]()
            elif graph := self._run_both_ways(self._capture, lambda: launch(shape), touched(shape)):
                graphs[key] = graph

        return run

    def _run_both_ways(self, capture: Capture, work: Work, tensors: list[torch.Tensor]) -> Work | None:
        """Whatever comes of it, the work is then done once. The service's first step, at start-up, comes here."""

        def copies() -> list[torch.Tensor]:
            return [tensor.to("cpu", copy=True) for tensor in tensors]  # The GPU may have no room for its states twice.

        def undo() -> None:
            for tensor, saved in zip(tensors, before, strict=True):
                tensor.copy_(saved)

        before = copies()
        work()
        plain = copies()
        try:
            graph = capture(work)
            undo()
            graph()
            if all(map(torch.equal, copies(), plain)):
                return graph
            reason = "a replayed step differed from a plain one"
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
        log.warning("numoe: going on without CUDA graphs, which slows generation: %s.", reason)
        self._capture = None
        undo()
        work()
        return None

"""Generation replays a CUDA graph for each submission, once that graph has given the same bits as plain launches."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from numoe_worker.backends.gpu.cuda.card import Capture, Work
from numoe_worker.backends.gpu.step_table import Shape

MAX_GRAPH_ROWS = 32  # With more rows, launching is only a small part of a step.

Launches = Callable[[Shape], None]
Touched = Callable[[Shape], list[torch.Tensor]]  # All that the launches read and then change, or leave for later ones.

log = logging.getLogger(__name__)


class Graphs:
    def __init__(self, capture: Capture | None) -> None:
        self._capture = capture  # None once graphs have been given up, or where there are none.

    def around(self, launch: Launches, touched: Touched) -> Launches:
        """Returns a function that does what `launch` does, through a graph where it can."""
        graphs: dict[Shape, Work] = {}

        def run(shape: Shape) -> None:
            if self._capture is None or not shape.is_generation or shape.rows > MAX_GRAPH_ROWS:
                launch(shape)
                return
            key = shape._replace(context=0)  # The kernels read the context's length from the step table.
            if key in graphs:
                graphs[key]()
                return
            graph = self._run_and_capture(self._capture, partial(launch, shape), touched(shape))
            if graph is not None:
                graphs[key] = graph

        return run

    def _run_and_capture(self, capture: Capture, work: Work, tensors: list[torch.Tensor]) -> Work | None:
        """Runs the work both ways, and returns the graph if the two agree. Either way, the work takes effect once.

        The service's first step, at start-up, comes here.
        """
        before = _snapshot(tensors)
        work()
        expected = _snapshot(tensors)
        try:
            graph = capture(work)
            _restore(tensors, before)
            graph()
            if all(map(torch.equal, _snapshot(tensors), expected)):
                return graph
            reason = "a replayed step differed from a plain one"
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
        log.warning("numoe: going on without CUDA graphs, which slows generation: %s.", reason)
        self._capture = None
        _restore(tensors, before)
        work()
        return None


def _snapshot(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies to the host, because the GPU may have too little memory to hold its recurrent states twice."""
    return [tensor.to("cpu", copy=True) for tensor in tensors]


def _restore(tensors: list[torch.Tensor], snapshot: list[torch.Tensor]) -> None:
    for tensor, saved in zip(tensors, snapshot, strict=True):
        tensor.copy_(saved)

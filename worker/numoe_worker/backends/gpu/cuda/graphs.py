"""Short steps replay CUDA graphs. A submission's first graph must give the same bits as plain launches."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache, partial

import torch

from numoe_worker.backends.gpu.cuda.card import Capture, Work
from numoe_worker.backends.gpu.step_table import Grid, Shape

MAX_GRAPH_ROWS = 32  # With more rows, launching is only a small part of a step.
_MAX_GRAPHS = 64  # A submission keeps the graphs that it has used last.

Grids = tuple[Grid, ...]  # There is one for each launch. Steps with the same grids share a graph.
Launches = Callable[[Shape], None]
Touched = Callable[[Shape], list[torch.Tensor]]  # All that the launches read and then change, or leave for later ones.

log = logging.getLogger(__name__)


class Graphs:
    def __init__(self, capture: Capture | None) -> None:
        self._capture = capture  # None once graphs have been given up, or where there are none.

    def around(self, launch: Launches, grids_for: Callable[[Shape], Grids], touched: Touched) -> Launches:
        """Returns a function that does what `launch` does, through a graph where it can."""
        graphs: OrderedDict[int, Work] = OrderedDict()
        numbers: dict[Grids, int] = {}

        @lru_cache(_MAX_GRAPHS)
        def number_for(shape: Shape) -> int:
            return numbers.setdefault(grids_for(shape), len(numbers))

        def run(shape: Shape) -> None:
            has_a_prompt = shape.outputs < shape.rows  # Such a step's size may never come again.
            if self._capture is None or has_a_prompt or shape.rows > MAX_GRAPH_ROWS:
                launch(shape)
                return
            number = number_for(shape)
            if number in graphs:
                graphs.move_to_end(number)
                graphs[number]()
                return
            graph = self._run_and_capture(self._capture, partial(launch, shape), None if graphs else touched(shape))
            if graph is not None:
                graphs[number] = graph
            if len(graphs) > _MAX_GRAPHS:
                graphs.popitem(last=False)

        return run

    def _run_and_capture(self, capture: Capture, work: Work, checked: list[torch.Tensor] | None) -> Work | None:
        """Runs the work once, and returns its graph. With `checked`, the graph must leave those tensors alike."""
        before = _snapshot(checked or [])
        work()
        expected = _snapshot(checked or [])
        try:
            graph = capture(work)
            if checked is None:
                return graph
            _restore(checked, before)
            graph()
            if all(map(torch.equal, _snapshot(checked), expected)):
                return graph
            reason = "a replayed step differed from a plain one"
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
        log.warning("numoe: going on without CUDA graphs, which slows generation: %s.", reason)
        self._capture = None
        if checked is not None:
            _restore(checked, before)
            work()
        return None


def _snapshot(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies to the host, because the GPU may have too little memory to hold its recurrent states twice."""
    return [tensor.to("cpu", copy=True) for tensor in tensors]


def _restore(tensors: list[torch.Tensor], snapshot: list[torch.Tensor]) -> None:
    for tensor, saved in zip(tensors, snapshot, strict=True):
        tensor.copy_(saved)

"""All that only a real card can run: its streams, pinned memory and graphs. `Interpreter` stands in without one."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from numoe.errors import InputError
from numoe_worker.backends.gpu.cuda import driver

Work = Callable[[], None]
Capture = Callable[[Work], Work]

cuda: Any = torch.cuda  # Its streams have no type annotations.
log = logging.getLogger(__name__)


class Interpreter:
    """Triton's interpreter runs each kernel at once, on the host's memory."""

    name, place = driver.INTERPRETER, torch.device("cpu")
    capture: Capture | None = None

    def wait(self) -> None: ...

    def pin(self, spans: list[range]) -> None: ...

    @contextmanager
    def turn_at(self, slot: int, fills: bool) -> Iterator[None]:
        yield


class Card:
    def __init__(self, number: int) -> None:
        self.place = torch.device("cuda", number)
        try:
            cuda.set_device(number)
            self.name = cuda.get_device_name(number)
            self._computing, self._copying, self._capturing = cuda.current_stream(), cuda.Stream(), cuda.Stream()
        except RuntimeError as error:
            raise InputError(f"CUDA cannot open device {number}: {str(error).splitlines()[0]}") from None
        self._last_turns: dict[int, Any] = defaultdict(cuda.Event)

    def wait(self) -> None:
        """For the kernels. Streamed weights may still be on their way."""
        self._computing.synchronize()

    def pin(self, spans: list[range]) -> None:
        if refused := [(span, reason) for span in spans if (reason := driver.pin(span))]:
            log.warning(
                "numoe: CUDA refused to pin %d MiB (%s), so copies of it are slower. WSL limits pinned memory.",
                *(sum(len(span) for span, _ in refused) >> 20, refused[0][1]),
            )

    @contextmanager
    def turn_at(self, slot: int, fills: bool) -> Iterator[None]:
        """Filling a slot, on the second stream, and reading it take turns. The host waits for neither."""
        stream = self._copying if fills else self._computing
        stream.wait_event(self._last_turns[slot])
        with cuda.stream(stream):
            yield
        self._last_turns[slot].record(stream)

    def capture(self, work: Work) -> Work:
        graph = cuda.CUDAGraph()
        with cuda.stream(self._capturing):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        replay: Work = graph.replay
        return replay

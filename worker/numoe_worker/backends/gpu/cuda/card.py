"""All that only a real card can run: its streams, pinned memory and graphs. `Interpreter` stands in for a card."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from numoe.errors import InputError
from numoe_worker.backends.gpu.cuda import driver, toolchain
from numoe_worker.backends.gpu.cuda.kernels import rows
from numoe_worker.backends.gpu.cuda.launch import Launch

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # Captures some launches in a CUDA graph, and returns the graph's replay.

cuda: Any = torch.cuda  # Its streams have no type annotations.
log = logging.getLogger(__name__)


class Interpreter:
    """Triton's interpreter runs each kernel at once, on the host's memory."""

    name = driver.INTERPRETER
    torch_device = torch.device("cpu")
    capture: Capture | None = None

    def wait(self) -> None: ...

    def pin(self, spans: list[range]) -> None: ...

    def compile(self, launch: Launch) -> None: ...

    def aside(self) -> AbstractContextManager[None]:
        return nullcontext()

    def filling(self, buffer: int) -> AbstractContextManager[None]:
        return nullcontext()

    def reading(self, buffer: int) -> AbstractContextManager[None]:
        return nullcontext()


class Card:
    def __init__(self, number: int) -> None:
        self.torch_device = torch.device("cuda", number)
        try:
            cuda.set_device(number)
            self.name = cuda.get_device_name(number)
            self._compute_stream = cuda.current_stream()
            self._copy_stream = cuda.Stream()
            self._capture_stream = cuda.Stream()
            self._side_stream = cuda.Stream()
        except RuntimeError as error:
            raise InputError(f"CUDA cannot open device {number}: {str(error).splitlines()[0]}") from None
        self._last_uses: dict[int, Any] = defaultdict(cuda.Event)  # By stream buffer.
        self._try_a_kernel()

    def compile(self, launch: Launch) -> None:
        launch.kernel.warmup(*launch.tensors, grid=(1,), **launch.constants, **launch.options)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Copies go on a stream of their own, and only the calling thread waits for them."""
        with cuda.device(self.torch_device), cuda.stream(self._side_stream):
            yield
        self._side_stream.synchronize()

    def wait(self) -> None:
        """Waits for the kernels. Streamed weights may still be on their way."""
        self._compute_stream.synchronize()

    def pin(self, spans: list[range]) -> None:
        refused_bytes = 0
        reasons = []
        for span in spans:
            reason = driver.pin(span)
            if reason:
                refused_bytes += len(span)
                reasons.append(reason)
        if reasons:
            log.warning(
                "numoe: CUDA refused to pin %d MiB (%s), so copies of it are slower. WSL limits pinned memory.",
                refused_bytes >> 20,
                reasons[0],
            )

    def filling(self, buffer: int) -> AbstractContextManager[None]:
        """Copies into a stream buffer go on a second CUDA stream, so that they overlap with kernels."""
        return self._after_last_use(buffer, self._copy_stream)

    def reading(self, buffer: int) -> AbstractContextManager[None]:
        return self._after_last_use(buffer, self._compute_stream)

    def capture(self, work: Work) -> Work:
        graph = cuda.CUDAGraph()
        with cuda.stream(self._capture_stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        replay: Work = graph.replay
        return replay

    def _try_a_kernel(self) -> None:
        """This finds out before the model loads whether Triton can compile, and whether the driver takes the result."""
        try:
            rows.clear[(1,)](torch.ones(1, device=self.torch_device))
            self.wait()
        except Exception as error:  # Triton, its compilers and the driver each have errors of their own.
            raise InputError(toolchain.explain(error)) from None

    @contextmanager
    def _after_last_use(self, buffer: int, stream: Any) -> Iterator[None]:
        """Makes the filling and the reading of a stream buffer take turns. The host waits for neither."""
        stream.wait_event(self._last_uses[buffer])
        with cuda.stream(stream):
            yield
        self._last_uses[buffer].record(stream)

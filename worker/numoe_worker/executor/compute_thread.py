"""The one thread that computes. It runs the orchestrator's jobs, and between them other workers' calls."""

import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from numoe.errors import NumoeError
from numoe_worker.executor.executor import Part

T = TypeVar("T")
_DONE = object()


class Driver:
    def __init__(self) -> None:
        self.part: Part | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="driver", daemon=True)
        self._thread.start()

    def stream(self, job: Callable[[], Iterator[T]]) -> Iterator[T]:
        """Runs a job on the thread, which does not wait for its results to be taken."""
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def run() -> None:
            try:
                for result in job():
                    results.put(result)
                results.put(_DONE)
            except Exception as error:
                results.put(
                    error.with_traceback(None) if isinstance(error, NumoeError) else error
                )  # It would hold the part.

        self._submit(run)
        while (result := results.get()) is not _DONE:
            if isinstance(result, Exception):
                raise result
            yield result

    def call(self, job: Callable[[], T]) -> T:
        (result,) = self.stream(lambda: iter([job()]))
        return result

    def interrupt(self) -> None:
        """Cuts the running job short at its next operation. The part can run no more."""
        if part := self.part:
            part.stop()

    def stop(self) -> None:
        self.interrupt()
        self._submit(None)
        self._thread.join()

    def _submit(self, job: Callable[[], None] | None) -> None:
        self._jobs.put(job)
        if part := self.part:
            part.wake()

    def _work(self) -> None:
        while True:
            while self.part and self._jobs.empty():
                self.part.serve()
            if (job := self._jobs.get()) is None:
                return
            job()

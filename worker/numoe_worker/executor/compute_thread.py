"""The one thread that drives the kernels. It runs the orchestrator's jobs, and between them other workers' calls."""

import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from numoe.errors import NumoeError
from numoe_worker.executor.executor import Executor

T = TypeVar("T")
_DONE = object()


class ComputeThread:
    def __init__(self) -> None:
        self.executor: Executor | None = None  # Only the thread's own jobs set this.
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None ends the thread.
        self._thread = threading.Thread(target=self._work, name="compute", daemon=True)
        self._thread.start()

    def stream(self, job: Callable[[], Iterator[T]]) -> Iterator[T]:
        """Runs a job on the thread, and yields its results. The job does not wait for them to be taken."""
        results: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def run() -> None:
            try:
                for result in job():
                    results.put(result)
                results.put(_DONE)
            except NumoeError as error:
                results.put(error.with_traceback(None))  # The traceback would keep the executor's memory alive.
            except Exception as error:
                results.put(error)

        self._submit(run)
        while (result := results.get()) is not _DONE:
            if isinstance(result, Exception):
                raise result
            yield result

    def call(self, job: Callable[[], T]) -> T:
        (result,) = self.stream(lambda: iter([job()]))
        return result

    def stop_executor(self) -> None:
        executor = self.executor
        if executor:
            executor.stop()

    def stop(self) -> None:
        self.stop_executor()
        self._submit(None)
        self._thread.join()

    def _submit(self, job: Callable[[], None] | None) -> None:
        self._jobs.put(job)
        executor = self.executor
        if executor:
            executor.wake()

    def _work(self) -> None:
        while True:
            while self.executor and self._jobs.empty():
                self.executor.serve()
            job = self._jobs.get()
            if job is None:
                return
            job()

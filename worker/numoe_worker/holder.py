"""The holder, which keeps a local worker's weights while the process that computes comes and goes.

It loads the weights, records the programs, and then forks the worker. The two share that memory, huge pages included.
So a lost worker is replaced by another fork, which reads nothing. For a new plan, a holder forks another holder, which
loads only the weights that are new. A GPU's driver does not survive a fork, so a GPU worker loads for itself.
Where the system cannot fork, a holder becomes its worker, and a lost worker is replaced by loading again.

Each of these processes has a line, which is a socket to the orchestrator. It lives only as long as its line is open.
"""

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from numoe.errors import NumoeError, UnavailableError
from numoe.platform.memory import close_shared
from numoe.platform.processes import CAN_FORK, fork_orphan, name_process, receive_descriptor
from numoe.security import Security
from numoe.v1 import worker_pb2 as pb
from numoe_worker.backends.cpu.weight_memory import WeightMemory
from numoe_worker.executor.executor import Executor
from numoe_worker.executor.runner import Runner
from numoe_worker.server.listening import listening
from numoe_worker.server.service import checked_plan

_PROGRESS_SECONDS = 0.1
_LINE_ERRORS = (EOFError, OSError)  # These mean that the orchestrator has closed the line, or has died.


class Holder:
    """A holder must never start gRPC, and must have no other thread when it forks."""

    def __init__(self, line: Connection) -> None:
        self._line = line
        self._weight_memory = WeightMemory()
        self._executor: Executor | None = None

    def run(self) -> NoReturn:
        name_process("numoe-holder")
        with suppress(*_LINE_ERRORS):
            self._send(pb.LineReply(pid=os.getpid()))
            while True:
                request = pb.HolderRequest.FromString(self._line.recv_bytes())
                failure = self._try_to_obey(request)
                if failure:
                    self._send(failure)
                    gc.collect()  # This ends the threads of an executor that has failed to load.
        sys.exit()

    def _try_to_obey(self, request: pb.HolderRequest) -> pb.LineReply | None:
        """Returns the reply that reports a failure, if there was one."""
        try:
            self._obey(request)
        except NumoeError as error:
            return pb.LineReply(error=str(error), status=error.status)
        except OSError as error:
            return pb.LineReply(error=f"A worker cannot start: {error}.", status=UnavailableError.status)
        return None

    def _obey(self, request: pb.HolderRequest) -> None:
        if request.HasField("load"):
            with self._descriptor() as shared_memory:
                self._load(request.load, shared_memory)
        elif request.HasField("fork_holder"):
            self._fork("numoe-holder")
        else:
            with self._descriptor() as shared_memory:
                if not CAN_FORK or self._fork("numoe-worker"):
                    self._work(request.fork_worker, shared_memory)

    def _load(self, request: pb.LoadRequest, shared_memory: int) -> None:
        self._executor = None
        gc.collect()
        progress = pb.LoadProgress()
        notices: list[str] = []
        with self._reporting(progress):
            executor = Executor(checked_plan(request), request.worker, shared_memory, self._weight_memory)
            for latest in executor.load():
                progress.done_bytes = latest.done_bytes
                progress.total_bytes = latest.total_bytes
                notices += latest.notices
            executor.runtime.end_threads()
        self._executor = executor
        progress.notices.extend(notices)
        self._send(pb.LineReply(progress=progress, is_done=True))

    def _fork(self, name: str) -> bool:
        """Returns True in the new process, which has a line of its own."""
        line = Connection(receive_descriptor(self._line))
        if not fork_orphan(name):
            line.close()
            return False
        self._line.close()
        self._line = line
        self._send(pb.LineReply(pid=os.getpid()))
        return True

    def _work(self, start: pb.WorkerStart, shared_memory: int) -> NoReturn:
        runner = Runner()
        if self._executor:
            runner.resume(self._executor, start.epoch)
        with (
            listening(runner, start.address, Security(), start.token, shared_memory) as address,
            suppress(*_LINE_ERRORS),
        ):
            self._send(pb.LineReply(is_done=True, address=address))
            self._line.recv_bytes()
        sys.exit()

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        descriptor = receive_descriptor(self._line)
        try:
            yield descriptor
        finally:
            close_shared(descriptor)

    @contextmanager
    def _reporting(self, progress: pb.LoadProgress) -> Iterator[None]:
        """Keeps sending the progress. The reports also let each end of the line see that the other is alive."""
        is_over = threading.Event()

        def report() -> None:
            try:
                while not is_over.wait(_PROGRESS_SECONDS):
                    self._send(pb.LineReply(progress=progress))
            except ConnectionError:
                os._exit(0)

        reporter = threading.Thread(target=report)
        reporter.start()
        try:
            yield
        finally:
            is_over.set()
            reporter.join()

    def _send(self, reply: pb.LineReply) -> None:
        self._line.send_bytes(reply.SerializeToString())

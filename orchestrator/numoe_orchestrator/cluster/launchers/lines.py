"""A process on this host, with the socket that is its line. The process lives only as long as the line is open."""

import asyncio
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

import grpc

from numoe import rpc
from numoe.errors import UnavailableError
from numoe.platform.processes import kill_process, send_descriptor
from numoe.v1 import worker_pb2 as pb

_EXIT_SECONDS = 3
_POLL_SECONDS = 0.002


class LineProcess:
    """The process must be given the other end of `line`. If it was not forked, `spawned` must be set too."""

    def __init__(self, name: str, line: socket.socket) -> None:
        self.name = name
        self.pid = 0
        self.spawned: subprocess.Popen[bytes] | None = None  # This may be a wrapper around the process.
        self._socket = line
        self._line = Connection(line.dup().detach())
        self._replies: asyncio.Queue[pb.LineReply | None] = asyncio.Queue()  # None follows the last reply.
        self._has_hung_up = asyncio.Event()
        self._is_killed = False
        self._is_reaped = False
        self._status: int | None = None
        line_to_read = Connection(line.dup().detach())
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._read_all, args=(line_to_read, loop), name="line", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return not (self._is_killed or self._has_hung_up.is_set())

    def send(self, request: pb.HolderRequest, descriptors: Sequence[int]) -> None:
        """Blocks until the process has taken most of a large request. A dead process is reported by `receive`."""
        with suppress(OSError):
            self._line.send_bytes(request.SerializeToString())
            for descriptor in descriptors:
                send_descriptor(self._line, descriptor, self.pid)

    async def receive(self, seconds: float) -> pb.LineReply:
        """Raises if the process fails or dies. It is killed if it says nothing in time."""
        try:
            async with asyncio.timeout(seconds):
                reply = await self._replies.get()
        except TimeoutError:
            self.kill()
            raise UnavailableError(f"Worker {self.name} has said nothing for {seconds} s.") from None
        if reply is None:
            raise await self.death()
        if reply.error:
            raise rpc.error_of(grpc.StatusCode[reply.status], reply.error)
        return reply

    async def death(self) -> UnavailableError:
        """Waits for the process to end, and returns an error that says how it did."""
        await self._wait()
        status = self._status
        if status is None:
            return UnavailableError(f"Worker {self.name} died.")
        if status >= 0:
            return UnavailableError(f"Worker {self.name} died with status {status}.")
        message = f"Worker {self.name} died of signal {-status} ({signal.strsignal(-status)})."
        if -status == signal.SIGKILL:
            message += " The system may have run out of memory."
        return UnavailableError(message)

    def kill(self) -> None:
        self._is_killed = True
        if self.pid and not self._has_hung_up.is_set():
            kill_process(self.pid)
        if self.spawned:
            self.spawned.kill()

    async def close(self) -> None:
        try:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            if not await self._ends_in_time():
                self.kill()
                await self._ends_in_time()
        finally:
            self._hang_up()
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # This ends the thread that reads.
            self._line.close()
            self._socket.close()

    async def _ends_in_time(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                await self._wait()
                return True
        return False

    async def _wait(self) -> None:
        await self._has_hung_up.wait()
        while not self._reap():  # Its files close a moment before a process has ended.
            await asyncio.sleep(_POLL_SECONDS)

    def _reap(self) -> bool:
        """Returns whether the process has ended."""
        if self.spawned:
            self._status = self.spawned.poll()
            return self._status is not None
        if self._is_reaped or not self.pid:
            return True
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            return True  # Another process has adopted it.
        if pid:
            self._is_reaped = True
            self._status = os.waitstatus_to_exitcode(status)
        return self._is_reaped

    def _read_all(self, line: Connection, loop: asyncio.AbstractEventLoop) -> None:
        """This runs on a thread, because not every system's event loop can watch a socket that others write to."""
        with line, suppress(RuntimeError):  # The loop may have been closed.
            with suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(self._take, pb.LineReply.FromString(line.recv_bytes()))
            loop.call_soon_threadsafe(self._hang_up)

    def _take(self, reply: pb.LineReply) -> None:
        self.pid = reply.pid or self.pid
        self._replies.put_nowait(reply)

    def _hang_up(self) -> None:
        if not self._has_hung_up.is_set():
            self._has_hung_up.set()
            self._replies.put_nowait(None)

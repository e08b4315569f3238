"""Remote workers on loopback, links that can be cut, and requests that must not notice."""

import json
import os
import signal
import socket
import threading
from contextlib import contextmanager, suppress

import psutil

from tests.support.builds import HERE
from tests.support.processes import start, wait_until

# With these, every worker has the same arithmetic, wherever it runs.
EXACTLY = ("--isa", "portable")
SEEDED = {"token_ids": [5, 6], "seed": 1, "presence_penalty": 99, "ignore_eos": True}
ADMIN = HERE.with_env(NUMOE_ADMIN_TOKEN="root")


class RemoteWorker:
    def __init__(self, *flags, machine=HERE):
        self.address, self._flags, self._machine = "127.0.0.1:0", flags, machine
        self.start()

    def start(self):
        self.process = start("worker", "--json", "--listen", self.address, "-t", 1, *self._flags, machine=self._machine)
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        self.address = json.loads(line)["address"]

    def close(self):
        self.process.kill()
        stderr = self.process.communicate()[1]
        assert "Traceback" not in stderr, stderr


class Wire:
    """Forwards TCP. While it is cut, nothing arrives and nobody is told."""

    def __init__(self, target):
        self.is_whole, self._target = threading.Event(), ("127.0.0.1", int(target.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.is_whole.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.is_whole.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with suppress(OSError), source:
            while data := source.recv(1 << 16):
                self.is_whole.wait()
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def holders_of(server):
    return [child for child in psutil.Process(server.process.pid).children() if child.name() == "numoe-holder"]


def kill_worker(server, index=0, with_holders=False):
    """Without its holder, a worker must be loaded from the files again."""
    pid = server.client.status().workers[index].pid
    for holder in holders_of(server) if with_holders else ():
        holder.kill()
        wait_until(lambda holder=holder: holder.status() == psutil.STATUS_ZOMBIE)
    os.kill(pid, signal.SIGKILL)


def deployment(folder, model, workers, **placement):
    path = folder / f"{os.urandom(4).hex()}.yaml"
    path.write_text(
        json.dumps({"model": {"source": str(model), "context": 4096}, "workers": workers, "placement": placement})
    )
    return path


@contextmanager
def remote_workers(folder, count, *flags, machine=HERE):
    workers = []
    try:
        for index in range(count):
            workers.append(RemoteWorker("--cache", folder / f"cache{index}", *flags, machine=machine))
        yield workers
    finally:
        for worker in workers:
            worker.close()

"""Has a Ray cluster find machines for workers. Ray only starts them: rows and heartbeats go over numoe's own gRPC."""

import json
import os
import secrets
import subprocess
import sys
from importlib.util import find_spec
from typing import Any, NamedTuple

from numoe.errors import InputError, UnavailableError
from numoe.security import Security
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.deployment import Worker

PLACING_SECONDS = 60


class _WorkerActor:
    """Runs a worker as its child. Ray would leave the child running, so the child lives only until its input ends."""

    def start(self, threads: int, token: str) -> str:
        """Returns the worker's address."""
        import ray

        listen = str(Address(ray.util.get_node_ip_address(), 0))
        flags = ["--listen", listen, "-t", str(threads), "--json", "--until-input-ends"]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "numoe_orchestrator", "worker", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "NUMOE_WORKER_TOKEN": token},
        )
        assert self._process.stdout
        return str(json.loads(self._process.stdout.readline())["address"])

    def stop(self) -> None:
        """Kills the worker, because a frozen worker would not see its input end."""
        self._process.kill()


class _PlacedWorker(NamedTuple):
    actor: Any
    address: str


class RayLauncher:
    """Starts and stops workers on Ray. Its methods block."""

    def __init__(self) -> None:
        if not find_spec("ray"):
            raise InputError("Workers on Ray need the ray package. In numoe's checkout, run: pip install '.[ray]'")
        import ray

        self._ray: Any = ray
        try:
            ray.init(os.environ.get("RAY_ADDRESS") or "auto", log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            raise InputError(f"Cannot join a Ray cluster. Set RAY_ADDRESS. {str(error).splitlines()[0]}") from None
        self._token = Security.from_environment().worker_token or secrets.token_hex(16)
        os.environ["NUMOE_WORKER_TOKEN"] = self._token  # The first stage's worker needs the token too, and inherits it.
        self._placed: dict[Worker, _PlacedWorker] = {}

    def address_of(self, worker: Worker) -> str:
        """Starts the worker, unless it has been started."""
        if worker not in self._placed:
            self._placed[worker] = self._start(worker)
        return self._placed[worker].address

    def keep_only(self, workers: list[Worker]) -> None:
        for worker in self._placed.keys() - workers:
            self.drop(worker)

    def drop(self, worker: Worker) -> bool:
        """Stops the worker. Returns whether it had been started."""
        placed = self._placed.pop(worker, None)
        if placed is None:
            return False
        self._ray.wait([placed.actor.stop.remote()], timeout=1)
        self._ray.kill(placed.actor)
        return True

    def close(self) -> None:
        self.keep_only([])
        self._ray.shutdown()

    def _start(self, worker: Worker) -> _PlacedWorker:
        actor_class = self._ray.remote(_WorkerActor)
        actor = actor_class.options(num_cpus=worker.ray, memory=worker.memory, scheduling_strategy="SPREAD").remote()
        try:
            address = self._ray.get(actor.start.remote(worker.ray, self._token), timeout=PLACING_SECONDS)
        except self._ray.exceptions.RayError as error:
            self._ray.kill(actor)
            raise UnavailableError(f"Ray did not start worker {worker.name}: {_reason_of(error)}") from None
        return _PlacedWorker(actor, address)


def _reason_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no node has room for it"
    return str(error).strip().splitlines()[-1]

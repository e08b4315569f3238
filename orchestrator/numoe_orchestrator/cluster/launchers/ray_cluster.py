"""Has a Ray cluster find room for workers. Ray only starts them: rows and health go over numoe's own gRPC."""

import json
import os
import secrets
import subprocess
import sys
from importlib.util import find_spec
from typing import Any

from numoe.errors import InputError, UnavailableError
from numoe.security import Security
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.deployment import Worker

PLACING_SECONDS = 60


class _Keeper:
    """The actor. Ray would leave its child running, so the child lives only until its input ends."""

    def start(self, threads: int, token: str) -> str:
        import ray

        listen = str(Address(ray.util.get_node_ip_address(), 0))
        flags = ("worker", "--listen", listen, "-t", str(threads), "--json", "--until-input-ends")
        command, pipe = [sys.executable, "-P", "-m", "numoe_orchestrator", *flags], subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=os.environ | {"NUMOE_WORKER_TOKEN": token}
        )
        assert self._process.stdout
        return str(json.loads(self._process.stdout.readline())["address"])

    def stop(self) -> None:
        """A frozen one would not see its input end."""
        self._process.kill()


class RayLauncher:
    """Its methods block."""

    def __init__(self) -> None:
        if not find_spec("ray"):
            raise InputError("Workers on Ray need the ray package. Run: pip install 'numoe[ray]'")
        import ray

        self._ray: Any = ray
        try:
            ray.init(os.environ.get("RAY_ADDRESS") or "auto", log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            raise InputError(f"Cannot join a Ray cluster. Set RAY_ADDRESS. {str(error).splitlines()[0]}") from None
        # The first stage's worker needs it too, and inherits it.
        self._token = os.environ["NUMOE_WORKER_TOKEN"] = Security.from_environment().worker_token or secrets.token_hex(
            16
        )
        self._placed: dict[Worker, tuple[Any, str]] = {}

    def address_of(self, worker: Worker) -> str:
        if worker not in self._placed:
            options = {"num_cpus": worker.ray, "memory": worker.memory, "scheduling_strategy": "SPREAD"}
            actor = self._ray.remote(_Keeper).options(**options).remote()
            try:
                self._placed[worker] = (
                    actor,
                    self._ray.get(actor.start.remote(worker.ray, self._token), timeout=PLACING_SECONDS),
                )
            except self._ray.exceptions.RayError as error:
                self._ray.kill(actor)
                reason = (
                    "no node has room for it"
                    if isinstance(error, TimeoutError)
                    else str(error).strip().splitlines()[-1]
                )
                raise UnavailableError(f"Ray did not start worker {worker.name}: {reason}") from None
        return self._placed[worker][1]

    def keep_only(self, workers: list[Worker]) -> None:
        for worker in self._placed.keys() - workers:
            self.drop(worker)

    def drop(self, worker: Worker) -> bool:
        """Says whether there was one."""
        if actor := self._placed.pop(worker, (None,))[0]:
            self._ray.wait([actor.stop.remote()], timeout=1)
            self._ray.kill(actor)
        return actor is not None

    def close(self) -> None:
        self.keep_only([])
        self._ray.shutdown()

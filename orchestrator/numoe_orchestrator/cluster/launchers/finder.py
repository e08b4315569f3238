"""Finds out which of a deployment's remote workers can be reached."""

import asyncio
import logging
from contextlib import suppress

from numoe.errors import NumoeError, UnavailableError
from numoe_orchestrator.cluster.launchers.ray_cluster import RayLauncher
from numoe_orchestrator.cluster.launchers.remote import describe_host
from numoe_orchestrator.config.deployment import Deployment, Worker
from numoe_orchestrator.hardware.machine import Host
from numoe_orchestrator.planner.workers import remote_workers

log = logging.getLogger(__name__)


class HostFinder:
    def __init__(self) -> None:
        self._ray: RayLauncher | None = None

    async def all_of(self, deployment: Deployment, wait_seconds: float = 0) -> tuple[Host, ...]:
        """Raises unless every remote worker answers. Each has `wait_seconds` to start listening."""
        hosts = [await self._find(worker, wait_seconds) for worker in remote_workers(deployment)]
        return tuple(hosts)

    async def those_that_answer(self, deployment: Deployment) -> tuple[Host, ...]:
        hosts = await asyncio.gather(*map(self._try_to_find, remote_workers(deployment)))
        return tuple(host for host in hosts if host is not None)

    async def does_any_answer(self, workers: list[Worker]) -> bool:
        """Unlike `those_that_answer`, this logs nothing, so it can be called again and again."""
        for worker in workers:
            with suppress(NumoeError):
                await self._find(worker)
                return True
        return False

    async def keep_only(self, deployment: Deployment) -> None:
        """Stops the workers that Ray has started for other deployments."""
        if self._ray:
            await asyncio.to_thread(self._ray.keep_only, remote_workers(deployment))

    def close(self) -> None:
        if self._ray:
            self._ray.close()

    async def _try_to_find(self, worker: Worker) -> Host | None:
        try:
            return await self._find(worker)
        except NumoeError as error:
            log.warning("%s", error)
            return None

    async def _find(self, worker: Worker, wait_seconds: float = 0) -> Host:
        if worker.address:
            return await describe_host(worker.name, str(worker.address), wait_seconds)
        if self._ray is None:
            self._ray = await asyncio.to_thread(RayLauncher)
        try:
            return await _describe_on_ray(self._ray, worker)
        except UnavailableError:
            was_running = await asyncio.to_thread(self._ray.drop, worker)
            if not was_running:
                raise
            return await _describe_on_ray(self._ray, worker)  # Ray starts another in its place.


async def _describe_on_ray(ray: RayLauncher, worker: Worker) -> Host:
    address = await asyncio.to_thread(ray.address_of, worker)
    return await describe_host(worker.name, address)

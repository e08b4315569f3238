"""Finds out which of a deployment's remote workers can be had."""

import asyncio
import logging

from numoe.errors import NumoeError, UnavailableError
from numoe_orchestrator.cluster.launchers.ray_cluster import RayLauncher
from numoe_orchestrator.cluster.launchers.remote import describe_host
from numoe_orchestrator.config.deployment import Deployment, Worker
from numoe_orchestrator.hardware.machine import Host
from numoe_orchestrator.planner.workers import remote_workers

log = logging.getLogger(__name__)


class Finder:
    def __init__(self) -> None:
        self._ray: RayLauncher | None = None

    async def all_of(self, deployment: Deployment, patience: float = 0) -> tuple[Host, ...]:
        return tuple([await self._find(worker, patience) for worker in remote_workers(deployment)])

    async def those_that_answer(self, deployment: Deployment) -> tuple[Host, ...]:
        async def try_to_find(worker: Worker) -> Host | None:
            try:
                return await self._find(worker)
            except NumoeError as error:
                log.warning("%s", error)
                return None

        return tuple(filter(None, await asyncio.gather(*map(try_to_find, remote_workers(deployment)))))

    async def keep_only(self, deployment: Deployment) -> None:
        if self._ray:
            await asyncio.to_thread(self._ray.keep_only, remote_workers(deployment))

    def close(self) -> None:
        if self._ray:
            self._ray.close()

    async def _find(self, worker: Worker, patience: float = 0) -> Host:
        if worker.address:
            return await describe_host(worker.name, str(worker.address), patience)
        ray = self._ray = self._ray or await asyncio.to_thread(RayLauncher)
        try:
            return await describe_host(worker.name, await asyncio.to_thread(ray.address_of, worker))
        except UnavailableError:
            if not await asyncio.to_thread(ray.drop, worker):
                raise
            return await describe_host(worker.name, await asyncio.to_thread(ray.address_of, worker))

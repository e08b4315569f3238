"""A service's Prometheus metrics."""

from prometheus_client import CollectorRegistry, generate_latest

from numoe_orchestrator.server.llama_metrics import LlamaCollector
from numoe_orchestrator.server.request_metrics import RequestMetrics
from numoe_orchestrator.server.state_metrics import StateCollector
from numoe_orchestrator.service.service import Service


class Metrics:
    def __init__(self, service: Service) -> None:
        self._supervisor = service.supervisor
        self._registry = CollectorRegistry()
        self._registry.register(StateCollector(service.setup.name, service.engine.scheduler, service.supervisor))
        llama_names = None
        if service.setup.has_llama_metrics:
            llama_names = LlamaCollector(service.engine.scheduler.admission)
            self._registry.register(llama_names)
        self.requests = RequestMetrics(self._registry, service.setup.name, llama_names)

    async def exposition(self) -> bytes:
        """Returns the body of /metrics, with fresh reports from the workers."""
        if self._supervisor.cluster:
            await self._supervisor.cluster.refresh_reports()
        return generate_latest(self._registry)

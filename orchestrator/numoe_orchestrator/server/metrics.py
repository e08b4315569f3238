"""A service's Prometheus metrics."""

from prometheus_client import CollectorRegistry, generate_latest

from numoe_orchestrator.requests.keyring import UNNAMED, Keyring
from numoe_orchestrator.server.llama_metrics import LlamaCollector
from numoe_orchestrator.server.request_metrics import RequestMetrics
from numoe_orchestrator.server.state_metrics import StateCollector
from numoe_orchestrator.service.service import Service
from numoe_orchestrator.service.services import Services


class _ServiceMetrics:
    def __init__(self, service: Service) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(StateCollector(service))
        llama_names = None
        if service.setup.has_llama_metrics:
            llama_names = LlamaCollector(service.engine.scheduler.admission)
            self.registry.register(llama_names)
        self.requests = RequestMetrics(self.registry, service.setup.name, llama_names)


class Metrics:
    """They are those of the current model. With another model, the counters start again."""

    def __init__(self, services: Services, keyring: Keyring) -> None:
        self._keyring = keyring
        self._services = services
        self._by_service: dict[Service, _ServiceMetrics] = {}

    @property
    def requests(self) -> RequestMetrics:
        return self._of(self._services.current).requests

    def observer_for(self, service: Service) -> RequestMetrics:
        current = self._services.current
        self._by_service = {current: self._of(current)}
        return self._of(service).requests

    async def exposition(self) -> bytes:
        """Returns the body of /metrics, with fresh reports from the workers."""
        service = self._services.current
        if service.supervisor.cluster:
            await service.supervisor.cluster.refresh_reports()
        self._of(service).requests.expect_keys({key.name for key in self._keyring.keys} or {UNNAMED})
        return generate_latest(self._of(service).registry)

    def _of(self, service: Service) -> _ServiceMetrics:
        if service not in self._by_service:
            self._by_service[service] = _ServiceMetrics(service)
        return self._by_service[service]

"""A process's Prometheus metrics. With several models, each model's samples have the label `model_name`."""

import asyncio
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from numoe import __version__
from numoe.errors import UnknownModelError
from numoe.platform.memory import resident_bytes
from numoe_orchestrator.requests.keyring import UNNAMED, Keyring
from numoe_orchestrator.server.llama_metrics import LlamaCollector
from numoe_orchestrator.server.request_metrics import RequestMetrics
from numoe_orchestrator.server.state_metrics import StateCollector
from numoe_orchestrator.service.models import Models
from numoe_orchestrator.service.service import STATES, Service
from numoe_orchestrator.service.slots import Slot

_REJECTIONS = "numoe_requests_rejected"


class _ModelCounters:
    """These go on counting when their model is loaded again."""

    def __init__(self, name: str, has_llama_names: bool) -> None:
        self.registry = CollectorRegistry()
        self.llama_names = LlamaCollector() if has_llama_names else None
        self.requests = RequestMetrics(self.registry, name, self.llama_names)


class Metrics(Collector):
    def __init__(self, models: Models, keyring: Keyring) -> None:
        self._keyring = keyring
        self._models = models
        self._by_name: dict[str, _ModelCounters] = {}

    def observer_for(self, service: Service) -> RequestMetrics:
        return self._counters_of(service.setup.name).requests

    def on_rejected(self, reason: str, asked_name: str = "") -> None:
        """A refusal that belongs to none of several models is counted under an empty name."""
        try:
            name = self._models.slot_for(asked_name).name
        except UnknownModelError:
            name = ""
        self._counters_of(name).requests.on_rejected(reason)

    async def exposition(self) -> bytes:
        """Returns the body of /metrics, with fresh reports from the workers."""
        clusters = [slot.service.supervisor.cluster for slot in self._models.slots if slot.service]
        await asyncio.gather(*(cluster.refresh_reports() for cluster in clusters if cluster))
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("numoe_orchestrator_resident_bytes", "Memory that it holds.", resident_bytes())
        families: dict[str, Metric] = {}
        for name, family in self._families_by_model():
            if self._models.has_several:
                family.samples = [each._replace(labels={**each.labels, "model_name": name}) for each in family.samples]
            if family.name in families:
                families[family.name].samples += family.samples
            else:
                families[family.name] = family
        yield from families.values()

    def _families_by_model(self) -> Iterator[tuple[str, Metric]]:
        for slot in self._models.slots:
            for family in self._families_of(slot):
                yield slot.name, family
        if self._models.has_several:
            for family in self._counters_of("").registry.collect():
                if family.name == _REJECTIONS:
                    yield "", family

    def _families_of(self, slot: Slot) -> Iterator[Metric]:
        state = GaugeMetricFamily("numoe_state", "1 for the state that the model is in.", labels=["state"])
        for name in STATES:
            state.add_metric([name], name == slot.state)
        yield state
        info = GaugeMetricFamily("numoe_build_info", "What is running.", labels=["version", "model_name"])
        info.add_metric([__version__, slot.name], 1)
        yield info
        loads = CounterMetricFamily("numoe_model_loads", "Times that the model was loaded.", labels=["model_name"])
        loads.add_metric([slot.name], slot.loads)
        yield loads
        if slot.service:
            yield from StateCollector(slot.service).collect()
        if slot.service or slot.name in self._by_name:
            counters = self._counters_of(slot.name)
            counters.requests.expect_keys({key.name for key in self._keyring.keys} or {UNNAMED})
            yield from counters.registry.collect()
            if counters.llama_names and slot.service:
                yield from counters.llama_names.collect(slot.service.engine.scheduler.admission)

    def _counters_of(self, name: str) -> _ModelCounters:
        if name not in self._by_name:
            self._by_name[name] = _ModelCounters(name, self._models.catalog.has_llama_metrics)
        return self._by_name[name]

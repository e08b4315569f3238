"""Prometheus metrics that are read when they are asked for, from the scheduler and from the workers' latest reports."""

import itertools
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from numoe.plan import BUFFERS
from numoe.v1 import worker_pb2 as pb
from numoe_orchestrator.cluster.cluster import Cluster
from numoe_orchestrator.engine.speculative.advisor import Source
from numoe_orchestrator.planner import Planned
from numoe_orchestrator.service.service import Service
from numoe_orchestrator.service.status import PLACEMENT_KEYS, placement_of

_FIRST_CALL_BUCKET_SECONDS = 10e-6  # Each further bucket's bound is twice the bound before it.


class StateCollector(Collector):
    def __init__(self, service: Service) -> None:
        self._model = service.setup.name
        self._scheduler = service.engine.scheduler
        self._supervisor = service.supervisor

    def collect(self) -> Iterator[Metric]:
        yield from self._admission_metrics()
        yield from self._scheduler_totals()
        cluster = self._supervisor.cluster
        if cluster:
            yield from self._liveness_metrics()
            yield from _plan_metrics(self._supervisor.arrangement.planned)
            yield from _worker_metrics(cluster)
            yield from _gpu_metrics(cluster)
            yield from _expert_cache_metrics(cluster)
            yield _routing_metric(cluster)

    def _admission_metrics(self) -> Iterator[Metric]:
        admission = self._scheduler.admission
        yield self._gauge("numoe_num_requests_running", "Requests that hold pages.", admission.running_count)
        yield self._gauge("numoe_num_requests_waiting", "Requests in the queue.", admission.waiting_count)
        usage = admission.cache.usage
        yield self._gauge("numoe_kv_cache_usage_perc", "The part of the KV cache in use, from 0 to 1.", usage)

    def _scheduler_totals(self) -> Iterator[Metric]:
        totals = self._scheduler.totals
        yield self._counter("numoe_num_preemptions", "Requests that lost their pages.", totals.preemptions)
        computed = totals.prompt_tokens_computed
        yield self._counter("numoe_prompt_tokens_computed", "Prompt tokens that went through the model.", computed)

        yield self._counter("numoe_pictures_encoded", "Images, or tiles of them, encoded.", totals.pictures_encoded)

        labels = ["model_name", "source"]
        drafted = CounterMetricFamily("numoe_spec_decode_num_draft_tokens", "Tokens drafted.", labels=labels)
        accepted = CounterMetricFamily("numoe_spec_decode_num_accepted_tokens", "Tokens accepted.", labels=labels)
        for source in get_args(Source):
            drafted.add_metric([self._model, source], totals.draft_tokens[source])
            accepted.add_metric([self._model, source], totals.accepted_tokens[source])
        yield drafted
        yield accepted

    def _liveness_metrics(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("numoe_worker_up", "1 while the worker answers.", labels=["worker"])
        restarts = CounterMetricFamily("numoe_worker_restarts", "Times that it was lost.", labels=["worker"])
        for name, value in self._supervisor.liveness.items():
            up.add_metric([name], value)
            restarts.add_metric([name], self._supervisor.restarts[name])
        yield up
        yield restarts

    def _gauge(self, name: str, text: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(name, text, labels=["model_name"])
        gauge.add_metric([self._model], value)
        return gauge

    def _counter(self, name: str, text: str, value: float) -> Metric:
        counter = CounterMetricFamily(name, text, labels=["model_name"])
        counter.add_metric([self._model], value)
        return counter


def _plan_metrics(planned: Planned) -> list[Metric]:
    placement = placement_of(planned)
    info = GaugeMetricFamily("numoe_placement_info", "The placement in force.", labels=PLACEMENT_KEYS)
    info.add_metric([getattr(placement, key) for key in PLACEMENT_KEYS], 1)
    bandwidth = GaugeMetricFamily(
        "numoe_worker_assumed_bandwidth_bytes", "The bytes a second that the planner assumes.", labels=["worker"]
    )
    for worker, rates in zip(planned.plan.workers, planned.problem.workers.rates, strict=True):
        bandwidth.add_metric([worker.name], rates.bandwidth)
    return [info, bandwidth]


def _worker_metrics(cluster: Cluster) -> list[Metric]:
    info = GaugeMetricFamily("numoe_worker_info", "What the worker is.", labels=["worker", "kind", "node", "isa"])
    memory = GaugeMetricFamily("numoe_worker_memory_bytes", "Memory set aside.", labels=["worker", "buffer"])
    resident = GaugeMetricFamily("numoe_worker_resident_bytes", "Memory that it holds.", labels=["worker"])
    busy = CounterMetricFamily("numoe_worker_busy_seconds", "Time spent computing.", labels=["worker"])
    read = CounterMetricFamily("numoe_worker_weight_bytes_read", "Weights multiplied, once a step.", labels=["worker"])
    macs = CounterMetricFamily("numoe_kernel_macs", "Multiply-adds, without padding.", labels=["worker", "isa"])
    calls = HistogramMetricFamily("numoe_share_call_seconds", "Its calls to other workers.", labels=["worker"])
    for worker, report in zip(cluster.plan.workers, cluster.reports, strict=True):
        if not report.isa:
            continue  # The worker has not reported yet.
        node = "" if worker.numa_node is None else str(worker.numa_node)
        info.add_metric([worker.name, worker.kind, node, report.isa], 1)
        for buffer in sorted({*BUFFERS, *report.memory}):
            memory.add_metric([worker.name, buffer], report.memory.get(buffer, 0))
        resident.add_metric([worker.name], report.resident_bytes)
        busy.add_metric([worker.name], report.busy_seconds)
        read.add_metric([worker.name], sum(totals.weight_bytes for totals in report.operations.values()))
        for isa, count in sorted(report.macs.items()):
            macs.add_metric([worker.name, isa], count)
        calls.add_metric([worker.name], _call_buckets(report), report.call_seconds)
    return [info, memory, resident, busy, read, macs, calls]


def _call_buckets(report: pb.ReportReply) -> list[tuple[str, int]]:
    bounds = [f"{_FIRST_CALL_BUCKET_SECONDS * 2**index:g}" for index in range(len(report.call_buckets) - 1)]
    return list(zip([*bounds, "+Inf"], itertools.accumulate(report.call_buckets), strict=True))


def _gpu_metrics(cluster: Cluster) -> list[Metric]:
    """Without a GPU worker, these metrics are left out."""
    submissions = CounterMetricFamily("numoe_gpu_submissions", "Batches of work given to a GPU.", labels=["worker"])
    waits = CounterMetricFamily("numoe_gpu_waits", "Times that rows were fetched from a GPU.", labels=["worker"])
    moved = CounterMetricFamily("numoe_gpu_moved_bytes", "Traffic with a GPU, once loaded.", labels=["worker", "what"])
    for worker, report in zip(cluster.plan.workers, cluster.reports, strict=True):
        if not report.HasField("gpu"):
            continue
        submissions.add_metric([worker.name], report.gpu.submissions)
        waits.add_metric([worker.name], report.gpu.waits)
        for what, size in sorted(report.gpu.moved_bytes.items()):
            moved.add_metric([worker.name, what], size)
    return [family for family in (submissions, waits, moved) if family.samples]


def _expert_cache_metrics(cluster: Cluster) -> list[Metric]:
    """Every worker has these, which stay 0 without a cache."""
    queries = CounterMetricFamily("numoe_expert_cache_queries", "Experts looked for in a cache.", labels=["worker"])
    hits = CounterMetricFamily("numoe_expert_cache_hits", "Those that were there.", labels=["worker"])
    read = CounterMetricFamily("numoe_expert_cache_read_bytes", "Experts brought into a cache.", labels=["worker"])
    for worker, report in zip(cluster.plan.workers, cluster.reports, strict=True):
        queries.add_metric([worker.name], report.expert_cache.queries)
        hits.add_metric([worker.name], report.expert_cache.hits)
        read.add_metric([worker.name], report.expert_cache.read_bytes)
    return [queries, hits, read]


def _routing_metric(cluster: Cluster) -> Metric:
    tokens = CounterMetricFamily("numoe_expert_tokens", "Rows routed to an expert.", labels=["layer", "expert"])
    for report in cluster.reports:
        for layer, routing in sorted(report.routing.items()):
            for expert, count in enumerate(routing.counts):
                tokens.add_metric([str(layer), str(expert)], count)
    return tokens

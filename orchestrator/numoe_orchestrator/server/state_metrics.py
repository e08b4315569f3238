"""Prometheus metrics that are read when asked for: from the scheduler, and the workers' latest reports."""

import itertools
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from numoe.plan import BUFFERS
from numoe_orchestrator.cluster.cluster import Cluster
from numoe_orchestrator.engine.scheduler import Scheduler
from numoe_orchestrator.service.supervisor import Supervisor

_FIRST_CALL_BUCKET_SECONDS = 10e-6


class StateCollector(Collector):
    def __init__(self, model: str, scheduler: Scheduler, supervisor: Supervisor) -> None:
        self._model, self._scheduler, self._supervisor = model, scheduler, supervisor

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        for name, text, value in (
            ("num_requests_running", "Requests that hold pages.", sum(not s.finish_reason for s in scheduler.running)),
            ("num_requests_waiting", "Requests in the queue.", sum(not s.finish_reason for s in scheduler.waiting)),
            ("kv_cache_usage_perc", "The part of the KV cache in use, from 0 to 1.", scheduler.pages.usage),
        ):
            gauge = GaugeMetricFamily(f"numoe_{name}", text, labels=["model_name"])
            gauge.add_metric([self._model], value)
            yield gauge
        yield from self._scheduling()
        if cluster := self._supervisor.cluster:
            yield from (*self._workers(cluster), *self._gpus(cluster), self._routing(cluster))

    def _scheduling(self) -> Iterator[Metric]:
        lost = CounterMetricFamily("numoe_num_preemptions", "Requests that lost their pages.", labels=["model_name"])
        lost.add_metric([self._model], self._scheduler.preemptions)
        yield lost
        computed = CounterMetricFamily(
            "numoe_prompt_tokens_computed", "Prompt tokens that went through the model.", labels=["model_name"]
        )
        computed.add_metric([self._model], self._scheduler.prompt_tokens_computed)
        yield computed
        for name, what in (("draft", "guessed"), ("accepted", "accepted")):
            labels = ["model_name", "source"]
            tokens = CounterMetricFamily(f"numoe_spec_decode_num_{name}_tokens", f"Tokens {what}.", labels=labels)
            for source in ("lookup", "draft"):
                tokens.add_metric([self._model, source], self._scheduler.guess_totals[source, what])
            yield tokens

    def _workers(self, cluster: Cluster) -> Iterator[Metric]:
        up = GaugeMetricFamily("numoe_worker_up", "1 while the worker answers.", labels=["worker"])
        info = GaugeMetricFamily("numoe_worker_info", "What the worker is.", labels=["worker", "kind", "node", "isa"])
        memory = GaugeMetricFamily("numoe_worker_memory_bytes", "Memory set aside.", labels=["worker", "buffer"])
        busy = CounterMetricFamily("numoe_worker_busy_seconds", "Time spent computing.", labels=["worker"])
        read = CounterMetricFamily(
            "numoe_worker_weight_bytes_read", "Weights multiplied, once a step.", labels=["worker"]
        )
        macs = CounterMetricFamily("numoe_kernel_macs", "Multiply-adds, without padding.", labels=["worker", "isa"])
        calls = HistogramMetricFamily("numoe_share_call_seconds", "Its calls to other workers.", labels=["worker"])
        restarts = CounterMetricFamily("numoe_worker_restarts", "Times that it was lost.", labels=["worker"])
        for name in dict.fromkeys((*(worker.name for worker in cluster.plan.workers), *self._supervisor.absent)):
            restarts.add_metric([name], self._supervisor.restarts[name])
        for name in self._supervisor.absent:
            up.add_metric([name], 0)
        for index, (plan, report) in enumerate(zip(cluster.plan.workers, cluster.reports, strict=True)):
            up.add_metric([plan.name], cluster.is_alive(index))
            if not report.isa:
                continue
            info.add_metric(
                [plan.name, plan.kind, "" if plan.numa_node is None else str(plan.numa_node), report.isa], 1
            )
            for buffer, size in sorted((dict.fromkeys(BUFFERS, 0) | dict(report.memory)).items()):
                memory.add_metric([plan.name, buffer], size)
            busy.add_metric([plan.name], report.busy_seconds)
            read.add_metric([plan.name], sum(totals.weight_bytes for totals in report.operations.values()))
            for isa, count in sorted(report.macs.items()):
                macs.add_metric([plan.name, isa], count)
            bounds = [f"{_FIRST_CALL_BUCKET_SECONDS * 2**i:g}" for i in range(len(report.call_buckets) - 1)]
            buckets = zip([*bounds, "+Inf"], itertools.accumulate(report.call_buckets), strict=True)
            calls.add_metric([plan.name], list(buckets), report.call_seconds)
        yield from (up, restarts, info, memory, busy, read, macs, calls)

    def _gpus(self, cluster: Cluster) -> Iterator[Metric]:
        submissions = CounterMetricFamily("numoe_gpu_submissions", "Batches of work given to a GPU.", labels=["worker"])
        waits = CounterMetricFamily("numoe_gpu_waits", "Times that rows were fetched from a GPU.", labels=["worker"])
        moved = CounterMetricFamily(
            "numoe_gpu_moved_bytes", "Traffic with a GPU, once loaded.", labels=["worker", "what"]
        )
        for plan, report in zip(cluster.plan.workers, cluster.reports, strict=True):
            if report.HasField("gpu"):
                submissions.add_metric([plan.name], report.gpu.submissions)
                waits.add_metric([plan.name], report.gpu.waits)
                for what, size in sorted(report.gpu.moved_bytes.items()):
                    moved.add_metric([plan.name, what], size)
        yield from (family for family in (submissions, waits, moved) if family.samples)

    def _routing(self, cluster: Cluster) -> Metric:
        tokens = CounterMetricFamily("numoe_expert_tokens", "Rows routed to an expert.", labels=["layer", "expert"])
        for report in cluster.reports:
            for layer, routing in sorted(report.routing.items()):
                for expert, count in enumerate(routing.counts):
                    tokens.add_metric([str(layer), str(expert)], count)
        return tokens

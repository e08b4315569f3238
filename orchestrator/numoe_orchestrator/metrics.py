"""Prometheus metrics. Those about requests have vLLM's suffixes and labels."""

import itertools
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from numoe.plan import BUFFERS
from numoe_orchestrator.answer import Answer
from numoe_orchestrator.cluster import Cluster
from numoe_orchestrator.engine import Timeline
from numoe_orchestrator.scheduling.scheduler import Scheduler

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
_FIRST_CALL_BUCKET_SECONDS = 10e-6


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"numoe_{name}", text, ["model_name", *labels], registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"numoe_{name}_seconds", text, ["model_name"], registry=registry, buckets=_SECONDS).labels(
                model
            )

        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts and scored texts.").labels(model)
        self._generation_tokens = counter("generation_tokens", "Tokens generated.").labels(model)
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked for in the prefix cache.").labels(model)
        self._hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.").labels(model)
        ended = counter("request_success", "Requests that ended without an error.", "finished_reason")
        self._ended = {reason: ended.labels(model, reason) for reason in ("stop", "length", "abort")}
        self._queue = seconds("request_queue_time", "From a request's arrival to its first step.")
        self._prefill = seconds("request_prefill_time", "From a request's first step to its first token.")
        self._decode = seconds("request_decode_time", "From a request's first token to its last.")
        self._first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._between_tokens = seconds("inter_token_latency", "From token to token, averaged within a stream's piece.")
        self._whole = seconds("e2e_request_latency", "From a request's arrival to its end.")

    def observe_tokens(self, answer: Answer, tokens: int, previous: float) -> None:
        """`previous` is when the token before these came, or 0."""
        timeline = answer.timeline
        self._generation_tokens.inc(tokens)
        if not previous:
            self.prompt_tokens.inc(answer.prompt_tokens)
            self._queries.inc(answer.prompt_tokens)
            self._hits.inc(answer.sequence.reused or 0)
            self._queue.observe(timeline.scheduled - timeline.arrived)
            self._prefill.observe(timeline.first_token - timeline.scheduled)
            self._first_token.observe(timeline.first_token - timeline.arrived)
            tokens, previous = tokens - 1, timeline.first_token
        for _ in range(tokens):
            self._between_tokens.observe((timeline.last_token - previous) / tokens)

    def observe_end(self, reason: str | None, timeline: Timeline) -> None:
        if reason in self._ended:
            self._ended[reason].inc()
            self._whole.observe(time.monotonic() - timeline.arrived)
            if timeline.first_token:
                self._decode.observe(timeline.last_token - timeline.first_token)


class StateCollector(Collector):
    """Reads the scheduler and the workers' latest reports."""

    def __init__(self, model: str, scheduler: Scheduler, cluster: Cluster) -> None:
        self._model, self._scheduler, self._cluster = model, scheduler, cluster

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
        yield from self._workers()
        yield from self._gpus()
        yield self._routing()

    def _scheduling(self) -> Iterator[Metric]:
        lost = CounterMetricFamily("numoe_num_preemptions", "Requests that lost their pages.", labels=["model_name"])
        lost.add_metric([self._model], self._scheduler.preemptions)
        yield lost
        for name, what in (("draft", "guessed"), ("accepted", "accepted")):
            labels = ["model_name", "source"]
            tokens = CounterMetricFamily(f"numoe_spec_decode_num_{name}_tokens", f"Tokens {what}.", labels=labels)
            for source in ("lookup", "draft"):
                tokens.add_metric([self._model, source], self._scheduler.speculation.totals[source, what])
            yield tokens

    def _workers(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("numoe_worker_up", "1 while the worker's process runs.", labels=["worker"])
        info = GaugeMetricFamily("numoe_worker_info", "What the worker is.", labels=["worker", "kind", "node", "isa"])
        memory = GaugeMetricFamily("numoe_worker_memory_bytes", "Memory set aside.", labels=["worker", "buffer"])
        busy = CounterMetricFamily("numoe_worker_busy_seconds", "Time spent computing.", labels=["worker"])
        read = CounterMetricFamily(
            "numoe_worker_weight_bytes_read", "Weights multiplied, once a step.", labels=["worker"]
        )
        macs = CounterMetricFamily("numoe_kernel_macs", "Multiply-adds, without padding.", labels=["worker", "isa"])
        calls = HistogramMetricFamily("numoe_share_call_seconds", "Its calls to other workers.", labels=["worker"])
        for index, (plan, report) in enumerate(zip(self._cluster.plan.workers, self._cluster.reports, strict=True)):
            up.add_metric([plan.name], self._cluster.is_alive(index))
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
        yield from (up, info, memory, busy, read, macs, calls)

    def _gpus(self) -> Iterator[Metric]:
        submissions = CounterMetricFamily("numoe_gpu_submissions", "Batches of work given to a GPU.", labels=["worker"])
        waits = CounterMetricFamily("numoe_gpu_waits", "Times that rows were fetched from a GPU.", labels=["worker"])
        moved = CounterMetricFamily(
            "numoe_gpu_moved_bytes", "Traffic with a GPU, once loaded.", labels=["worker", "what"]
        )
        for plan, report in zip(self._cluster.plan.workers, self._cluster.reports, strict=True):
            if report.HasField("gpu"):
                submissions.add_metric([plan.name], report.gpu.submissions)
                waits.add_metric([plan.name], report.gpu.waits)
                for what, size in sorted(report.gpu.moved_bytes.items()):
                    moved.add_metric([plan.name, what], size)
        yield from (family for family in (submissions, waits, moved) if family.samples)

    def _routing(self) -> Metric:
        tokens = CounterMetricFamily("numoe_expert_tokens", "Rows routed to an expert.", labels=["layer", "expert"])
        for report in self._cluster.reports:
            for layer, routing in sorted(report.routing.items()):
                for expert, count in enumerate(routing.counts):
                    tokens.add_metric([str(layer), str(expert)], count)
        return tokens

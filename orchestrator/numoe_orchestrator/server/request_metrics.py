"""Prometheus metrics about requests. They have vLLM's suffixes and labels."""

import itertools
import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from numoe_orchestrator.engine.engine import Timeline
from numoe_orchestrator.requests.observer import NewTokens, RequestSummary
from numoe_orchestrator.server.llama_metrics import LlamaCollector

# No bound is more than a quarter above the one before it, and so no quantile is wrong by more than that.
_BUCKET_FACTORS = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8)
_BUCKET_SECONDS = [float(f"{factor}e{power}") for power, factor in itertools.product(range(-3, 4), _BUCKET_FACTORS)]
_KINDS_OF_TOKEN = ("prompt", "cached", "generated")
_OUTCOMES = ("stop", "length", "abort", "error")
_REJECTION_REASONS = ("invalid", "too_long", "too_large", "unauthenticated", "forbidden", "queue_full", "unavailable")


class RequestMetrics:
    """A `RequestObserver`."""

    def __init__(self, registry: CollectorRegistry, model: str, llama_names: LlamaCollector | None) -> None:
        self._llama_names = llama_names
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def counter(name: str, text: str) -> Counter:
            return Counter(f"numoe_{name}", text, ["model_name"], registry=registry).labels(model)

        def seconds(name: str, text: str) -> Histogram:
            family = Histogram(
                f"numoe_{name}_seconds", text, ["model_name"], registry=registry, buckets=_BUCKET_SECONDS
            )
            return family.labels(model)

        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts and scored texts.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._cache_queries = counter("prefix_cache_queries", "Prompt tokens looked for in the prefix cache.")
        self._cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        successes = Counter(
            "numoe_request_success",
            "Requests that ended without an error.",
            ["model_name", "finished_reason"],
            registry=registry,
        )
        self._successes = {reason: successes.labels(model, reason) for reason in ("stop", "length", "abort")}
        ended = Counter("numoe_requests", "Requests that have ended.", ["model_name", "outcome"], registry=registry)
        self._outcomes = {outcome: ended.labels(model, outcome) for outcome in _OUTCOMES}
        self._key_requests = Counter("numoe_key_requests", "Requests, by their key's name.", ["key"], registry=registry)
        self._key_tokens = Counter("numoe_key_tokens", "Tokens, by the same.", ["key", "kind"], registry=registry)
        rejections = Counter(
            "numoe_requests_rejected", "Calls that were refused.", ["model_name", "reason"], registry=registry
        )
        self._rejections = {reason: rejections.labels(model, reason) for reason in _REJECTION_REASONS}
        self._queue = seconds("request_queue_time", "From a request's arrival to its first step.")
        self._prefill = seconds("request_prefill_time", "From a request's first step to its first token.")
        self._decode = seconds("request_decode_time", "From a request's first token to its last.")
        self._first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._between_tokens = seconds("inter_token_latency", "From token to token, averaged within a stream's piece.")
        self._end_to_end = seconds("e2e_request_latency", "From a request's arrival to its end.")

    def on_tokens(self, tokens: NewTokens) -> None:
        timeline = tokens.timeline
        self._generation_tokens.inc(tokens.token_count)
        if tokens.previous_token_time:
            self._observe_gaps(tokens.token_count, timeline.last_token - tokens.previous_token_time)
            return
        self._prompt_tokens.inc(tokens.prompt_tokens)
        self._cache_queries.inc(tokens.prompt_tokens)
        self._cache_hits.inc(tokens.cached_tokens)
        self._queue.observe(timeline.scheduled - timeline.arrived)
        self._prefill.observe(timeline.first_token - timeline.scheduled)
        self._first_token.observe(timeline.first_token - timeline.arrived)
        self._observe_gaps(tokens.token_count - 1, timeline.last_token - timeline.first_token)

    def on_end(self, finish_reason: str | None, timeline: Timeline) -> None:
        self._outcomes[finish_reason or "abort"].inc()
        if finish_reason not in self._successes:
            return
        self._successes[finish_reason].inc()
        self._end_to_end.observe(time.monotonic() - timeline.arrived)
        if timeline.first_token:
            self._decode.observe(timeline.last_token - timeline.first_token)

    def on_summary(self, summary: RequestSummary) -> None:
        self._count_usage(summary.key_name, summary.prompt_tokens, summary.cached_tokens, summary.generated_tokens)
        if self._llama_names:
            self._llama_names.add(summary)

    def on_rejected(self, reason: str) -> None:
        self._rejections[reason].inc()

    def expect_keys(self, names: Iterable[str]) -> None:
        """Starts their counters at 0, since Prometheus counts only what comes after a counter's first value."""
        for name in names:
            self._key_requests.labels(name)
            for kind in _KINDS_OF_TOKEN:
                self._key_tokens.labels(name, kind)

    def on_scored(self, token_count: int, key_name: str) -> None:
        self._prompt_tokens.inc(token_count)
        self._count_usage(key_name, token_count, 0, 0)

    def _count_usage(self, key_name: str, prompt: int, cached: int, generated: int) -> None:
        self._key_requests.labels(key_name).inc()
        for kind, count in zip(_KINDS_OF_TOKEN, (prompt, cached, generated), strict=True):
            self._key_tokens.labels(key_name, kind).inc(count)

    def _observe_gaps(self, count: int, total_seconds: float) -> None:
        for _ in range(count):
            self._between_tokens.observe(total_seconds / count)

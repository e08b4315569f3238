"""Prometheus metrics about requests. They have vLLM's suffixes and labels."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from numoe_orchestrator.engine.engine import Timeline
from numoe_orchestrator.requests.output import Answer

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]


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

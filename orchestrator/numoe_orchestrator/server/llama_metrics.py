"""The metrics that dashboards for llama-server ask for, under its names."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from numoe_orchestrator.engine.admission import Admission
from numoe_orchestrator.requests.observer import RequestSummary


class LlamaCollector:
    """As in llama-server, a request counts once it has ended."""

    def __init__(self) -> None:
        self._prompt_tokens = 0
        self._prompt_seconds = 0.0
        self._generated_tokens = 0
        self._generation_seconds = 0.0
        self._longest = 0

    def add(self, summary: RequestSummary) -> None:
        self._prompt_tokens += summary.computed_tokens
        self._prompt_seconds += summary.prompt_seconds
        self._generated_tokens += summary.generated_tokens
        self._generation_seconds += summary.generation_seconds
        self._longest = max(self._longest, summary.prompt_tokens + summary.generated_tokens)

    def collect(self, admission: Admission) -> Iterator[Metric]:
        counters = (
            ("prompt_tokens", "Prompt tokens computed.", self._prompt_tokens),
            ("prompt_seconds", "Time spent on prompts.", self._prompt_seconds),
            ("tokens_predicted", "Tokens generated.", self._generated_tokens),
            ("tokens_predicted_seconds", "Time spent generating.", self._generation_seconds),
        )
        for name, text, value in counters:
            yield CounterMetricFamily(f"llamacpp:{name}", text, value)
        prompt_rate = self._prompt_tokens / (self._prompt_seconds or 1)
        generation_rate = self._generated_tokens / (self._generation_seconds or 1)
        gauges = (
            ("prompt_tokens_seconds", "Prompt tokens a second.", prompt_rate),
            ("predicted_tokens_seconds", "Generated tokens a second.", generation_rate),
            ("n_tokens_max", "The tokens of the longest request.", self._longest),
            ("requests_processing", "Requests that hold pages.", admission.running_count),
            ("requests_deferred", "Requests in the queue.", admission.waiting_count),
            ("kv_cache_usage_ratio", "The part of the KV cache in use.", admission.cache.usage),
        )
        for name, text, value in gauges:
            yield GaugeMetricFamily(f"llamacpp:{name}", text, value)

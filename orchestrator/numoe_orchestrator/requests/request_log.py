"""Writes a line for each request that ends, and shows the progress of long prompts. It never logs a user's text."""

import asyncio
import itertools
import logging
import time

from numoe_orchestrator.requests.callers import Caller
from numoe_orchestrator.requests.keyring import UNNAMED
from numoe_orchestrator.requests.observer import RequestSummary
from numoe_orchestrator.requests.output import OutputProcessor, per_second

PROGRESS_SECONDS = 10

log = logging.getLogger(__name__)
_numbers = itertools.count(1)


class RequestLog:
    """`prompts` has one output processor for each distinct prompt, and `outputs` has them all."""

    def __init__(self, prompts: list[OutputProcessor], outputs: list[OutputProcessor], caller: Caller) -> None:
        self._key_name = caller.key.name
        self._label = str(next(_numbers))
        if caller.request_id:
            self._label += f" ({caller.request_id})"
        if self._key_name != UNNAMED:
            self._label += f" of {self._key_name}"
        self._fields = {"request_id": caller.request_id, "key_name": self._key_name}  # A log in JSON has these too.
        self._prompts = prompts
        self._outputs = outputs
        self._timer = asyncio.get_running_loop().call_later(PROGRESS_SECONDS, self._show_progress)

    def close(self) -> RequestSummary:
        self._timer.cancel()
        summary = self._summary()
        later_tokens = summary.generated_tokens - len(self._outputs)  # A sequence's first token comes with its prompt.
        log.info(
            "Request %s: %d prompt tokens, %d cached, %.1f a second; %d generated, %.1f a second; %.2f s queued; %s.",
            self._label,
            summary.prompt_tokens,
            summary.cached_tokens,
            per_second(summary.computed_tokens, summary.prompt_seconds),
            summary.generated_tokens,
            per_second(later_tokens, summary.generation_seconds),
            summary.queue_seconds,
            summary.ending,
            extra={"fields": summary._asdict() | self._fields},
        )
        return summary

    def _show_progress(self) -> None:
        if all(output.timeline.first_token for output in self._prompts):
            return
        total = sum(output.prompt_tokens for output in self._prompts)
        read = sum(
            output.prompt_tokens if output.timeline.first_token else output.sequence.cache.computed
            for output in self._prompts
        )
        if read:
            log.info(
                "Request %s has read %d of its %d prompt tokens.",
                self._label,
                read,
                total,
                extra={"fields": self._fields},
            )
        self._timer = asyncio.get_running_loop().call_later(PROGRESS_SECONDS, self._show_progress)

    def _summary(self) -> RequestSummary:
        timelines = [output.timeline for output in self._outputs]
        scheduled = min((each.scheduled for each in timelines if each.scheduled), default=time.monotonic())
        first_tokens = [each.timeline.first_token for each in self._prompts if each.timeline.first_token]
        last_token = max(each.last_token for each in timelines)
        endings = (output.finish_reason or output.sequence.finish_reason or "abort" for output in self._outputs)
        return RequestSummary(
            prompt_tokens=sum(output.prompt_tokens for output in self._prompts),
            cached_tokens=sum(output.cached_tokens for output in self._prompts),
            generated_tokens=sum(output.sent_tokens for output in self._outputs),
            queue_seconds=scheduled - timelines[0].arrived,
            prompt_seconds=max(first_tokens) - scheduled if first_tokens else 0,
            generation_seconds=last_token - min(first_tokens) if first_tokens else 0,
            ending=", ".join(dict.fromkeys(endings)),
            key_name=self._key_name,
        )

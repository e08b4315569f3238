"""How requests report what they have done, without knowing who counts it."""

from typing import NamedTuple, Protocol

from numoe_orchestrator.engine.engine import Timeline


class NewTokens(NamedTuple):
    """The tokens in one piece of a reply."""

    token_count: int
    previous_token_time: float  # This is 0 for a sequence's first tokens.
    timeline: Timeline
    prompt_tokens: int
    cached_tokens: int


class RequestSummary(NamedTuple):
    """What a request has done, over all its sequences."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    queue_seconds: float
    prompt_seconds: float  # This is 0 if the request ended before its first token.
    generation_seconds: float
    ending: str  # This has the sequences' finish reasons.
    key_name: str

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens if self.prompt_seconds else 0


class RequestObserver(Protocol):
    def on_summary(self, summary: RequestSummary) -> None: ...

    def on_tokens(self, tokens: NewTokens) -> None: ...

    def on_end(self, finish_reason: str | None, timeline: Timeline) -> None:
        """This is called for each sequence of a request that generates, however the request ends."""

    def on_scored(self, token_count: int, key_name: str) -> None: ...

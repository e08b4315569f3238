"""One text that is being continued or scored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from numoe.v1 import worker_pb2 as pb
from numoe.v1.inference_pb2 import Sampling

NOT_NUMBERS = "The model's logits are not numbers. Its weights may be damaged."


class Constraint(Protocol):
    mask: bytes  # for the next token, as `Segment` has it; empty if any may come

    def take(self, token: int) -> bool:
        """Says whether anything may follow. Raises a NumoeError if it cannot go on."""


class Explanation(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]


@dataclass(eq=False)
class Sequence:
    """It generates if it has `sampling`, and otherwise scores its tokens."""

    tokens: list[int]
    sampling: Sampling | None = None
    max_length: int = 0  # of the prompt and what follows it
    stop_tokens: frozenset[int] = frozenset()
    biases: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    constraint: Constraint | None = None
    cache_scope: bytes = b""  # It shares pages only with sequences that have the same.
    prompt_length: int = field(init=False)

    # What comes of it, besides more tokens.
    logprobs: list[float] = field(default_factory=list)  # of a scored text
    explanations: list[Explanation] = field(default_factory=list)  # of generated tokens, with `top_logprobs`
    finish_reason: str | None = None
    error: Exception | None = None
    reused: int | None = None  # tokens that the prefix cache had when it first ran

    # The scheduler's.
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of the tokens have their keys and values in the pages
    drafted: int = 0  # the same, for the draft model
    losses: int = 0  # of a worker, in its steps, since its last token
    guesses: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # for the prefix cache, one for each full page so far

    # For recurrent blocks. `State` in worker.proto explains the first three.
    source: int = 0
    slot: int = 0
    settled: int = 0
    draft_settled: int = 0
    marks: list[int] = field(default_factory=list)  # positions at which a step must end, for a snapshot

    # For benchmarks: the token for each position, whatever is sampled, and pages that outlive it and are not shared.
    forced: list[int] = field(default_factory=list)
    keeps_pages: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def inputs(self) -> int:
        """How many of its tokens go through the model. A scored text's last one is only a target."""
        return len(self.tokens) - (self.sampling is None)

    @property
    def is_generating(self) -> bool:
        return self.sampling is not None and self.cached == len(self.tokens) - 1

    def fail(self, error: Exception) -> None:
        self.finish_reason, self.error = "error", error

    @property
    def unread(self) -> int:
        """The most rows that its next step may have."""
        return (self.marks[0] if self.marks else self.inputs) - self.cached

    def segment(self, rows: int, steps: int, is_draft: bool) -> pb.Segment:
        start = self.drafted if is_draft else self.cached
        end = start + rows
        state = pb.State(source=self.source, slot=self.slot, settled=self.settled, settles=end + steps - 1)
        if is_draft:
            state = pb.State(source=self.slot, slot=self.slot, settled=self.draft_settled, settles=self.inputs - 1)
        segment = pb.Segment(tokens=self.tokens[start:end], position=start, pages=self.pages, state=state)
        if (sampling := self.sampling) is None:
            segment.targets.extend(self.tokens[start + 1 : end + 1])
        elif end == self.inputs:
            segment.sampling.CopyFrom(sampling)
            segment.stop_tokens.extend(self.stop_tokens)
            segment.forced.extend(self.forced[end : end + steps])
            segment.biases.update(self.biases)
            segment.tokens.extend(self.guesses)
            segment.guesses, segment.mask = len(self.guesses), self.constraint.mask if self.constraint else b""
            if self.top_logprobs is not None and not is_draft:
                segment.top_logprobs = self.top_logprobs
            if sampling.repeat_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty:
                segment.recent.extend(self.tokens[max(0, end - sampling.repeat_last_n) : end])
        return segment

"""The policy that continues a text, one sampled token after another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from numoe.errors import NumoeError
from numoe.step import NOT_A_TOKEN, Sampler, SequenceResult, SequenceRows, StateSlots
from numoe_orchestrator.engine.policies.logprobs import TokenLogprobs, logprobs_at
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.text.grammar.constraint import Constraint

NOT_NUMBERS = "The model's logits are not numbers. Its weights may be damaged."


@dataclass
class Generating:
    sampler: Sampler
    max_length: int  # This counts the prompt too.
    stop_tokens: frozenset[int] = frozenset()
    biases: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    constraint: Constraint | None = None
    breakers: bytes = b""  # This is a mask of DRY's sequence breakers.
    forced: list[int] = field(default_factory=list)  # For benchmarks, this has the token for each position.
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # With `top_logprobs`, each new token has an entry.
    _surprise_limit: float = field(init=False)  # This is Mirostat's state.

    outputs_every_row: ClassVar[bool] = False
    decoding_outputs: ClassVar[int] = 1

    def __post_init__(self) -> None:
        self._surprise_limit = 2 * self.sampler.mirostat_tau

    @property
    def allows_drafts(self) -> bool:
        return self.constraint is None and not self.forced and not self.sampler.mirostat

    def input_count(self, sequence: Sequence) -> int:
        return len(sequence.tokens)

    def max_input_count(self, sequence: Sequence) -> int:
        return max(self.max_length, len(sequence.tokens)) - 1  # The last token is never read.

    def reusable_count(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - 1

    def is_decoding(self, sequence: Sequence) -> bool:
        return sequence.cache.computed == len(sequence.tokens) - 1

    def max_steps(self, sequence: Sequence) -> int:
        if self.constraint is not None:
            return 1  # Each token needs a new mask.
        return self.max_length - len(sequence.tokens)

    def next_rows(self, sequence: Sequence, start: int, end: int, state: StateSlots, max_steps: int) -> SequenceRows:
        tokens = sequence.tokens[start:end]
        if end < len(sequence.tokens):
            return SequenceRows(tokens, start, sequence.cache.pages, state)
        return SequenceRows(
            tokens + sequence.draft.tokens,
            start,
            sequence.cache.pages,
            state,
            sampler=self.sampler,
            draft_count=len(sequence.draft.tokens),
            recent=sequence.tokens[max(0, end - self.sampler.window) : end],
            stop_tokens=list(self.stop_tokens),
            mask=b"" if self.constraint is None else self.constraint.mask,
            breakers=self.breakers,
            surprise_limit=self._surprise_limit,
            biases=self.biases,
            top_logprobs=self.top_logprobs,
            forced=self.forced[end : end + max_steps],
        )

    def take(self, sequence: Sequence, row_count: int, result: SequenceResult) -> int:
        if not result.tokens:
            return sequence.cache.computed + row_count
        self._surprise_limit = result.surprise_limit
        try:
            for index in range(len(result.tokens)):
                self._append(sequence, result, index)
                if sequence.finish_reason:
                    break
        except NumoeError as error:
            sequence.fail(error)
            return sequence.cache.computed
        return len(sequence.tokens) - 1

    def _append(self, sequence: Sequence, result: SequenceResult, index: int) -> None:
        token = result.tokens[index]
        if token == NOT_A_TOKEN:
            raise NumoeError(NOT_NUMBERS)
        is_last = token in self.stop_tokens
        if not is_last and self.constraint is not None:
            is_last = not self.constraint.take(token)

        sequence.tokens.append(token)
        if self.top_logprobs is not None:
            self.logprobs.append(logprobs_at(result, index, self.top_logprobs))

        if is_last:
            sequence.finish_reason = "stop"
        elif len(sequence.tokens) >= self.max_length:
            sequence.finish_reason = "length"

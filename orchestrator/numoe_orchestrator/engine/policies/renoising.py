"""The policy of a diffusion model that starts from random tokens, and makes all but the surest random again."""

import statistics
from dataclasses import dataclass, field

from numoe.step import Canvas, SequenceResult, SequenceRows, StateSlots
from numoe_orchestrator.engine.policies.diffusing import LEAST_TEMPERATURE, LIKELIEST, Diffusing
from numoe_orchestrator.engine.sequence import Sequence

USUAL_STEPS = 48

_USUAL_TEMPERATURE = 0.8  # With greedy sampling, this still says how sure the model is.
_ENTROPY_BOUND = 0.1  # A place is kept if the entropies of all surer places add up to no more than this.
_SETTLED_ENTROPY = 0.005


@dataclass(kw_only=True)
class Renoising(Diffusing):
    """The temperature falls evenly from the sampler's to half of that."""

    vocabulary: int
    steps: int = USUAL_STEPS  # A canvas has at most this many.
    _steps_left: int = field(init=False)
    _likeliest: list[int] = field(init=False)
    _last_states: bytes = field(init=False)  # The next step reads the states that the last step has returned.

    @property
    def decoding_outputs(self) -> int:
        return len(self.canvas)

    @property
    def shown(self) -> list[int | None]:
        if not self._likeliest:
            return [None] * len(self.canvas)
        return list(self._likeliest)

    def begin_canvas(self, length: int) -> None:
        self.canvas = self._random_tokens(min(self.canvas_tokens, self.room - length))
        self._steps_left = self.steps
        self._likeliest = []
        self._last_states = b""

    def reusable_count(self, sequence: Sequence) -> int:
        return len(sequence.tokens)

    def is_decoding(self, sequence: Sequence) -> bool:
        return sequence.cache.computed == len(sequence.tokens)

    def next_rows(self, sequence: Sequence, start: int, end: int, state: StateSlots, max_steps: int) -> SequenceRows:
        if not self.is_decoding(sequence):
            return SequenceRows(sequence.tokens[start:end], start, sequence.cache.pages)
        cooling = (1 + self._steps_left / self.steps) / 2
        temperature = cooling * (self.sampler.temperature or _USUAL_TEMPERATURE)
        return SequenceRows(
            list(self.canvas),
            start,
            sequence.cache.pages,
            returned_states=len(self.canvas),
            canvas=Canvas(range(len(self.canvas)), max(temperature, LEAST_TEMPERATURE), self._last_states),
            sampler=self._step_sampler(cooling * self.sampler.temperature),
            top_logprobs=LIKELIEST,
        )

    def take(self, sequence: Sequence, row_count: int, result: SequenceResult) -> int:
        if not result.tokens:
            return sequence.cache.computed + row_count
        self._take_canvas_step(sequence, result)
        return sequence.cache.computed  # A settled canvas is read again causally, as a prompt is.

    def _improve(self, result: SequenceResult) -> list[int]:
        likeliest = result.top_tokens[::LIKELIEST]
        is_settled = likeliest == self._likeliest and statistics.fmean(result.entropies) < _SETTLED_ENTROPY
        self._steps_left -= 1
        if is_settled or not self._steps_left:
            self.canvas = []
            return likeliest

        self._likeliest = likeliest
        self._last_states = result.states
        self.canvas = self._random_tokens(len(self.canvas))
        entropy_before = 0.0
        for place in sorted(range(len(self.canvas)), key=result.entropies.__getitem__):
            if entropy_before > _ENTROPY_BOUND:
                break
            self.canvas[place] = result.tokens[place]
            entropy_before += result.entropies[place]
        return []

    def _random_tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self.vocabulary), k=count)

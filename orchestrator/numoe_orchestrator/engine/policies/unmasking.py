"""The policy of a diffusion model that fills masked places, the surest first. Every step runs the whole text."""

import math
from dataclasses import dataclass, field
from enum import IntEnum

from numoe.limits import divide_up
from numoe.step import Canvas, SequenceResult, SequenceRows, StateSlots
from numoe_orchestrator.engine.policies.diffusing import LEAST_TEMPERATURE, LIKELIEST, Diffusing
from numoe_orchestrator.engine.sequence import Sequence

_BANNED = -1e9


class Order(IntEnum):
    """Says which places are filled first. The numbers are those of --diffusion-algorithm."""

    CHANCE = 0  # Each place is filled or not by itself, so their number varies.
    ENTROPY = 1
    MARGIN = 2
    RANDOM = 3
    PROBABILITY = 4


@dataclass(frozen=True)
class Schedule:
    steps: int = 128  # A canvas has this many, which its blocks share.
    order: Order = Order.PROBABILITY
    block_length: int = 32
    eps: float = 0  # Above 0, the canvas is one block, and time falls evenly from 1 to this.
    order_temperature: float = 0


@dataclass(kw_only=True)
class Unmasking(Diffusing):
    mask_token: int
    schedule: Schedule
    _block_steps: int = field(init=False)
    _step_in_block: int = field(init=False)

    @property
    def decoding_outputs(self) -> int:
        return len(self._open_places)

    @property
    def shown(self) -> list[int | None]:
        return [None if token == self.mask_token else token for token in self.canvas]

    def begin_canvas(self, length: int) -> None:
        self.canvas = [self.mask_token] * min(self.canvas_tokens, min(self.max_length, self.room) - length)
        self._block_steps = max(1, self.schedule.steps // divide_up(len(self.canvas), self._block_length))
        self._step_in_block = 0

    def reusable_count(self, sequence: Sequence) -> int:
        return 0  # The prompt's rows see the canvas.

    def is_decoding(self, sequence: Sequence) -> bool:
        return True

    def next_rows(self, sequence: Sequence, start: int, end: int, state: StateSlots, max_steps: int) -> SequenceRows:
        temperature = self.sampler.temperature
        canvas_temperature = max(temperature, LEAST_TEMPERATURE) if temperature else 1
        open_rows = [len(sequence.tokens) + place for place in self._open_places]
        return SequenceRows(
            sequence.tokens + self.canvas,
            pages=sequence.cache.pages,
            canvas=Canvas(open_rows, canvas_temperature),
            sampler=self._step_sampler(temperature),
            biases={self.mask_token: _BANNED},
            top_logprobs=LIKELIEST,
        )

    def take(self, sequence: Sequence, row_count: int, result: SequenceResult) -> int:
        self._take_canvas_step(sequence, result)
        return 0

    @property
    def _block_length(self) -> int:
        return self.canvas_tokens if self.schedule.eps else self.schedule.block_length

    @property
    def _open_places(self) -> list[int]:
        """The masked places of the canvas's first block. Later blocks are seen, but need no logits yet."""
        return [place for place, token in enumerate(self.canvas[: self._block_length]) if token == self.mask_token]

    def _improve(self, result: SequenceResult) -> list[int]:
        places = self._open_places
        for index in self._chosen(result, self._next_count(len(places))):
            self.canvas[places[index]] = result.tokens[index]
        if self._open_places:
            return []
        block = self.canvas[: self._block_length]
        del self.canvas[: self._block_length]
        self._step_in_block = 0
        return block

    def _next_count(self, left: int) -> int:
        """Returns how many places this step fills. A step that would fill none is passed over."""
        count = 0
        while not count:
            steps_left = self._block_steps - self._step_in_block
            if self.schedule.eps and steps_left > 1:
                fall = (1 - self.schedule.eps) / self._block_steps
                count = int(left * fall / (1 - self._step_in_block * fall))
            else:
                count = divide_up(left, max(1, steps_left))
            self._step_in_block += 1
        return count

    def _chosen(self, result: SequenceResult, count: int) -> list[int]:
        """Returns the places to fill, as indices into the result."""
        indices = range(len(result.tokens))
        if self.schedule.order == Order.CHANCE:
            return [index for index in indices if self._random.random() < count / len(indices)]
        confidences = [self._confidence(result, index) for index in indices]
        if self.schedule.order_temperature:
            # With Gumbel's noise, the highest are a sample without replacement.
            confidences = [each / self.schedule.order_temperature + self._gumbel_noise() for each in confidences]
        return sorted(indices, key=lambda index: -confidences[index])[:count]

    def _gumbel_noise(self) -> float:
        return -math.log(self._random.expovariate(1) or 1)

    def _confidence(self, result: SequenceResult, index: int) -> float:
        match self.schedule.order:
            case Order.ENTROPY:
                return -result.entropies[index]
            case Order.MARGIN:
                first, second = result.top_logprobs[LIKELIEST * index : LIKELIEST * (index + 1)]
                return math.exp(first) - math.exp(second)
            case Order.RANDOM:
                return self._random.random()
        return math.exp(result.logprobs[index])

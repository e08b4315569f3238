"""What the policies of diffusion models share. Each writes a canvas of tokens after those that are settled."""

import random
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar

from numoe.errors import NumoeError
from numoe.step import NOT_A_TOKEN, Sampler, SequenceResult
from numoe_orchestrator.engine.policies.generating import NOT_NUMBERS
from numoe_orchestrator.engine.sequence import Sequence

LIKELIEST = 2  # A step reports this many of the likeliest tokens for each open place.
LEAST_TEMPERATURE = 0.01  # A canvas's probabilities are never taken at a lower temperature.


@dataclass(kw_only=True)
class Diffusing(ABC):
    """The policy has all the state, and no worker has any. So it goes on from its last step if a worker is lost."""

    sampler: Sampler
    max_length: int  # This counts the prompt too.
    stop_tokens: frozenset[int] = frozenset()
    canvas_tokens: int  # A canvas is no longer than this.
    room: int  # The text and its canvas together are no longer than this.
    canvas: list[int] = field(default_factory=list)
    steps_taken: int = 0
    _random: random.Random = field(init=False)

    outputs_every_row: ClassVar[bool] = False
    allows_drafts: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._random = random.Random(self.sampler.seed)

    @abstractmethod
    def begin_canvas(self, length: int) -> None:
        """Starts a canvas after a text of this length."""

    @property
    @abstractmethod
    def shown(self) -> list[int | None]:
        """The canvas as it stands, with None for a place that has no token yet."""

    @abstractmethod
    def _improve(self, result: SequenceResult) -> list[int]:
        """Changes the canvas by a step's result. Returns the tokens that have settled, and so left the canvas."""

    def input_count(self, sequence: Sequence) -> int:
        return len(sequence.tokens) + len(self.canvas)

    def max_input_count(self, sequence: Sequence) -> int:
        return min(self.room, self.max_length + self.canvas_tokens)

    def max_steps(self, sequence: Sequence) -> int:
        return 1

    def _step_sampler(self, temperature: float) -> Sampler:
        """Each step has noise of its own. A step that is run again has the same noise again."""
        seed = (self.sampler.seed + (self.steps_taken << 32)) % 2**64
        return replace(self.sampler, temperature=temperature, seed=seed)

    def _take_canvas_step(self, sequence: Sequence, result: SequenceResult) -> None:
        if NOT_A_TOKEN in result.tokens:
            sequence.fail(NumoeError(NOT_NUMBERS))
            return
        self.steps_taken += 1
        for token in self._improve(result):
            sequence.tokens.append(token)
            if token in self.stop_tokens:
                sequence.finish_reason = "stop"
            elif len(sequence.tokens) >= min(self.max_length, self.room):
                sequence.finish_reason = "length"
            if sequence.finish_reason:
                return
        if not self.canvas:
            self.begin_canvas(len(sequence.tokens))

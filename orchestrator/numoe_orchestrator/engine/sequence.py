"""One text that is being continued or scored, and what each part of the scheduler keeps about it."""

import time
from dataclasses import dataclass, field
from typing import Protocol

from numoe.step import PlacedPicture, SequenceResult, SequenceRows, StateSlots
from numoe_orchestrator.engine.kv_cache.prefix_keys import PrefixKeys


class DecodingPolicy(Protocol):
    """Says which rows a sequence runs next, and what their results mean. Each sequence has a policy of its own."""

    @property
    def outputs_every_row(self) -> bool:
        """Whether every row needs logits. If not, only the last input does."""

    @property
    def allows_drafts(self) -> bool: ...

    @property
    def decoding_outputs(self) -> int:
        """A step past the prompt needs logits for this many rows, apart from draft tokens."""

    def input_count(self, sequence: "Sequence") -> int:
        """Returns how many of the sequence's present tokens go through the model, with those of any canvas."""

    def max_input_count(self, sequence: "Sequence") -> int:
        """Returns the most tokens of KV cache that the sequence may come to need."""

    def reusable_count(self, sequence: "Sequence") -> int:
        """Returns how many tokens may come from the prefix cache. A row whose logits are needed must run."""

    def is_decoding(self, sequence: "Sequence") -> bool:
        """Returns whether the sequence is past its prompt, so that its next step has all the inputs that are left."""

    def max_steps(self, sequence: "Sequence") -> int:
        """Returns how many steps a worker may take by itself, counting the step that computes the last input."""

    def next_rows(self, sequence: "Sequence", start: int, end: int, state: StateSlots, max_steps: int) -> SequenceRows:
        """Returns the rows for the tokens from position `start` to `end`."""

    def take(self, sequence: "Sequence", row_count: int, result: SequenceResult) -> int:
        """Takes the result of a step with `row_count` rows. Returns how many tokens are now in the KV cache."""


@dataclass
class CacheState:
    """Where a sequence's keys and values are."""

    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)  # `SequenceRows` explains this and the next.
    first_window_page: int = 0
    computed: int = 0  # This many tokens have their keys and values in the pages.
    reused: int | None = None  # The prefix cache had this many tokens when the sequence was first admitted.
    is_pinned: bool = False  # A benchmark's pages outlive the sequence, and are never shared.


@dataclass
class RecurrentState:
    """Where a sequence's recurrent state is. `StateSlots` explains the first three fields."""

    source: int = 0
    slot: int = 0
    settled: int = 0
    snapshot_positions: list[int] = field(default_factory=list)  # A step must end at each, to leave a snapshot.


@dataclass
class DraftState:
    """A sequence's draft tokens, and how far the draft model has come."""

    tokens: list[int] = field(default_factory=list)  # The next step verifies these.
    computed: int = 0  # This is `CacheState.computed` for the draft model, which uses the same page numbers.
    settled: int = 0  # This is `RecurrentState.settled` for the draft model.


@dataclass(frozen=True)
class Picture:
    """An image, or a tile of one, in a sequence. Its pixels stay here, so that it can be encoded again."""

    placed: PlacedPicture  # Its handle is a hash of the pixels, the encoder and the caller.
    pixels: bytes
    is_whole: bool  # Its rows see each other, so no step may end among them.


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    policy: DecodingPolicy
    prefix_keys: PrefixKeys = field(default_factory=PrefixKeys)
    cache: CacheState = field(default_factory=CacheState)
    recurrent: RecurrentState = field(default_factory=RecurrentState)
    draft: DraftState = field(default_factory=DraftState)
    pictures: tuple[Picture, ...] = ()
    encoded_until: int | None = None  # A picture that is not yet encoded starts here.
    message_ends: tuple[int, ...] = ()  # In a chat, these are the positions at which its messages end.
    priority: int = 0  # A higher priority goes first.
    arrived: float = field(default_factory=time.monotonic)
    worker_losses: int = 0  # Workers were lost this many times in its steps, since its last token.
    finish_reason: str | None = None
    error: Exception | None = None
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def input_count(self) -> int:
        return self.policy.input_count(self)

    @property
    def is_decoding(self) -> bool:
        return self.policy.is_decoding(self)

    @property
    def waits_for_encoder(self) -> bool:
        """Whether its next row belongs to a picture that is not yet encoded."""
        return self.encoded_until is not None and self.encoded_until <= self.cache.computed

    @property
    def max_rows(self) -> int:
        """The most rows that its next step may have."""
        stops = self.recurrent.snapshot_positions
        end = stops[0] if stops else min(self.input_count, len(self.tokens))
        if self.encoded_until is not None:
            end = min(end, self.encoded_until)
        return max(0, end - self.cache.computed)

    def whole_picture_around(self, end: int) -> PlacedPicture | None:
        """Returns the picture that a step would cut if it ended here, if that picture must stay whole."""
        for picture in self.pictures:
            if picture.is_whole and picture.placed.start < end < picture.placed.end:
                return picture.placed
        return None

    def fail(self, error: Exception) -> None:
        self.finish_reason = "error"
        self.error = error

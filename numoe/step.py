"""A step, which is one pass of a batch of rows through a model, and what it gives.

The scheduler makes these values and the backends read them. In between, they travel as worker.proto's messages.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

NOT_A_TOKEN = -1  # This is sampled from logits that are not numbers.
SAMPLERS = ("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")


@dataclass(frozen=True)
class Sampler:
    """How a token is sampled. inference.proto explains the fields. The defaults take the likeliest token."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    typical_p: float = 1
    top_n_sigma: float = 0
    xtc_probability: float = 0
    xtc_threshold: float = 0
    repeat_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repeat_last_n: int = 0
    dry_multiplier: float = 0
    dry_base: float = 1
    dry_allowed_length: int = 0
    dry_penalty_last_n: int = 0
    mirostat: int = 0
    mirostat_tau: float = 0
    mirostat_eta: float = 0
    samplers: str = ";".join(SAMPLERS)
    seed: int = 0

    @cached_property
    def chain(self) -> tuple[str, ...]:
        """The samplers that these settings switch on, in the order in which they run."""
        if self.mirostat:
            return ("temperature", "mirostat_1" if self.mirostat == 1 else "mirostat_2")
        has_penalties = self.repeat_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0
        is_on = {
            "penalties": has_penalties and self.repeat_last_n > 0,
            "dry": self.dry_multiplier != 0 and self.dry_base >= 1 and self.dry_penalty_last_n > 0,
            "top_n_sigma": self.top_n_sigma > 0,
            "top_k": self.top_k > 0,
            "typ_p": self.typical_p < 1,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
            "xtc": self.xtc_probability > 0 and self.xtc_threshold <= 0.5,
            "temperature": True,
        }
        return tuple(name for name in dict.fromkeys(self.samplers.split(";")) if is_on.get(name))

    @property
    def window(self) -> int:
        """The number of recent tokens that the chain looks at."""
        windows = {"penalties": self.repeat_last_n, "dry": self.dry_penalty_last_n}
        return max((windows.get(name, 0) for name in self.chain), default=0)


@dataclass(frozen=True)
class StateSlots:
    """Where a sequence's recurrent state comes from, and where it goes.

    A state cannot be rolled back, so it is kept behind any draft tokens. A slot also holds the inputs since then.
    """

    source: int = 0  # This slot has the state as it was before position `settled`.
    slot: int = 0  # This slot is written.
    settled: int = 0  # From position 0, a state starts empty.
    settles: int = 0  # The state is written as it is before this position, or after the last row if that is sooner.


@dataclass(frozen=True)
class PlacedPicture:
    """A picture in a sequence. It takes a row of the sequence for each cell of its grid, from the top left."""

    handle: bytes  # The worker keeps its encoded rows under this.
    start: int  # This is the position of its first cell.
    rows: int  # The grid has so many rows and columns.
    columns: int
    rope_shift: int  # For a rope that has axes, earlier pictures have moved the positions by this much.

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def rope_shift_after(self) -> int:
        """For the rope, a picture takes only as many positions as its longer side has cells."""
        return self.rope_shift + max(self.rows, self.columns) - self.size


@dataclass(frozen=True)
class PictureWork:
    """A picture for the encoder to work on. Without pixels, the encoder goes on with the picture that it has begun."""

    handle: bytes
    rows: int
    columns: int
    pixels: bytes  # These are [y][x][colour].
    kept: Sequence[bytes]  # The worker keeps the pictures that have these handles, and drops all others.


@dataclass(frozen=True)
class Canvas:
    """Makes a sequence's rows a diffusion model's canvas. All rows see each other, and the open rows are sampled."""

    open_rows: Sequence[int]  # These count from the sequence's first row in the step.
    temperature: float  # The result's log-probabilities, entropies and states are those at this temperature.
    guesses: bytes = b""  # For self-conditioning, these are the last step's returned states. Empty means zeros.


@dataclass(frozen=True)
class SequenceRows:
    """Consecutive rows of one sequence. With `targets` they are scored, and with a `sampler` they are continued."""

    tokens: Sequence[int]  # There is one for each row.
    position: int = 0  # This is the first row's position.
    pages: Sequence[int] = ()  # This is the sequence's whole page table.
    state: StateSlots = StateSlots()
    targets: Sequence[int] = ()  # For each row, this has the token that follows it.
    returned_states: int = 0  # So many of the last rows give their final hidden states, instead of scores or tokens.
    window_pages: Sequence[int] = ()  # If windows have pages of their own, this is the end of their table.
    first_window_page: int = 0  # The window's pages before this index have been freed.
    pictures: Sequence[PlacedPicture] = ()  # Each of these pictures covers some of the rows.
    rope_shift: int = 0  # This is the shift of the text after the last picture.
    canvas: Canvas | None = None

    sampler: Sampler | None = None
    draft_count: int = 0  # The last tokens are draft tokens. A token is sampled before the first, and after each.
    recent: Sequence[int] = ()  # If there are penalties, these are the last tokens before any draft tokens.
    stop_tokens: Sequence[int] = ()  # Sampling one of these ends a multi-step.
    mask: bytes = b""  # It has a bit for each token that may be sampled, in little-endian words. Empty allows all.
    breakers: bytes = b""  # It has a bit for each of DRY's sequence breakers, laid out as in a mask.
    surprise_limit: float = 0  # This is Mirostat's state.
    biases: Mapping[int, float] = field(default_factory=dict)  # These are added to their tokens' logits.
    top_logprobs: int | None = None  # This asks for each token's log-probability, and for so many alternatives.
    forced: Sequence[int] = ()  # For benchmarks, this has a token for each step, which replaces the sampled one.

    @property
    def output_count(self) -> int:
        """The number of rows that need logits."""
        if self.canvas:
            return len(self.canvas.open_rows)
        if self.sampler is None:
            return len(self.targets) + self.returned_states
        return 1 + self.draft_count

    @property
    def penalty_window(self) -> int:
        """The number of tokens that the penalties see, which is 0 without penalties."""
        if self.sampler is None or not self.recent:
            return 0
        return self.sampler.window


@dataclass(frozen=True)
class Step:
    """With `max_steps` above 1, this is a multi-step: the worker feeds each step's sampled tokens to the next one.

    Every sequence of a multi-step must sample, have no draft tokens and no mask, and have pages for all the steps.
    """

    sequences: Sequence[SequenceRows]
    model: int = 0  # This is an index into `Plan.models`.
    max_steps: int = 1
    epoch: int = 0  # This is the epoch of the plan that the scheduler has.
    number: int = 0  # The cluster counts the steps that it sends from 1, so that it can interrupt one by its number.

    @property
    def row_count(self) -> int:
        return sum(len(rows.tokens) for rows in self.sequences)


@dataclass
class SequenceResult:
    """What one sequence has got since its last result."""

    tokens: list[int] = field(default_factory=list)  # There is one for each step, and one more for each draft token.
    logprobs: list[float] = field(default_factory=list)  # There is one for each target, or each token if asked for.
    top_tokens: list[int] = field(default_factory=list)  # Each token has `top_logprobs` of them, the likeliest first.
    top_logprobs: list[float] = field(default_factory=list)
    surprise_limit: float = 0  # This is Mirostat's state after the last token.
    states: bytes = b""  # These are the hidden states that were asked for, one after another, in float32.
    entropies: list[float] = field(default_factory=list)  # Each open row of a canvas has one.

    def extend(self, later: "SequenceResult") -> None:
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.top_tokens += later.top_tokens
        self.top_logprobs += later.top_logprobs
        self.states += later.states
        self.entropies += later.entropies
        self.surprise_limit = later.surprise_limit


StepResult = list[SequenceResult]  # There is a result for each of the step's sequences.

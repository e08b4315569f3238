"""The settings that operations take. The enumerations have the numbers that numoe.h gives them."""

from dataclasses import dataclass
from enum import IntEnum

from numoe.graph.weights import Vector
from numoe.limits import MAX_UNSETTLED, PAGE_TOKENS, divide_up
from numoe.plan import WHOLE_CONTEXT, ContextPart


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = ()  # These are radians for each position, for each pair of values that turns.
    adjacent: bool = False  # The values of a pair lie side by side, and not in two halves.
    magnitude: float = 1.0
    divisors: str | None = None  # This names a tensor with a divisor for each frequency: GGUF's Llama 3 scaling.
    axes: tuple[int, ...] = ()  # Each pair then turns by a picture's position (0), row (1) or column (2).

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class Attention:
    head_size: int
    rope: Rope
    scale: float
    rope_at: int = 0  # This is where the rotated values start in each head.
    window: int = 0  # A row sees this many tokens, its own included. With 0, it sees all.
    sinks: Vector | None = None  # Each query head's softmax then has one more score, whose value is zero.
    latent_size: int = 0  # If this is set, a token's value is the first so many numbers of its key.
    context: ContextPart = WHOLE_CONTEXT
    first_kv_head: int = 0  # This is the index of a shard's first KV head among the layer's.
    ratio: int = 1  # Where an indexer has chosen what a row sees, each choice stands for this many tokens.
    sees_ahead: bool = False  # A picture's rows then see all of that picture.


@dataclass(frozen=True)
class History:
    """Each sequence's last rows of some value. They are kept in the sequence's slot, as a recurrent state is."""

    name: str
    tokens: int  # Operations look back on at most this many.

    @property
    def rows(self) -> int:
        """The ring also has room for draft tokens, which may be rejected."""
        return self.tokens + MAX_UNSETTLED


@dataclass(frozen=True)
class Entries:
    """A paged cache, which has an entry of `size` halves for each `ratio` tokens."""

    name: str
    ratio: int
    size: int

    @property
    def page_bytes(self) -> int:
        return 2 * self.size * divide_up(PAGE_TOKENS, self.ratio)


@dataclass(frozen=True)
class Pooling:
    """How tokens become an entry: a mean, an RMS norm, and a rope at the first token's position.

    With `place_logits`, a row's values are followed by as many logits, and each channel's mean is weighed by their
    softmax. With an overlap, the values are twice as many as an entry's. An entry then pools the second half of its own
    tokens' values, and the first half of those of the entry before.
    """

    place_logits: Vector | None = None  # Its shape is [ratio][value], and it is added to the logits.
    overlaps: bool = False
    norm: Vector | None = None
    epsilon: float = 0
    rope: Rope = Rope()
    rope_at: int = 0


@dataclass(frozen=True)
class NGramHashes:
    """Each head hashes the last few tokens to a row of a table. Heads for shorter n-grams come first."""

    multipliers: tuple[int, ...]  # There is one for each token, the newest first.
    offsets: tuple[int, ...]  # Each head has as many rows as its size says, from its offset on.
    sizes: tuple[int, ...]
    separator: int  # An n-gram does not reach back past this token.


class Rule(IntEnum):
    """How a recurrent state decays, and what it gains. numoe.h has the formulas."""

    GATED_DELTA = 0
    CHANNEL_DELTA = 1
    MAMBA = 2


@dataclass(frozen=True)
class RecurrentHeads:
    """The sizes of a recurrent layer. Each value head has a state of key size by value size, instead of a KV cache."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # This is the length of the convolution over time.
    rule: Rule = Rule.GATED_DELTA
    is_tiled: bool = False  # Value head h goes with key head h % key_heads. Otherwise neighbours share a key head.

    @property
    def group(self) -> int:
        """The number of value heads for each key head."""
        return self.value_heads // self.key_heads

    @property
    def state_floats(self) -> int:
        return self.value_heads * self.key_size * self.value_size

    @property
    def convolved_width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def alphas_per_head(self) -> int:
        return self.key_size if self.rule == Rule.CHANNEL_DELTA else 1


@dataclass(frozen=True)
class Recurrence:
    heads: RecurrentHeads
    filter: Vector  # Its shape is [tap][value], with the oldest tap first.
    rates: Vector
    offsets: Vector
    first_key_head: int = 0  # This is the index of a shard's first key head among the layer's.
    bias: Vector | None = None  # This belongs to the convolution.
    skips: Vector | None = None  # So much of each head's values goes straight to its output.
    lowest_log_decay: float = 0  # This bounds the decay of a channel.


class Scoring(IntEnum):
    SOFTMAX = 0
    SIGMOID = 1
    ROOT_SOFTPLUS = 2


@dataclass(frozen=True)
class Routing:
    top_k: int = 0
    normalise: bool = True  # The chosen experts' weights sum to 1, before `scale`.
    scoring: Scoring = Scoring.SOFTMAX
    scale: float = 1.0
    # Experts are chosen from the best groups. A group scores as its best two experts, or with a softmax as its best.
    groups: int = 1
    used_groups: int = 1


class ActivationKind(IntEnum):
    SWIGLU = 0  # silu(gate) * up
    CLAMPED_SWIGLU = 1  # gate * sigmoid(slope * gate) * (up + 1), with gate below the limit and up within it
    GEGLU = 2  # gelu(gate) * up, with the GELU that is approximated by tanh
    LIMITED_SWIGLU = 3  # silu(gate) * up, with gate below the limit and up within it
    LIMITED_SILU = 4  # silu(gate) * up, with silu(gate) below the limit and up within it
    SQUARED_RELU = 5  # relu(up) ** 2, with no gate


@dataclass(frozen=True)
class Activation:
    kind: ActivationKind
    limit: float = 1.0
    slope: float = 1.0

    @property
    def projections(self) -> tuple[str, ...]:
        return ("up", "down") if self.kind == ActivationKind.SQUARED_RELU else ("gate", "up", "down")


SWIGLU = Activation(ActivationKind.SWIGLU)
GEGLU = Activation(ActivationKind.GEGLU)
SQUARED_RELU = Activation(ActivationKind.SQUARED_RELU)

"""The settings that operations take."""

from dataclasses import dataclass

from numoe.graph.weights import Vector
from numoe.plan import WHOLE_CONTEXT, ContextPart


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = ()  # These are radians for each position, for each pair of values that turns.
    adjacent: bool = False  # The values of a pair lie side by side, and not in two halves.
    magnitude: float = 1.0
    divisors: str | None = None  # This names a tensor with a divisor for each frequency, as GGUF has Llama 3's scaling.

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
    sinks: Vector | None = None  # For each query head, this has a score that has no value.
    latent_size: int = 0  # If this is set, a value is this much of the start of its key.
    context: ContextPart = WHOLE_CONTEXT
    first_kv_head: int = 0  # A shard's KV heads start at this one of the layer's.


@dataclass(frozen=True)
class Delta:
    """The sizes of a gated delta-net. Each value head has a square state instead of a KV cache."""

    key_heads: int
    value_heads: int
    head_size: int
    taps: int  # This is the length of the convolution over time.
    is_tiled: bool = False  # Value head h goes with key head h % key_heads. Otherwise neighbours share a key head.


@dataclass(frozen=True)
class Recurrence:
    """A head's state decays by exp(rate * softplus(alpha + offset)) at each token."""

    delta: Delta
    filter: Vector  # Its shape is [tap][value], with the oldest tap first.
    rates: Vector
    offsets: Vector
    first_key_head: int = 0  # A shard's key heads start at this one of the layer's.


@dataclass(frozen=True)
class Routing:
    top_k: int = 0
    normalise: bool = True  # The chosen experts' weights sum to 1, before `scale`.
    is_sigmoid: bool = False  # Otherwise the weights come from a softmax.
    scale: float = 1.0
    # Experts are chosen from the best groups. A group is as good as its best expert, or with a sigmoid its best two.
    groups: int = 1
    used_groups: int = 1


@dataclass(frozen=True)
class Swiglu:
    """gate * sigmoid(gate) * up"""


@dataclass(frozen=True)
class ClampedSwiglu:
    """gate * sigmoid(slope * gate) * (up + 1), with the gate held below the limit, and up held within it."""

    limit: float
    slope: float


@dataclass(frozen=True)
class Geglu:
    """gelu(gate) * up, with the GELU that is approximated by tanh."""


Activation = Swiglu | ClampedSwiglu | Geglu
SWIGLU = Swiglu()

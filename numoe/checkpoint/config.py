"""A model's sizes and settings, whichever format they came in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = ()  # radians for each position, for each pair of values that turns
    adjacent: bool = False  # Pairs lie side by side, not in two halves.
    magnitude: float = 1.0

    @property
    def size(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class Routing:
    top_k: int = 0
    normalise: bool = True  # The chosen experts' weights sum to 1, before `scale`.
    is_sigmoid: bool = False  # or else a softmax
    scale: float = 1.0
    # Experts are chosen from the best groups. A group is as good as its best one, or with a sigmoid its best two.
    groups: int = 1
    used_groups: int = 1


@dataclass(frozen=True)
class Clamp:
    """Instead of SwiGLU: gate * sigmoid(slope * gate) * (up + 1), with the gate below the limit and up within it."""

    limit: float
    slope: float


@dataclass(frozen=True)
class Latent:
    """Attention whose keys and values are all made from one short vector, which is what the cache holds."""

    rank: int
    value_size: int
    query_rank: int = 0


@dataclass(frozen=True)
class Delta:
    """Gated delta-net blocks. Each value head has a square state instead of a KV cache."""

    key_heads: int
    value_heads: int
    head_size: int
    taps: int  # of the convolution over time
    is_tiled: bool = False  # Value head h goes with key head h % key_heads. Otherwise neighbours share one.


@dataclass(frozen=True)
class Config:
    architecture: str  # GGUF's name for it
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int  # of queries and keys
    vocabulary: int
    context_length: int
    norm_epsilon: float
    attention_scale: float
    rope: Rope

    window: int = 0  # tokens that a row sees in the `windowed` blocks, its own included
    windowed: frozenset[int] = frozenset()
    gates_attention: bool = False  # Each query head is followed by as many values, whose sigmoid scales its output.
    norms_across_heads: bool = False
    latent: Latent | None = None
    delta: Delta | None = None
    recurrent: frozenset[int] = frozenset()  # the delta-net blocks

    experts: int = 0
    expert_width: int = 0
    routing: Routing = Routing()
    clamp: Clamp | None = None
    shared_width: int = 0  # of the expert that every row meets
    dense: frozenset[int] = frozenset()  # the blocks that have no router
    dense_width: int = 0

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    @property
    def top_k(self) -> int:
        return self.routing.top_k

    @property
    def routed(self) -> list[int]:
        return [layer for layer in range(self.layers) if layer not in self.dense]

    @property
    def cached_size(self) -> int:
        """Of a key."""
        return self.latent.rank + self.rope.size if self.latent else self.head_size

    @property
    def recurrent_width(self) -> int:
        """Of a delta-net's input: queries, keys, values, alphas and betas."""
        delta = self.delta
        return (2 * delta.key_heads + delta.value_heads) * delta.head_size + 2 * delta.value_heads if delta else 0

    def head_groups(self, layer: int) -> int:
        """What a block's attention is divided by: KV heads, a latent's query heads, or a delta-net's key heads."""
        if self.delta and layer in self.recurrent:
            return self.delta.key_heads
        return self.heads if self.latent else self.kv_heads

    def unrouted_width(self, layer: int) -> int:
        return self.dense_width if layer in self.dense else self.shared_width

"""The rotary frequencies of each rope scaling."""

import math
from dataclasses import dataclass
from pathlib import Path

from numoe.checkpoint.config import Rope
from numoe.checkpoint.settings import Settings
from numoe.checkpoint.validity import bounded, unsupported
from numoe.errors import InputError


@dataclass(frozen=True)
class Scaling:
    kind: str
    factor: float = 1
    original: int = 1  # the length that the model was first trained for
    # A pair that turns less often than `slow` within that length is slowed down by the whole factor.
    # One that turns more often than `fast` is left as it is.
    slow: float = 1
    fast: float = 32
    rounds: bool = True  # YaRN's ramp starts and ends at whole pairs.
    magnitude: float = 1


def yarn_growth(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(1, factor))


def make_rope(size: int, base: float, adjacent: bool, scaling: Scaling, where: Path) -> Rope:
    if bounded("head_size", size, where) % 2:
        raise InputError(f"{where}: a head of {size} values cannot be rotated in pairs.")
    numbers = (base - 1, scaling.factor, scaling.original, scaling.slow, scaling.fast, scaling.magnitude)
    if not all(1e-9 < number < 1e18 for number in numbers):
        raise InputError(f"{where}: the rope's base, or a number of its scaling, is out of range.")
    plain = [base ** (-i / size) for i in range(0, size, 2)]
    match scaling.kind:
        case "default" | "none":
            slowed = [0.0] * len(plain)
        case "linear":
            slowed = [1.0] * len(plain)
        case "llama3":
            turns = [scaling.original * frequency / math.tau for frequency in plain]
            slowed = [1 - _ramp(each, scaling.slow, scaling.fast) for each in turns]
        case "yarn":
            first, last = (
                size / 2 * math.log(scaling.original / (turns * math.tau), base)
                for turns in (scaling.fast, scaling.slow)
            )
            first, last = (math.floor(first), math.ceil(last)) if scaling.rounds else (first, last)
            slowed = [_ramp(pair, max(first, 0), min(last, size - 1)) for pair in range(len(plain))]
        case _:
            raise unsupported(where, f"the rope scaling {scaling.kind!r:.40}")
    frequencies = (f * (1 - part + part / scaling.factor) for f, part in zip(plain, slowed, strict=True))
    return Rope(tuple(frequencies), adjacent, scaling.magnitude)


def _ramp(value: float, start: float, end: float) -> float:
    return min(1, max(0, (value - start) / (end - start or 1e-3)))


def gguf_scaling(keys: Settings) -> Scaling:
    """Llama 3's is not among the keys. It is the tensor rope_freqs."""
    kind = keys.get("rope.scaling.type", str, "linear")
    older_factor = keys.optional("rope.scale_linear", float)
    factor = keys.optional("rope.scaling.factor", float) or older_factor or 1.0
    return Scaling(
        kind,
        factor,
        keys.optional("rope.scaling.original_context_length", int) or keys.get("context_length", int),
        keys.get("rope.scaling.yarn_beta_slow", float, 1.0),
        keys.get("rope.scaling.yarn_beta_fast", float, 32.0),
        magnitude=keys.get("rope.scaling.attn_factor", float, 1.0) * (yarn_growth(factor) if kind == "yarn" else 1),
    )


def folder_scaling(keys: Settings, context_length: int) -> Scaling:
    kind, factor = keys.optional("rope_type", str) or keys.get("type", str, "default"), keys.get("factor", float, 1.0)
    original = keys.get("original_max_position_embeddings", int, context_length)
    if kind == "llama3":
        return Scaling(kind, factor, original, keys.get("low_freq_factor", float), keys.get("high_freq_factor", float))
    if kind != "yarn":
        return Scaling(kind, factor)
    own, shared = keys.optional("mscale", float), keys.optional("mscale_all_dim", float)
    growth = yarn_growth(factor, own) / yarn_growth(factor, abs(shared)) if own and shared else yarn_growth(factor)
    slow, fast = keys.get("beta_slow", float, 1.0), keys.get("beta_fast", float, 32.0)
    rounds, magnitude = keys.get("truncate", bool, True), keys.get("attention_factor", float, growth)
    return Scaling(kind, factor, original, slow, fast, rounds, magnitude)

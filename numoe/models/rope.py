"""The rotary frequencies of each rope scaling."""

import math
from dataclasses import dataclass
from pathlib import Path

from numoe.checkpoint.settings import Settings, unsupported
from numoe.errors import InputError
from numoe.graph.parameters import Rope
from numoe.models.bounds import bounded


@dataclass(frozen=True)
class Scaling:
    kind: str
    factor: float = 1
    original: int = 1  # This is the length that the model was first trained for.
    # A pair that turns less often than `slow` within that length is slowed down by the whole factor.
    # A pair that turns more often than `fast` is left as it is.
    slow: float = 1
    fast: float = 32
    rounds: bool = True  # YaRN's ramp starts and ends at whole pairs.
    magnitude: float = 1


def yarn_growth(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(1, factor))


def make_rope(size: int, base: float, adjacent: bool, scaling: Scaling, where: Path) -> Rope:
    if not size:
        return Rope()
    if bounded("head_size", size, where) % 2:
        raise InputError(f"{where}: a head of {size} values cannot be rotated in pairs.")
    numbers = (base - 1, scaling.factor, scaling.original, scaling.slow, scaling.fast, scaling.magnitude)
    if not all(1e-9 < number < 1e18 for number in numbers):
        raise InputError(f"{where}: the rope's base, or a number of its scaling, is out of range.")

    plain = [base ** (-i / size) for i in range(0, size, 2)]
    # For each pair, this is how much of the factor applies, from 0 to 1.
    match scaling.kind:
        case "default" | "none":
            slowed = [0.0] * len(plain)
        case "linear":
            slowed = [1.0] * len(plain)
        case "llama3":
            turns = [scaling.original * frequency / math.tau for frequency in plain]
            slowed = [1 - _ramp(each, scaling.slow, scaling.fast) for each in turns]
        case "yarn":
            slowed = _yarn_ramp(size, base, scaling)
        case _:
            raise unsupported(where, f"the rope scaling {scaling.kind!r:.40}")
    frequencies = [
        frequency * (1 - amount + amount / scaling.factor) for frequency, amount in zip(plain, slowed, strict=True)
    ]
    return Rope(tuple(frequencies), adjacent, scaling.magnitude)


def _yarn_ramp(size: int, base: float, scaling: Scaling) -> list[float]:
    def pair_that_makes(turns: float) -> float:
        return size / 2 * math.log(scaling.original / (turns * math.tau), base)

    first = pair_that_makes(scaling.fast)
    last = pair_that_makes(scaling.slow)
    if scaling.rounds:
        first = math.floor(first)
        last = math.ceil(last)
    return [_ramp(pair, max(first, 0), min(last, size - 1)) for pair in range(size // 2)]


def _ramp(value: float, start: float, end: float) -> float:
    return min(1, max(0, (value - start) / (end - start or 1e-3)))


def gguf_scaling(keys: Settings) -> Scaling:
    """Llama 3's scaling is not among the keys. It is the tensor rope_freqs."""
    kind = keys.get("rope.scaling.type", str, "linear")
    older_factor = keys.optional("rope.scale_linear", float)
    factor = keys.optional("rope.scaling.factor", float) or older_factor or 1.0
    magnitude = keys.get("rope.scaling.attn_factor", float, 1.0)
    if kind == "yarn":
        magnitude *= yarn_growth(factor)
    return Scaling(
        kind,
        factor,
        original=keys.optional("rope.scaling.original_context_length", int) or keys.get("context_length", int),
        slow=keys.get("rope.scaling.yarn_beta_slow", float, 1.0),
        fast=keys.get("rope.scaling.yarn_beta_fast", float, 32.0),
        magnitude=magnitude,
    )


def folder_rope_section(keys: Settings) -> str:
    """Returns the key under which a config.json has its rope's settings. Older and newer files differ in that."""
    return "rope_scaling" if keys.optional("rope_scaling", dict) else "rope_parameters"


def folder_scaling(keys: Settings, context_length: int) -> Scaling:
    kind = keys.optional("rope_type", str) or keys.get("type", str, "default")
    factor = keys.get("factor", float, 1.0)
    original = keys.get("original_max_position_embeddings", int, context_length)
    if kind == "llama3":
        return Scaling(kind, factor, original, keys.get("low_freq_factor", float), keys.get("high_freq_factor", float))
    if kind != "yarn":
        return Scaling(kind, factor)

    growth = yarn_growth(factor)
    rotated_weight = keys.optional("mscale", float)
    whole_head_weight = keys.optional("mscale_all_dim", float)
    if rotated_weight and whole_head_weight:
        growth = yarn_growth(factor, rotated_weight) / yarn_growth(factor, abs(whole_head_weight))
    return Scaling(
        kind,
        factor,
        original,
        slow=keys.get("beta_slow", float, 1.0),
        fast=keys.get("beta_fast", float, 32.0),
        rounds=keys.get("truncate", bool, True),
        magnitude=keys.get("attention_factor", float, growth),
    )

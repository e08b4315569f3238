"""The limits of a configuration."""

import math
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from numoe.checkpoint.config import Config
from numoe.checkpoint.model import MOST_MATRICES
from numoe.errors import InputError

_LARGEST = 1e30  # of a scale, which kernels hold as a float32
LIMITS = {
    "layers": range(1, 1025),
    "hidden": range(1, 65537),
    "heads": range(1, 257),
    "kv_heads": range(1, 257),
    "head_size": range(1, 513),
    "vocabulary": range(1, (1 << 20) + 1),
    "context_length": range(1, (1 << 24) + 1),
    "window": range((1 << 24) + 1),
    "experts": range(MOST_MATRICES + 1),
    "expert_width": range(65537),
    "shared_width": range(65537),
    "dense_width": range(65537),
    "top_k": range(65),
    "groups": range(1, 65),
    "used_groups": range(1, 65),
    "rank": range(1, 513),
    "value_size": range(1, 513),
    "query_rank": range(65537),
    "key_heads": range(1, 257),
    "value_heads": range(1, 257),
    "taps": range(1, 5),
}


def unsupported(where: Path, feature: str) -> InputError:
    return InputError(f"{where} uses {feature}, which numoe does not implement.")


def refuse_any(where: Path, features: Mapping[str, object]) -> None:
    for feature, is_used in features.items():
        if is_used:
            raise unsupported(where, feature)


def bounded(name: str, value: int, where: Path) -> int:
    if value not in LIMITS[name]:
        raise InputError(f"{where}: {name} is {value}, but must be from {LIMITS[name][0]} to {LIMITS[name][-1]}.")
    return value


def check_config(c: Config, where: Path) -> Config:
    parts: list[Any] = [c, c.routing, c.clamp, c.latent, c.delta]
    for part in parts:
        for field in fields(part) if part else ():
            value = getattr(part, field.name)
            if field.type is int:
                bounded(field.name, value, where)
            if field.type is float and not 1 / _LARGEST < value < _LARGEST:
                raise InputError(f"{where}: {field.name} is {value}, but must be a positive number.")
    if c.heads % c.kv_heads:
        raise InputError(f"{where}: {c.heads} heads cannot share {c.kv_heads} KV heads evenly.")
    if c.head_size % 2 or c.rope.size > c.head_size:
        raise InputError(f"{where}: {c.rope.size} of a head's {c.head_size} values cannot be rotated in pairs.")
    if c.windowed and not c.window:
        raise InputError(f"{where} has blocks with a sliding window, but does not say its length.")
    _check_routing(c, where)
    latent, delta = c.latent, c.delta
    shapes = {
        "a latent or values that are not a multiple of 64 long": latent
        and math.gcd(latent.rank, latent.value_size) % 64,
        "a latent with heads whose still part is not a multiple of 32 long": latent
        and (c.head_size - c.rope.size) not in range(32, 513, 32),
        "delta-net heads that are not 32, 64, 96 or 128 long": delta and delta.head_size not in range(32, 129, 32),
        "delta-net value heads that do not share key heads evenly": delta and delta.value_heads % delta.key_heads,
    }
    refuse_any(where, shapes)
    return c


def _check_routing(c: Config, where: Path) -> None:
    groups, used = c.routing.groups, c.routing.used_groups
    if c.experts % groups or used > groups or (groups > 1 and c.experts < 2 * groups):
        raise InputError(f"{where}: {c.experts} experts cannot be chosen from {used} of {groups} groups.")
    if c.experts and not c.top_k:
        raise InputError(f"{where}: each token is to use none of the {c.experts} experts.")
    if c.top_k > (choice := c.experts // groups * used):
        raise InputError(f"{where}: each token is to use {c.top_k} of only {choice} experts.")

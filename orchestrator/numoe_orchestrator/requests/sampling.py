"""The defaults and limits of sampling."""

import math
import secrets
from collections.abc import Mapping

from numoe.errors import InputError
from numoe.plan import MAX_RECENT
from numoe.v1.inference_pb2 import Sampling

# For each field: llama.cpp's default, and the least and most that it may be.
_FIELDS: dict[str, tuple[float, float, float]] = {
    "temperature": (0.8, 0, 100),
    "top_p": (0.95, 0, 1),
    "top_k": (40, -1, math.inf),
    "min_p": (0.05, 0, 1),
    "repeat_penalty": (1, 1 / 128, 100),
    "frequency_penalty": (0, -100, 100),
    "presence_penalty": (0, -100, 100),
    "repeat_last_n": (64, 0, MAX_RECENT),
}


def within_limits(values: Mapping[str, float]) -> Sampling:
    """A file's advice that cannot be followed is no reason to refuse the model."""
    sampling = Sampling()
    for name, value in values.items():
        _, least, most = _FIELDS[name]
        if least <= value <= min(most, 2**31 - 1):
            setattr(sampling, name, type(getattr(sampling, name))(value))
    return sampling


def resolve(*layers: Sampling) -> Sampling:
    """Every field set: from the last layer that sets it, or else the default."""
    sampling = Sampling(seed=secrets.randbits(64))
    for name, (default, _, _) in _FIELDS.items():
        setattr(sampling, name, default)
    for layer in layers:
        sampling.MergeFrom(layer)
    for name, (_, least, most) in _FIELDS.items():
        if not least <= (value := getattr(sampling, name)) <= most:
            raise InputError(f"{name} is {value:g}, but must be from {least:g} to {most:g}.")
    return sampling

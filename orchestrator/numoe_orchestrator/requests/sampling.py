"""The defaults and limits of sampling."""

import math
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from numoe.errors import InputError
from numoe.limits import MAX_RECENT
from numoe.v1.inference_pb2 import Sampling

_MAX_INT32 = 2**31 - 1


class _SamplingField(NamedTuple):
    default: float  # This is llama.cpp's.
    least: float
    most: float


_FIELDS = {
    "temperature": _SamplingField(default=0.8, least=0, most=100),
    "top_p": _SamplingField(default=0.95, least=0, most=1),
    "top_k": _SamplingField(default=40, least=-1, most=math.inf),
    "min_p": _SamplingField(default=0.05, least=0, most=1),
    "repeat_penalty": _SamplingField(default=1, least=1 / 128, most=100),
    "frequency_penalty": _SamplingField(default=0, least=-100, most=100),
    "presence_penalty": _SamplingField(default=0, least=-100, most=100),
    "repeat_last_n": _SamplingField(default=64, least=0, most=MAX_RECENT),
}


def within_limits(recommended: Mapping[str, float]) -> Sampling:
    """Returns the valid values among those that a model's file recommends. A bad one is no reason to refuse a model."""
    sampling = Sampling()
    for name, value in recommended.items():
        field = _FIELDS[name]
        if field.least <= value <= min(field.most, _MAX_INT32):
            field_type = type(getattr(sampling, name))
            setattr(sampling, name, field_type(value))
    return sampling


def resolve(*layers: Sampling) -> Sampling:
    """Returns settings with every field set, from the last layer that sets it or else to its default."""
    sampling = Sampling(seed=secrets.randbits(64))
    for name, field in _FIELDS.items():
        setattr(sampling, name, field.default)
    for layer in layers:
        sampling.MergeFrom(layer)
    for name, field in _FIELDS.items():
        value = getattr(sampling, name)
        if not field.least <= value <= field.most:
            raise InputError(f"{name} is {value:g}, but must be from {field.least:g} to {field.most:g}.")
    return sampling

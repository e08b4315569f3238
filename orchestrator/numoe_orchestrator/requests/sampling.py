"""The defaults and limits of sampling."""

import math
import re
import secrets
from collections.abc import Mapping
from typing import NamedTuple

from numoe.errors import InputError
from numoe.limits import MAX_RECENT
from numoe.step import SAMPLERS
from numoe.v1.inference_pb2 import Sampling

MAX_BREAKERS = 64
MAX_BREAKER_CHARACTERS = 40

_MAX_INT32 = 2**31 - 1
_WHOLE_WINDOW = -1
_DEFAULT_BREAKERS = ("\n", ":", '"', "*")

# llama.cpp takes these names too.
_SAMPLER_SYNONYMS = {
    "temp": "temperature",
    "nucleus": "top_p",
    "typ": "typ_p",
    "typical": "typ_p",
    "typical_p": "typ_p",
}
# numoe lacks these. They do nothing until a setting switches them on, and that setting is refused.
_IDLE_SAMPLERS = ("tfs_z", "tfs", "adaptive_p")


class _SamplingField(NamedTuple):
    default: float  # This is llama.cpp's.
    least: float
    most: float


_FIELDS = {
    "temperature": _SamplingField(default=0.8, least=0, most=100),
    "top_p": _SamplingField(default=0.95, least=0, most=1),
    "top_k": _SamplingField(default=40, least=-1, most=math.inf),
    "min_p": _SamplingField(default=0.05, least=0, most=1),
    "typical_p": _SamplingField(default=1, least=0, most=1),
    "top_n_sigma": _SamplingField(default=-1, least=-1, most=100),
    "xtc_probability": _SamplingField(default=0, least=0, most=1),
    "xtc_threshold": _SamplingField(default=0.1, least=0, most=1),
    "repeat_penalty": _SamplingField(default=1, least=1 / 128, most=100),
    "frequency_penalty": _SamplingField(default=0, least=-100, most=100),
    "presence_penalty": _SamplingField(default=0, least=-100, most=100),
    "repeat_last_n": _SamplingField(default=64, least=_WHOLE_WINDOW, most=MAX_RECENT),
    "dry_multiplier": _SamplingField(default=0, least=0, most=100),
    "dry_base": _SamplingField(default=1.75, least=0, most=100),
    "dry_allowed_length": _SamplingField(default=2, least=0, most=MAX_RECENT),
    "dry_penalty_last_n": _SamplingField(default=_WHOLE_WINDOW, least=_WHOLE_WINDOW, most=math.inf),
    "mirostat": _SamplingField(default=0, least=0, most=2),
    "mirostat_tau": _SamplingField(default=5, least=0, most=100),
    "mirostat_eta": _SamplingField(default=0.1, least=0, most=100),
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
    sampling = Sampling(seed=secrets.randbits(64), samplers=";".join(SAMPLERS), dry_sequence_breakers=_DEFAULT_BREAKERS)
    for name, field in _FIELDS.items():
        setattr(sampling, name, field.default)
    for layer in layers:
        if layer.dry_sequence_breakers:
            sampling.ClearField("dry_sequence_breakers")  # Merging would append to the list.
        sampling.MergeFrom(layer)
    _check(sampling)

    if sampling.repeat_last_n == _WHOLE_WINDOW:
        sampling.repeat_last_n = MAX_RECENT
    if not 0 <= sampling.dry_penalty_last_n <= MAX_RECENT:  # Clients send the context's length to mean all of it.
        sampling.dry_penalty_last_n = MAX_RECENT
    sampling.typical_p = sampling.typical_p or 1  # Some clients switch it off with 0.
    sampling.samplers = ";".join(_sampler_names(sampling.samplers))
    return sampling


def _check(sampling: Sampling) -> None:
    for name, field in _FIELDS.items():
        value = getattr(sampling, name)
        if not field.least <= value <= field.most:
            raise InputError(f"{name} is {value:g}, but must be from {field.least:g} to {field.most:g}.")
    breakers = sampling.dry_sequence_breakers
    if len(breakers) > MAX_BREAKERS or any(len(breaker) > MAX_BREAKER_CHARACTERS for breaker in breakers):
        raise InputError(
            f"Give up to {MAX_BREAKERS} dry_sequence_breakers, of up to {MAX_BREAKER_CHARACTERS} characters."
        )


def _sampler_names(text: str) -> list[str]:
    names: list[str] = []
    for word in re.finditer(r"[^;,\s]+", text.lower().replace("-", "_")):
        name = _SAMPLER_SYNONYMS.get(word[0], word[0])
        if name in names or name not in (*SAMPLERS, *_IDLE_SAMPLERS):
            raise InputError(f"samplers has {word[0]!r:.40}. Name each of these at most once: {', '.join(SAMPLERS)}.")
        names.append(name)
    return names

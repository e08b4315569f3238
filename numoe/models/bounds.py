"""The limits of a model's sizes."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from numoe.checkpoint.tensor import MAX_TENSOR_MATRICES
from numoe.errors import InputError
from numoe.limits import MAX_ENTRY_SIZE, MAX_RATIO, MAX_RESIDUALS

_LARGEST_SCALE = 1e30  # The kernels hold a scale as a float32.

# A whole number in a model or a sublayer must have its field's name here.
BOUNDS = {
    "layers": range(1, 1025),
    "hidden": range(1, 65537),
    "heads": range(1, 257),
    "kv_heads": range(1, 257),
    "head_size": range(1, MAX_ENTRY_SIZE + 1),
    "vocabulary": range(1, (1 << 20) + 1),
    "context_length": range(1, (1 << 24) + 1),
    "window": range((1 << 24) + 1),
    "experts": range(MAX_TENSOR_MATRICES + 1),
    "width": range(65537),
    "top_k": range(65),
    "groups": range(1, 65),
    "used_groups": range(1, 65),
    "rank": range(1, 513),
    "value_size": range(1, 513),
    "query_rank": range(65537),
    "key_heads": range(1, 257),
    "value_heads": range(1, 257),
    "key_size": range(1, 257),
    "narrower_values": range(513),
    "taps": range(1, 5),
    "dilation": range(1, 9),
    "streams": range(1, MAX_RESIDUALS + 1),
    "gate_count": range(1, MAX_RESIDUALS * (MAX_RESIDUALS + 2) + 1),
    "iterations": range(1, 257),
    "bottleneck": range(1, 65537),
    "group_rank": range(1, 65537),
    "ratio": range(MAX_RATIO + 1),
    "choices": range(1, 16385),
    "separator": range(1 << 20),
}


def bounded(name: str, value: int, where: Path) -> int:
    allowed = BOUNDS[name]
    if value not in allowed:
        raise InputError(f"{where}: {name} is {value}, but must be from {allowed[0]} to {allowed[-1]}.")
    return value


def check_bounds(value: Any, where: Path) -> None:
    """Checks every number in a dataclass, and in the dataclasses that its fields hold."""
    for field in fields(value):
        content = getattr(value, field.name)
        if isinstance(content, tuple):
            for each in filter(is_dataclass, content):
                check_bounds(each, where)
        elif is_dataclass(content):
            check_bounds(content, where)
        elif field.type is int:
            bounded(field.name, content, where)
        elif field.type is float and not 1 / _LARGEST_SCALE < content < _LARGEST_SCALE:
            raise InputError(f"{where}: {field.name} is {content}, but must be a positive number.")

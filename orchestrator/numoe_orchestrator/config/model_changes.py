"""Reads and writes the lists that change a model: `lora` and `override_kv`."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any

from numoe.checkpoint.changes import Adapter, parse_override
from numoe_orchestrator.config.file_values import as_list

MAX_ADAPTERS = 16
MAX_METADATA_OVERRIDES = 256

# A text value may hold commas, so a comma ends an entry only before the next key and its type.
_BEFORE_NEXT_OVERRIDE = re.compile(r",(?=\s*[\w.-]+=\w+:)")
_WITH_SCALE = re.compile(r"(?P<path>.+):(?P<scale>[-+]?[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?)", re.DOTALL | re.IGNORECASE)


def read_metadata_overrides(value: Any) -> tuple[str, ...]:
    entries: list[str] = []
    for text in as_list(value):
        entries += _BEFORE_NEXT_OVERRIDE.split(str(text))
    if len(entries) > MAX_METADATA_OVERRIDES:
        raise ValueError(f"the limit is {MAX_METADATA_OVERRIDES} keys.")
    for entry in entries:
        parse_override(entry)
    return tuple(entry.strip() for entry in entries)


def read_adapters(value: Any) -> tuple[Adapter, ...]:
    """Each entry is FILE or FILE:SCALE."""
    adapters = []
    for entry in as_list(value):
        text = str(entry).strip()
        scaled = _WITH_SCALE.fullmatch(text)
        adapter = Adapter(scaled["path"], float(scaled["scale"])) if scaled else Adapter(text)
        if not isinstance(entry, str) or not text or not math.isfinite(adapter.scale):
            raise ValueError(f"{entry!r:.60} is not FILE or FILE:SCALE.")
        adapters.append(adapter)
    if len(adapters) > MAX_ADAPTERS:
        raise ValueError(f"the limit is {MAX_ADAPTERS} adapters.")
    return tuple(adapters)


def write_adapters(adapters: Sequence[Adapter]) -> list[str]:
    return [f"{absolute(adapter).path}:{adapter.scale}" for adapter in adapters]


def absolute(adapter: Adapter) -> Adapter:
    return adapter._replace(path=os.path.abspath(os.path.expanduser(adapter.path)))

"""The kinds of value that only the deployment file has: how each is read, and how it is written."""

import os
import re
from collections.abc import Sequence
from typing import Any

from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.file_values import (
    JsonSchema,
    ValueKind,
    as_list,
    comma_separated,
    read_scalar,
    written_as,
)
from numoe_orchestrator.config.model_changes import read_adapters, read_metadata_overrides, write_adapters
from numoe_orchestrator.config.origins import read_origins

MAX_OVERRIDES = 256
MAX_PATTERN_CHARACTERS = 4096

Override = tuple[str, str]  # This is a pattern for tensors' names, and the target that those tensors go to.

# A comma ends an entry only after its target, so a pattern may say {1,2}.
_OVERRIDE_ENTRY = re.compile(r"\s*([^=]*)(=?)([^,]*),?")


def read_overrides(value: Any) -> tuple[Override, ...]:
    """Reads entries of the form REGEX=TARGET, from a list or from between commas."""
    text = comma_separated(value).strip().strip(",")
    entries = _OVERRIDE_ENTRY.findall(text)[:-1]  # The last match is the empty one at the end of the text.
    has_long_pattern = any(len(pattern) > MAX_PATTERN_CHARACTERS for pattern, _, _ in entries)
    if len(entries) > MAX_OVERRIDES or has_long_pattern:
        raise ValueError(f"the limit is {MAX_OVERRIDES} patterns of {MAX_PATTERN_CHARACTERS} characters.")

    overrides = []
    for pattern, equals, target in entries:
        if not pattern or not target.strip():
            raise ValueError(f"{pattern + equals + target!r:.60} is not REGEX=TARGET, like exps=CPU.")
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"{pattern!r:.60} is not a regular expression: {error}.") from None
        overrides.append((pattern, target.strip()))
    return tuple(overrides)


def _write_overrides(overrides: Sequence[Override]) -> list[str]:
    return [f"{pattern}={target}" for pattern, target in overrides]


def _read_worker_names(value: Any) -> tuple[str, ...]:
    names = as_list(value)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError("give a list of workers' names.")
    return tuple(dict.fromkeys(name.strip() for name in names))


def _read_address(value: Any) -> Address:
    return Address.parse(str(value))


def _read_path_or_false(value: Any) -> str | bool:
    if read_scalar(value) is False:
        return False
    if not isinstance(value, str) or not value.strip() or read_scalar(value) is True:
        raise ValueError("give a file, or false.")
    return value.strip()


def _write_path_or_false(value: str | bool) -> str | bool:
    return os.path.abspath(value) if isinstance(value, str) else value


_TEXT: JsonSchema = {"type": "string"}
_LIST_OF_TEXTS: JsonSchema = {"type": "array", "items": _TEXT}

ADDRESS = ValueKind(_read_address, _TEXT)
PATH_OR_FALSE = ValueKind(_read_path_or_false, _TEXT, {"const": False})
OVERRIDES = ValueKind(read_overrides, _TEXT, _LIST_OF_TEXTS)
WORKER_NAMES = ValueKind(_read_worker_names, _TEXT, _LIST_OF_TEXTS)
ORIGINS = ValueKind(read_origins, _TEXT, _LIST_OF_TEXTS)
ADAPTERS = ValueKind(read_adapters, _TEXT, _LIST_OF_TEXTS)
METADATA_OVERRIDES = ValueKind(read_metadata_overrides, _TEXT, _LIST_OF_TEXTS)

WRITTEN_AS_TEXT = written_as(str)
WRITTEN_AS_PATH_OR_FALSE = written_as(_write_path_or_false)
WRITTEN_AS_OVERRIDES = written_as(_write_overrides)
WRITTEN_AS_ADAPTERS = written_as(write_adapters)

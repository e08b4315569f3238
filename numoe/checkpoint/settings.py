"""Typed look-ups in a file's metadata, with errors that name the file and the key."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from numoe.errors import InputError

T = TypeVar("T")
_NOUNS = {int: "a whole number", float: "a number", str: "text", bool: "true or false", dict: "a mapping"}


class Settings:
    def __init__(self, values: Mapping[str, Any], where: Path, prefix: str = "") -> None:
        self._values, self.where, self._prefix = values, where, prefix
        self._read: set[str] = set()

    def unread(self) -> dict[str, Any]:
        """The keys with the prefix that nobody has asked for, without that prefix."""
        own = {
            key.removeprefix(self._prefix): value for key, value in self._values.items() if key.startswith(self._prefix)
        }
        return {key: value for key, value in own.items() if key not in self._read}

    def optional(self, key: str, kind: type[T]) -> T | None:
        self._read.add(key)
        value = self._values.get(self._prefix + key)
        if type(value) is int and abs(value) >= 1 << 64:
            raise InputError(f"{self.where}: {self._prefix}{key} does not fit in 64 bits.")
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and type(value) is not kind:
            noun = _NOUNS.get(kind, "a list")
            raise InputError(f"{self.where}: {self._prefix}{key} should be {noun}, not {value!r:.60}.")
        return value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key is required."""
        value = self.optional(key, kind)
        if value is not None:
            return value
        if default is None:
            raise InputError(f"{self.where} does not say {self._prefix}{key}. Download or convert the model again.")
        return default

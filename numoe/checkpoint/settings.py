"""Typed look-ups in a file's metadata, with errors that name the file and the key."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from numoe.errors import InputError

T = TypeVar("T")
_NOUNS = {int: "a whole number", float: "a number", str: "text", bool: "true or false", dict: "a mapping"}


def unsupported(where: Path, feature: str) -> InputError:
    return InputError(f"{where} uses {feature}, which numoe does not implement.")


class Settings:
    """Keys are looked up with `prefix` before them."""

    def __init__(self, values: Mapping[str, Any], where: Path, prefix: str = "") -> None:
        self.where = where
        self._values = values
        self._prefix = prefix
        self._read: set[str] = set()

    def unchecked(self, key: str) -> Any:
        self._read.add(key)
        return self._values.get(self._prefix + key)

    def optional(self, key: str, kind: type[T]) -> T | None:
        return self.checked(key, self.unchecked(key), kind)

    def checked(self, key: str, value: Any, kind: type[T]) -> T | None:
        """Checks the type of the key's value, or of an item of the key's list."""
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

    def unprefixed(self) -> "Settings":
        return Settings(self._values, self.where)

    def section(self, key: str) -> "Settings":
        """Returns the settings in a mapping, which are empty if the key is missing."""
        return Settings(self.optional(key, dict) or {}, self.where)

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        """`names` maps new keys to old keys. Returns the values that are there, under their new keys."""
        values = {new: self.unchecked(old) for new, old in names.items()}
        return {key: value for key, value in values.items() if value is not None}

    def unread(self) -> dict[str, Any]:
        """Returns the keys with the prefix that nobody has asked for, without that prefix."""
        unread = {}
        for full_key, value in self._values.items():
            key = full_key.removeprefix(self._prefix)
            if full_key.startswith(self._prefix) and key not in self._read:
                unread[key] = value
        return unread


def whole_numbers(values: Iterable[Any]) -> tuple[int, ...]:
    """Returns nothing unless all the values are whole numbers."""
    numbers = tuple(values)
    return numbers if all(type(number) is int for number in numbers) else ()

"""The kinds of value in our YAML files: how each is read from text, and its JSON Schema."""

import re
from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PlainValidator, WithJsonSchema, model_validator

from numoe_orchestrator.hardware.number_lists import parse_list

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_QUANTITY = r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *(?:([kKmMgGtT])([iI]?))?[bB]?(/[sS])?"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)
    # Written with no value, one of these still counts as stated, which tells `apply` to drop what is in force.
    removable: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        optional = cls.model_fields.keys() - cls.removable
        return {key: value for key, value in keys.items() if value is not None or key not in optional}

    def changed(self, **values: Any) -> Self:
        return self.model_copy(update=values)


class Kind:
    """For `Annotated`: a reader, and the schemas of what it takes."""

    def __init__(self, read: Callable[[Any], Any], *schemas: dict[str, Any]) -> None:
        self.read, self._schemas = read, schemas

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return PlainValidator(self.read).__get_pydantic_core_schema__(Any, handler)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        whole = {"anyOf": list(self._schemas)} if len(self._schemas) > 1 else self._schemas[0]
        return WithJsonSchema(whole).__get_pydantic_json_schema__(schema, handler)


def plain(value: Any) -> Any:
    """A word or a number, from YAML's text."""
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    return int(word) if word.isascii() and word.isdigit() and len(word) < 19 else _WORDS.get(word, word)


def one_of(*choices: Any) -> Kind:
    """Choices are words, and the types `bool` and `int`, which are kept apart."""
    names: dict[Any, str] = {bool: "true, false", int: "a number"}
    schemas: dict[Any, dict[str, Any]] = {bool: {"type": "boolean"}, int: {"type": "integer", "minimum": 0}}
    words = [choice for choice in choices if isinstance(choice, str)]

    def read(value: Any) -> Any:
        value = plain(value)
        if type(value) in choices or value in words:
            return value
        raise ValueError(f"{value!r:.60} is not one of: {', '.join(names.get(c) or c for c in choices)}.")

    return Kind(read, *(schemas[c] for c in choices if c in schemas), *([{"enum": words}] if words else []))


def _joined(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def numbers(what: str, *words: str) -> Kind:
    def read(value: Any) -> tuple[int, ...] | str:
        if (word := _joined(value).strip().lower()) in words:
            return word
        if not (parsed := parse_list(_joined(value), what)):
            raise ValueError(f"name at least one of the {what}.")
        return parsed

    text = {"type": ["string", "integer"], "pattern": "^[0-9 ,-]+$"}
    return Kind(read, text, {"type": "array", "items": text}, *([{"enum": list(words)}] if words else []))


def quantity(example: str, least: int) -> Kind:
    """Bytes, or bytes a second. GB is a power of 1000. GiB, and a bare G, are powers of 1024."""

    def read(value: Any) -> int:
        match = re.fullmatch(_QUANTITY, text := str(value).strip())
        if match and (example.endswith("/s") or not match[4]):
            base = 1000 if match[2] and not match[3] and "b" in text.lower() else 1024
            amount = int(float(match[1]) * base ** " kmgt".index((match[2] or " ").lower()))
            if least <= amount <= 1 << 60:
                return amount
        raise ValueError(f"{value!r:.60} is not an amount like {example}.")

    return Kind(read, {"type": ["string", "integer"], "pattern": f"^{_QUANTITY}$"})


def _read_proportions(value: Any) -> tuple[float, ...]:
    parts = re.split(r"[,/]", _joined(value))
    if not all(re.fullmatch(r" *([0-9]{1,9}\.?[0-9]{0,18}|\.[0-9]{1,18}) *", p) for p in parts) or not any(
        map(float, parts)
    ):
        raise ValueError(f"{value!r:.60} is not a list of proportions, like 3,1.")
    return tuple(map(float, parts))


PROPORTIONS = Kind(_read_proportions, {"type": "string"}, {"type": "array", "items": {"type": "number", "minimum": 0}})
SIZE = quantity("30GiB", least=1 << 20)
RATE = quantity("120GB/s", least=10**6)

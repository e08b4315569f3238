"""The kinds of value in our YAML files: how each is read from text, how it is written, and its JSON Schema."""

import os
import re
from collections.abc import Callable
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, WithJsonSchema, model_validator

from numoe_orchestrator.hardware.number_lists import format_list, parse_list

JsonSchema = dict[str, Any]

_MIB = 1 << 20
_MAX_QUANTITY = 1 << 60
_BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_QUANTITY = r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *(?:([kKmMgGtT])([iI]?))?[bB]?(/[sS])?"
_POWER_OF_PREFIX = {"k": 1, "m": 2, "g": 3, "t": 4}
_PROPORTION = r" *([0-9]{1,9}\.?[0-9]{0,18}|\.[0-9]{1,18}) *"


class Section(BaseModel):
    """A mapping in a file."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    # One of these keys still counts as stated when it has no value. That tells `apply` to drop what is in force.
    removable: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        defaulted_keys = cls.model_fields.keys() - cls.removable
        return {key: value for key, value in given.items() if value is not None or key not in defaulted_keys}

    def changed(self, **values: Any) -> Self:
        """Returns a copy with these values, which are not validated."""
        return self.model_copy(update=values)


class ValueKind:
    """Goes into `Annotated`. It holds the function that reads a value, and the schemas of what that function takes."""

    def __init__(self, read: Callable[[Any], Any], *schemas: JsonSchema) -> None:
        self.read = read
        self._schema = schemas[0] if len(schemas) == 1 else {"anyOf": list(schemas)}

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return PlainValidator(self.read).__get_pydantic_core_schema__(Any, handler)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        # pydantic adds each field's description to what it gets, so fields must not share one dict.
        return WithJsonSchema(dict(self._schema)).__get_pydantic_json_schema__(schema, handler)


def written_as(write: Callable[[Any], Any]) -> PlainSerializer:
    """Goes into `Annotated`. It says how `model_dump(mode="json")` spells a value for a file."""
    return PlainSerializer(write, return_type=Any, when_used="json-unless-none")


def as_list(value: Any) -> list[Any]:
    """Where a file may have a list, it may also have a single value."""
    return list(value) if isinstance(value, list | tuple) else [value]


def comma_separated(value: Any) -> str:
    return ",".join(str(item) for item in as_list(value))


def read_scalar(value: Any) -> Any:
    """Turns YAML's text into a whole number, a boolean, or a word in lower case."""
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if re.fullmatch(r"[0-9]{1,18}", word):
        return int(word)
    return _BOOLEAN_WORDS.get(word, word)


def one_of(*choices: str | type) -> ValueKind:
    """A choice is a word, or one of the types `bool` and `int`. Those two are kept apart, so 1 is not true."""
    words = []
    descriptions = []
    schemas: list[JsonSchema] = []
    for choice in choices:
        if isinstance(choice, str):
            words.append(choice)
            descriptions.append(choice)
        elif choice is bool:
            descriptions.append("true, false")
            schemas.append({"type": "boolean"})
        else:
            descriptions.append("a number")
            schemas.append({"type": "integer", "minimum": 0})
    if words:
        schemas.append({"enum": words})

    def read(given: Any) -> Any:
        value = read_scalar(given)
        if type(value) in choices or value in words:
            return value
        raise ValueError(f"{value!r:.60} is not one of: {', '.join(descriptions)}.")

    return ValueKind(read, *schemas)


def numbers(what: str, *words: str) -> ValueKind:
    """A list like 0-7,16-23, or else one of the words. `what` names the numbers in errors."""

    def read(value: Any) -> tuple[int, ...] | str:
        text = comma_separated(value)
        word = text.strip().lower()
        if word in words:
            return word
        listed = parse_list(text, what)
        if not listed:
            raise ValueError(f"name at least one of the {what}.")
        return listed

    ranges: JsonSchema = {"type": ["string", "integer"], "pattern": "^[0-9 ,-]+$"}
    schemas = [ranges, {"type": "array", "items": ranges}]
    if words:
        schemas.append({"enum": list(words)})
    return ValueKind(read, *schemas)


def _write_numbers(value: tuple[int, ...] | str) -> str:
    return value if isinstance(value, str) else format_list(value)


def _parse_quantity(text: str, is_rate: bool) -> int | None:
    """Returns bytes, or bytes a second. GB is a power of 1000. GiB, and a bare G, are powers of 1024."""
    match = re.fullmatch(_QUANTITY, text)
    if match is None:
        return None
    number, prefix, binary_mark, per_second = match.groups()
    if per_second and not is_rate:
        return None
    if not prefix:
        return int(float(number))
    base = 1000 if "b" in text.lower() and not binary_mark else 1024
    return int(float(number) * base ** _POWER_OF_PREFIX[prefix.lower()])


def _quantity(example: str, least: int, is_rate: bool) -> ValueKind:
    def read(value: Any) -> int:
        amount = _parse_quantity(str(value).strip(), is_rate)
        if amount is None or not least <= amount <= _MAX_QUANTITY:
            raise ValueError(f"{value!r:.60} is not an amount like {example}.")
        return amount

    return ValueKind(read, {"type": ["string", "integer"], "pattern": f"^{_QUANTITY}$"})


def _write_size(size: int) -> int | str:
    return f"{size // _MIB}MiB" if size % _MIB == 0 else size


def _read_proportions(value: Any) -> tuple[float, ...]:
    texts = re.split(r"[,/]", comma_separated(value))
    if all(re.fullmatch(_PROPORTION, text) for text in texts):
        proportions = tuple(float(text) for text in texts)
        if any(proportions):
            return proportions
    raise ValueError(f"{value!r:.60} is not a list of proportions, like 3,1.")


def _write_path(name: str) -> str:
    """Makes a path absolute, so that it holds in any folder. What is no path here, such as a hub name, stays."""
    return os.path.abspath(name) if os.path.exists(name) else name


PROPORTIONS = ValueKind(
    _read_proportions, {"type": "string"}, {"type": "array", "items": {"type": "number", "minimum": 0}}
)
SIZE = _quantity("30GiB", least=_MIB, is_rate=False)


def _read_cache_size(value: Any) -> int | str:
    word = str(value).strip().lower()
    if word == "auto":
        return word
    if _parse_quantity(word, is_rate=False) == 0:
        return 0
    size: int = SIZE.read(value)
    return size


def _write_cache_size(size: int | str) -> int | str:
    if isinstance(size, str) or size == 0:
        return size
    return _write_size(size)


CACHE_SIZE = ValueKind(_read_cache_size, {"type": ["string", "integer"], "pattern": f"^(auto|{_QUANTITY})$"})
RATE = _quantity("120GB/s", least=10**6, is_rate=True)

WRITTEN_AS_RANGES = written_as(_write_numbers)
WRITTEN_AS_SIZE = written_as(_write_size)
WRITTEN_AS_CACHE_SIZE = written_as(_write_cache_size)
WRITTEN_AS_PATH = written_as(_write_path)

"""What the user asks to have changed in a model as it is read: its metadata, and its weights by adapters."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from numoe.errors import InputError

MetadataValue = int | float | bool | str

_BOOLEANS = {"true": True, "false": False}


class Adapter(NamedTuple):
    """A LoRA adapter in GGUF, and how strongly it applies."""

    path: str
    scale: float = 1.0


@dataclass(frozen=True)
class Changes:
    # Each is KEY=TYPE:VALUE. A key that starts with "rope." is the architecture's, whichever that is.
    overrides: tuple[str, ...] = ()
    adapters: tuple[Adapter, ...] = ()

    @property
    def metadata(self) -> dict[str, MetadataValue]:
        try:
            return dict(map(parse_override, self.overrides))
        except ValueError as error:
            raise InputError(str(error)) from None


UNCHANGED = Changes()


def parse_override(text: str) -> tuple[str, MetadataValue]:
    """Raises a ValueError if the text is not of the form that llama.cpp's --override-kv takes."""
    key, _, typed_value = text.partition("=")
    kind, has_value, value = typed_value.partition(":")
    refusal = ValueError(f"{text!r:.80} is not KEY=TYPE:VALUE, with the type int, float, bool or str.")
    if not key.strip() or not has_value:
        raise refusal
    try:
        match kind.strip().lower():
            case "int":
                return key.strip(), int(value)
            case "float" if math.isfinite(float(value)):
                return key.strip(), float(value)
            case "bool":
                return key.strip(), _BOOLEANS[value.strip().lower()]
            case "str":
                return key.strip(), value
    except (ValueError, KeyError):
        raise refusal from None
    raise refusal

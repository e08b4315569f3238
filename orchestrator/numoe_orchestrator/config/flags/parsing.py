"""How flags' values are read. This imports nothing that is slow."""

import argparse
import logging
import re
from collections.abc import Callable
from typing import Any, NoReturn

from numoe.errors import InputError
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.choices import CACHE_TYPES
from numoe_orchestrator.hardware.number_lists import LARGEST, parse_list

MAX_LISTED_VALUES = 256

_LARGEST_NUMBER = 1 << 24
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
_SAMPLER_LETTERS = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
}
# llama.cpp has these types of KV cache too.
_NEAREST_CACHE_TYPES = {"f32": "f16", "bf16": "f16", "q5_0": "q8_0", "q5_1": "q8_0", "q4_1": "q4_0", "iq4_nl": "q4_0"}

log = logging.getLogger(__name__)


class FlagError(InputError):
    """argparse has refused a flag."""


class FlagParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    @property
    def actions(self) -> list[argparse.Action]:
        return self._actions

    def action_of(self, flag: str) -> argparse.Action:
        return self._option_string_actions[flag]

    def knows(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def takes_value(self, flag: str) -> bool:
        return self.knows(flag) and self._option_string_actions[flag].nargs != 0

    def error(self, message: str) -> NoReturn:
        raise FlagError(f"{message.rstrip('.')}.")


class StoreCacheType(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        asked = values.lower()
        used = _NEAREST_CACHE_TYPES.get(asked, asked)
        if used not in CACHE_TYPES:
            parser.error(f"{flag} {values!r:.40} is not a type of KV cache")
        if used != asked:
            log.info("%s %s is %s here.", flag, values, used)
        setattr(namespace, self.dest, used)


def number(least: int, most: int = _LARGEST_NUMBER) -> Callable[[str], int]:
    def parse_number(word: str) -> int:
        refusal = argparse.ArgumentTypeError(f"{word!r} is not a whole number from {least} to {most}")
        try:
            value = int(word)
        except ValueError:
            raise refusal from None
        if not least <= value <= most:
            raise refusal
        return value

    return parse_number


def counts(word: str) -> list[int]:
    return [number(0)(count) for count in listed_values(word)]


def listed_values(word: str) -> list[str]:
    """As in llama-bench, commas separate values, and a range is FIRST-LAST, perhaps with +STEP or *FACTOR."""
    values = []
    for item in word.split(","):
        span = re.fullmatch(r"\s*(\d{1,8})-(\d{1,8})(?:([+*])(\d{1,8}))?\s*", item)
        if not span:
            values.append(item)
            continue
        value = int(span[1])
        step = int(span[4] or 1)
        while value <= int(span[2]) and len(values) <= MAX_LISTED_VALUES:
            values.append(str(value))
            value = value * step if span[3] == "*" else value + step
    if not 0 < len(values) <= MAX_LISTED_VALUES:
        raise argparse.ArgumentTypeError(f"{word!r:.60} does not list from 1 to {MAX_LISTED_VALUES} values")
    return values


def prompt_and_reply(word: str) -> tuple[int, int]:
    prompt, _, reply = word.partition(",")
    return number(1)(prompt), number(1)(reply)


def positive_or_default(word: str) -> float | None:
    """llama.cpp takes 0 or -1 for the model's own value."""
    value = float(word)
    if value in (0, -1):
        return None
    if not 1e-9 < value < 1e18:
        raise argparse.ArgumentTypeError(f"{word!r} is not a positive number")
    return value


def logit_bias(word: str) -> tuple[int, float]:
    match = re.fullmatch(r"\s*(\d{1,9})([-+](?:inf|\d*\.?\d+))\s*", word, re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError(f"{word!r:.60} is not TOKEN+BIAS or TOKEN-BIAS, like 15043-1")
    return int(match[1]), float(match[2])


def sampler_letters(word: str) -> str:
    if not set(word) <= _SAMPLER_LETTERS.keys():
        raise argparse.ArgumentTypeError(f"{word!r:.60} has other letters than {''.join(_SAMPLER_LETTERS)}")
    return ";".join(_SAMPLER_LETTERS[letter] for letter in word)


def unescaped(word: str) -> str:
    """Reads the escapes that llama.cpp knows, such as the one for a line break."""
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), text(word))


def layer_count(word: str) -> int | str:
    if word.lower() in ("all", "auto"):
        return word.lower()
    return number(-1)(word)


def cpu_range(word: str) -> tuple[int, ...]:
    """As in llama.cpp, either end of a range may be left out. A list of ranges works too."""
    word = word.strip()
    first = "0" if word.startswith("-") else ""
    last = str(LARGEST) if word.endswith("-") else ""
    try:
        cpus = parse_list(first + word + last)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not cpus:
        raise argparse.ArgumentTypeError("it names no CPU")
    return cpus


def cpu_mask(word: str) -> tuple[int, ...]:
    """The lowest bit stands for CPU 0. As in llama.cpp, a mask of zeros is no restriction."""
    most_digits = (LARGEST + 1) // 4
    if not re.fullmatch(rf"(0x)?[0-9a-f]{{1,{most_digits}}}", word.strip(), re.IGNORECASE):
        raise argparse.ArgumentTypeError(f"{word!r:.60} is not a mask of up to {most_digits} hexadecimal digits")
    mask = int(word, 16)
    return tuple(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)


def address(word: str) -> Address:
    try:
        return Address.parse(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def text(word: str) -> str:
    try:
        word.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("it is not valid UTF-8") from None
    return word


def api_keys(word: str) -> list[str]:
    keys = [key.strip() for key in text(word).split(",")]
    if not all(keys):
        raise argparse.ArgumentTypeError("a key is empty, perhaps because a variable is not set")
    return keys

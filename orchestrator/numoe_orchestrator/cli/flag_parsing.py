"""How flags are matched, and how their values are read. This imports nothing that is slow."""

import argparse
import difflib
import logging
import re
from collections.abc import Callable
from typing import Any, NoReturn

from numoe.errors import InputError
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.choices import CACHE_TYPES
from numoe_orchestrator.hardware.number_lists import LARGEST, parse_list

_LARGEST_NUMBER = 1 << 24
# llama.cpp has these types of KV cache too.
_NEAREST_CACHE_TYPES = {"f32": "f16", "bf16": "f16", "q5_0": "q8_0", "q5_1": "q8_0", "q4_1": "q4_0", "iq4_nl": "q4_0"}

log = logging.getLogger(__name__)


class FlagParser(argparse.ArgumentParser):
    """Flags match only whole, and may have `_` for `-`. argparse would read `-nr` as `-n r`, and `-ts 3` as `-t s`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See `{self.prog} --help`.")

    def _parse_optional(self, word: str) -> Any:
        """Returns None for a word that is a value, and not a flag."""
        known_flags = self._option_string_actions
        name, equals, value = word.partition("=")
        flag = name.replace("_", "-")
        if flag in known_flags:
            return super()._parse_optional(flag + equals + value)

        looks_like_a_flag = name.startswith("-") and name.lstrip("-")[:1].isalpha() and " " not in name
        if not looks_like_a_flag:
            return None
        has_number_attached = name[:2] in known_flags and name[2:].isdigit()  # An example is -t8.
        if not has_number_attached and not self._subparsers:  # The top parser leaves unknown flags to its commands.
            self._refuse_flag(name)
        return super()._parse_optional(word)

    def _refuse_flag(self, name: str) -> NoReturn:
        message = f"{name} is not a flag of this command"
        similar = difflib.get_close_matches(name.replace("_", "-"), self._option_string_actions, 1)
        if similar:
            message += f" (did you mean {similar[0]}?)"
        self.error(message)


class IgnoreFlag(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        log.info("%s changes nothing here.", flag)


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


def lengths(word: str) -> tuple[int, ...]:
    distinct = {number(0)(length) for length in word.split(",")}
    return tuple(sorted(distinct))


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

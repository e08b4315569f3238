"""Reads a command's words, which may have been written for llama.cpp, and its LLAMA_ARG_ variables.

Flags match only whole, and may have `_` for `-`. argparse would read `-nr` as `-n r`, and would stop at the first
problem. So the words are cut into flags here, and argparse gets one flag at a time. This imports nothing that is slow.
"""

import difflib
import logging
import re
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from numoe.errors import InputError
from numoe_orchestrator.cli.llama_options import OPTIONS, Option
from numoe_orchestrator.config.flags.parsing import FlagError, FlagParser

_VARIABLE_PREFIX = "LLAMA_ARG_"
_ON_WORDS = ("1", "true", "on", "enabled")
_OFF_WORDS = ("0", "false", "off", "disabled")
_NEAR_MISS = 0.8  # A known flag is suggested if it is this similar to an unknown flag.
_MOST_PROBLEMS = 20

log = logging.getLogger(__name__)


class Flag(NamedTuple):
    name: str
    values: tuple[str, ...] = ()
    variable: str = ""  # The flag came from this variable, and not from the command line.


class CommandLine:
    def __init__(self, command: str, parser: FlagParser) -> None:
        self._command = command
        self._parser = parser
        # These two dicts serve as sets that keep their order.
        self._problems: dict[str, None] = {}
        self._idle: dict[str, None] = {}  # These options were given, and change nothing.

    def flags_in(self, words: Sequence[str]) -> list[Flag]:
        flags = []
        rest = deque(words)
        while rest:
            word = rest.popleft()
            name, equals, value = word.partition("=")
            name = name.replace("_", "-")
            if self._is_known(name):
                flags.append(Flag(name, (value,) if equals else self._take_values(name, rest)))
            elif word[2:].isdigit() and self._parser.takes_value(word[:2]):  # An example is -t8.
                flags.append(Flag(word[:2], (word[2:],)))
            elif _looks_like_a_flag(word):
                if len(self._problems) < _MOST_PROBLEMS:  # Looking for a similar flag is slow.
                    self._add_problem(self._unknown(name))
                while rest and not _looks_like_a_flag(rest[0]):
                    rest.popleft()
            else:
                self._add_problem(f"{word!r:.60} follows no flag that takes a value.")
        return flags

    def flags_from(self, environment: Mapping[str, str], typed: Sequence[Flag]) -> list[Flag]:
        """Leaves out the variables of options that were typed, and of those that this command has no use for."""
        typed_names = {flag.name for flag in typed}
        flags = []
        unread = {name for name, value in environment.items() if name.startswith(_VARIABLE_PREFIX) and value.strip()}
        for option in OPTIONS:
            for variable, is_negation in _variables_of(option):
                if not environment.get(variable, "").strip():
                    continue
                unread.discard(variable)
                is_usable = option.outcome != "works" or any(map(self._parser.knows, option.flags))
                if is_usable and typed_names.isdisjoint(option.flags):
                    flags += self._flags_of_variable(option, variable, environment[variable], is_negation)
        self._idle.update(dict.fromkeys(sorted(unread)))
        return flags

    def translated(self, flag: Flag) -> tuple[Flag, ...]:
        """Returns the flags of this command that do what the flag asks for."""
        option = next((row for row in self._rows_for(flag.name) if _applies(row, flag)), None)
        if option is None:
            return (flag,)
        label = _label_of(flag, option)
        if option.outcome == "idle":
            self._idle[label] = None
            return ()
        if option.outcome == "refused":
            self._add_problem(f"{label} is not supported. {option.note}")
            return ()
        names = option.flags
        values = flag.values
        if option.becomes:
            replacement = option.becomes.split()
            names = replacement[:1]
            values = tuple(replacement[1:])
        own_name = next(filter(self._parser.knows, names), None)
        if own_name is None:
            self._add_problem(f"{label} is not a flag of this command.")
            return ()
        return (Flag(own_name, values, flag.variable),)

    def parsed(self, flags: Sequence[Flag]) -> Namespace:
        """The flags are translated already. The result's `given` has the flags as they were, by their destinations."""
        args = self._parser.parse_args([])
        args.given = {}
        for flag in flags:
            args.given.setdefault(self._parser.action_of(flag.name).dest, []).append(flag)
            try:
                self._parser.parse_args(["=".join((flag.name, *flag.values))], args)
            except FlagError as error:
                self._add_problem(f"{flag.variable}: {error}" if flag.variable else str(error))
        return args

    def report(self) -> None:
        """Raises all the problems together, or else names the options that change nothing."""
        problems = list(self._problems)
        if problems:
            separator = "\n  " if len(problems) > 1 else " "
            raise InputError(f"{separator.join(problems)}{separator}See `numoe {self._command} --help`.")
        if self._idle:
            log.info("%s %s nothing here.", ", ".join(self._idle), "changes" if len(self._idle) == 1 else "change")

    def _add_problem(self, problem: str) -> None:
        if len(self._problems) < _MOST_PROBLEMS:
            self._problems[problem] = None

    def _is_known(self, name: str) -> bool:
        return self._parser.knows(name) or bool(self._rows_for(name))

    def _rows_for(self, name: str) -> list[Option]:
        """A flag of this command's own keeps its meaning, whatever its letters stand for elsewhere."""
        rows = [row for row in OPTIONS if name in row.flags and row.command in ("", self._command)]
        if self._parser.knows(name):
            return [row for row in rows if row.command or row.when]
        return rows

    def _take_values(self, name: str, rest: deque[str]) -> tuple[str, ...]:
        values = []
        for value_name in self._value_names_of(name):
            is_optional = value_name.startswith("[")
            if rest and self._is_value(rest[0], is_optional):
                values.append(rest.popleft())
            elif not is_optional and not self._parser.knows(name):  # argparse reports this for its own flags.
                self._add_problem(f"{name} needs a value.")
        if name == "--lora-scaled" and rest and re.fullmatch(r"-?[0-9.]+", rest[0]):
            return (f"{values[0]}:{rest.popleft()}",)  # Older releases of llama.cpp take the scale as a second value.
        return tuple(values)

    def _value_names_of(self, name: str) -> list[str]:
        rows = self._rows_for(name)
        if rows:
            return rows[0].values
        return ["VALUE"] if self._parser.takes_value(name) else []

    def _is_value(self, word: str, is_optional: bool) -> bool:
        """A value that is required may look like a flag, as long as no flag has that name."""
        if not _looks_like_a_flag(word):
            return True
        return not is_optional and not self._is_known(word.partition("=")[0])

    def _flags_of_variable(self, option: Option, variable: str, value: str, is_negation: bool) -> list[Flag]:
        if option.values:
            return [Flag(option.flags[0], (value,), variable)]
        word = value.strip().lower()
        if word not in (*_ON_WORDS, *_OFF_WORDS):
            self._add_problem(f"{variable} is {value!r:.40}, but must be 1 or 0.")
        setting_words = _OFF_WORDS if is_negation else _ON_WORDS
        return [Flag(option.flags[0], (), variable)] if word in setting_words else []

    def _unknown(self, name: str) -> str:
        others = [flag for row in OPTIONS if row.outcome != "works" for flag in row.flags]
        similar = difflib.get_close_matches(name, [*self._parser.flags, *others], 1, _NEAR_MISS)
        suggestion = f" (did you mean {similar[0]}?)" if similar and len(name) > 4 else ""
        return f"{name:.60} is not a flag of this command{suggestion}."


def _looks_like_a_flag(word: str) -> bool:
    name = word.partition("=")[0]
    return name.startswith("-") and name.lstrip("-")[:1].isalpha() and " " not in name


def _label_of(flag: Flag, option: Option) -> str:
    """Names a flag in a message. The name has the flag's value if the option's row is only for some values."""
    if flag.variable:
        return flag.variable
    if option.when and flag.values:
        return f"{flag.name} {flag.values[0]}"
    return flag.name


def _applies(option: Option, flag: Flag) -> bool:
    if not option.when:
        return True
    value = "".join(flag.values).strip().lower()
    return value in option.when or re.sub(r"\.0*$", "", value) in option.when


def _variables_of(option: Option) -> Iterator[tuple[str, bool]]:
    """Yields each variable that sets the option, and whether it does so by being false."""
    if option.variable.startswith("!"):
        yield _VARIABLE_PREFIX + option.variable[1:], True
        yield f"{_VARIABLE_PREFIX}NO_{option.variable[1:]}", False
    elif option.variable:
        yield _VARIABLE_PREFIX + option.variable, False
    if option.variable == "CHAT_TEMPLATE_KWARGS":
        yield "LLAMA_CHAT_TEMPLATE_KWARGS", False  # Older releases of llama.cpp have this name.

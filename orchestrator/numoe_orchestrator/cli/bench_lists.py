"""Expands llama-bench's lists of values into a command line for each combination. This imports nothing that is slow."""

import itertools
import math
import os
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numoe.errors import InputError
from numoe_orchestrator.cli.command_line import CommandLine, Flag
from numoe_orchestrator.cli.llama_options import OPTIONS
from numoe_orchestrator.config.flags.parsing import MAX_LISTED_VALUES, listed_values

# These flags may list values. Each has the name of its column in llama-bench's table.
_COLUMNS = {
    "-m": "model",
    "-hf": "model",
    "-t": "threads",
    "-C": "cpu_mask",
    "-b": "n_batch",
    "-ub": "n_ubatch",
    "-ctk": "type_k",
    "-ctv": "type_v",
    "-ngl": "ngl",
    "-ncmoe": "n_cpu_moe",
    "-ts": "ts",
    "-d": "depth",
    "-dev": "dev",
    "-sm": "sm",
    "-mg": "main_gpu",
    "-nopo": "nopo",
    "-embd": "embd",
    "--no-host": "noh",
}

Settings = dict[str, str]  # This has the value of each column in which the combinations differ.


class Variant(NamedTuple):
    settings: Settings
    args: Namespace


def combinations_in(line: CommandLine, typed: Sequence[Flag]) -> Iterator[tuple[Settings, list[Flag]]]:
    """Yields translated flags. Values that come to the same here make only one combination."""
    common: list[Flag] = []
    # For each column, this maps the translated flags of a value to the first value that gave them.
    choices: dict[str, dict[tuple[Flag, ...], str]] = {}
    for flag in typed:
        column = _column_of(flag.name)
        if column is None or not flag.values:
            common += line.translated(flag)
            continue
        for value in _values_of(column, flag):
            translated = line.translated(Flag(flag.name, (value,)))
            choices.setdefault(column, {}).setdefault(translated, value)

    count = math.prod(map(len, choices.values()))
    if count > MAX_LISTED_VALUES:
        raise InputError(f"The lists ask for {count} runs, and the limit is {MAX_LISTED_VALUES}.")
    for chosen in itertools.product(*choices.values()):
        settings = {}
        for (column, values), flags in zip(choices.items(), chosen, strict=True):
            if len(values) > 1:
                settings[column] = values[flags]
        yield settings, [*common, *itertools.chain(*chosen)]


def _column_of(name: str) -> str | None:
    """The flag may have any of its option's spellings."""
    for option in OPTIONS:
        if name not in option.flags:
            continue
        for spelling in option.flags:
            if spelling in _COLUMNS:
                return _COLUMNS[spelling]
    return None


def _values_of(column: str, flag: Flag) -> list[str]:
    """A comma may also be part of a file's name, or lie between -ts's proportions as it does in the other commands."""
    (word,) = flag.values
    if (column == "model" and os.path.exists(word)) or (column == "ts" and "/" not in word):
        return [word]
    try:
        return listed_values(word)
    except ArgumentTypeError as error:
        raise InputError(f"{flag.name}: {error}.") from None

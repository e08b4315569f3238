"""A file for each model family, with a `Family` in it. Each says how it differs from a plain Llama or Mixtral."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from numoe.checkpoint.families.family import Family
from numoe.errors import InputError


@cache
def every_family() -> list[Family]:
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [module.FAMILY for module in modules if hasattr(module, "FAMILY")]


def find(name: object, where: Path | str) -> Family:
    """By its name in either format."""
    for family in every_family():
        if name in (family.name, *family.model_types):
            return family
    known = ", ".join(family.name for family in every_family())
    raise InputError(f"{where} has the architecture {name!r:.60}, which numoe does not run. It runs {known}.")

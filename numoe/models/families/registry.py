"""Finds a family by its name."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from numoe.errors import InputError
from numoe.models import families
from numoe.models.families.family import Family


@cache
def every_family() -> list[Family]:
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    modules = [import_module(f"{families.__name__}.{name}") for name in names]
    return [module.FAMILY for module in modules if hasattr(module, "FAMILY")]


def find_family(name: str, where: Path) -> Family:
    """The name is GGUF's architecture, or Hugging Face's model_type."""
    for family in every_family():
        if name == family.name or name in family.model_types:
            return family
    known = ", ".join(family.name for family in every_family())
    raise InputError(f"{where} has the architecture {name!r:.60}, which numoe does not run. It runs {known}.")

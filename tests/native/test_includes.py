"""The C library's folders and files depend one way, and only platform/ knows the operating system."""

import re
from graphlib import TopologicalSorter

import pytest

from tests.support.builds import compile_py

SOURCES = compile_py.SOURCES
FILES = sorted(path.relative_to(SOURCES).as_posix() for path in SOURCES.rglob("*.[ch]"))

# A folder may include only itself and those before it. The first is csrc/ itself.
FOLDERS = ["", "platform", "kernels", "isa", "runtime", "ops", "programs"]

STANDARD_HEADERS = {"float.h", "math.h", "stdalign.h", "stdatomic.h", "stdbool.h", "stddef.h", "stdint.h"}
STANDARD_HEADERS |= {"stdlib.h", "string.h"}
INTRINSICS_HEADERS = {"arm_neon.h", "immintrin.h", "smmintrin.h"}


def folder_of(file):
    return file.rpartition("/")[0]


def own_includes(file):
    return re.findall(r'(?m)^\s*#\s*include "(.+)"', (SOURCES / file).read_text())


def system_includes(file):
    return set(re.findall(r"(?m)^\s*#\s*include <(.+)>", (SOURCES / file).read_text()))


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_includes_only_those_below_it(folder):
    allowed = FOLDERS[: FOLDERS.index(folder) + 1]
    for file in FILES:
        assert folder_of(file) in FOLDERS
        if folder_of(file) != folder:
            continue
        for header in own_includes(file):
            assert header in FILES, f"{file} must name {header} by its path from csrc/"
            assert folder_of(header) in allowed, f"{file} includes {header}"


def test_no_files_include_each_other():
    """A .c file and its header count as one, so this also finds two .c files that call each other."""
    graph = {}
    for file in FILES:
        module = file[:-2]
        used = {header[:-2] for header in own_includes(file)}
        graph.setdefault(module, set()).update(used - {module})
    TopologicalSorter(graph).prepare()


def test_only_the_platform_includes_the_operating_systems_headers():
    for file in FILES:
        if folder_of(file) == "isa":
            assert system_includes(file) <= STANDARD_HEADERS | INTRINSICS_HEADERS, file
        elif not (folder_of(file) == "platform" and file.endswith(".c")):
            assert system_includes(file) <= STANDARD_HEADERS, file


def test_every_file_is_compiled_for_some_architecture():
    compiled = set(compile_py.windows_units())
    for architecture in compile_py.INSTRUCTION_SETS:
        compiled.update(compile_py.units_for(architecture))
    assert compiled == set(SOURCES.rglob("*.c"))

"""Turns YAML into dicts, lists and texts, within limits, and remembers the line of each value.

Scalars stay text until a model's own types read them, so `no` is a fine name and `1:30` is not 90.
"""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from numoe.errors import InputError

MAX_BYTES = 256 << 10
# The next three hold after aliases are expanded.
MAX_VALUES = 20_000
MAX_CHARACTERS = 4 * MAX_BYTES
MAX_DEPTH = 16

Location = tuple[str | int, ...]  # These are the keys and indices that lead from the top to a value.

_MERGE_TAG = "tag:yaml.org,2002:merge"
_TEXT_TAG = "tag:yaml.org,2002:str"
_LIST_TAG = "tag:yaml.org,2002:seq"

# Text copied from a web page has no-break spaces where YAML needs plain ones.
_PASTED_SPACES = re.compile(r"(?m)^[ \xa0-]+|[:,][ \xa0]+")
# Escapes can spell these characters, but no path or message can hold them.
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")


def error_at(path: Path | str, line: int, problem: str) -> InputError:
    return InputError(f"{path}, line {line}: {problem}")


class YamlDocument:
    """`path` names the text in errors."""

    def __init__(self, text: str, path: Path | str) -> None:
        self._lines: dict[Location, int] = {(): 1}
        self.content: Any = {}
        root = _compose(text, path)
        if root is not None:
            # Merging copies what aliases point to, so the limits must be checked before it.
            _NodeChecker(path).check(root, line=1, depth=0)
            self.content = self._value(root, ())

    def line_of(self, location: Location) -> int:
        """For a value that the document lacks, returns the line of the nearest one around it."""
        while location not in self._lines:
            location = location[:-1]
        return self._lines[location]

    def _value(self, node: yaml.Node, location: Location) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        if isinstance(node, yaml.SequenceNode):
            return self._sequence(node, location)
        return None if _is_null(node) else str(node.value)

    def _sequence(self, node: yaml.SequenceNode, location: Location) -> list[Any]:
        items = []
        for index, item_node in enumerate(node.value):
            self._lines[*location, index] = _line(item_node)
            items.append(self._value(item_node, (*location, index)))
        return items

    def _mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        # PyYAML puts the merged entries into the node, in such an order that the last entry with a key wins.
        SafeConstructor().flatten_mapping(node)
        value_nodes = {}
        for key_node, value_node in node.value:
            key = _key(key_node)
            value_nodes[key] = value_node
            self._lines[*location, key] = _line(key_node)
        return {key: self._value(value_node, (*location, key)) for key, value_node in value_nodes.items()}


class _NodeChecker:
    """Walks a document with its aliases expanded. It enforces the limits, and prepares mappings for merging."""

    def __init__(self, path: Path | str) -> None:
        self._path = path
        self._values = 0
        self._characters = 0

    def check(self, node: yaml.Node, line: int, depth: int) -> None:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise error_at(self._path, line, f"a file may have {MAX_VALUES} values, nested {MAX_DEPTH} deep.")
        if isinstance(node, yaml.MappingNode):
            self._check_mapping(node, depth)
        elif isinstance(node, yaml.SequenceNode):
            for item_node in node.value:
                self.check(item_node, _line(item_node), depth + 1)
        elif not _is_null(node):
            self._check_text(node)

    def _check_mapping(self, node: yaml.MappingNode, depth: int) -> None:
        line_of_key: dict[str, int] = {}
        own_entries = []
        merged_values = []
        for key_node, value_node in node.value:
            line = _line(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise error_at(self._path, line, "a key must be a plain word.")
            self._check_text(key_node)
            key = _key(key_node)
            if key in line_of_key:
                raise error_at(self._path, line, f"{key!r} is already set on line {line_of_key[key]}.")
            self.check(value_node, line, depth + 1)

            # A `<<` merges even in quotes. With nothing to merge it is an ordinary key, which no model knows.
            if key == "<<" and _can_be_merged(value_node):
                merged_values.append(value_node)
            else:
                line_of_key[key] = line
                own_entries.append((yaml.ScalarNode(_TEXT_TAG, key_node.value, key_node.start_mark), value_node))

        node.value = own_entries
        if merged_values:
            merge_key = yaml.ScalarNode(_MERGE_TAG, "<<", node.start_mark)
            node.value.insert(0, (merge_key, _as_one_merge(merged_values)))

    def _check_text(self, node: yaml.Node) -> None:
        self._characters += len(node.value)
        if self._characters > MAX_CHARACTERS:
            raise error_at(self._path, _line(node), f"aliases expand to more than {MAX_CHARACTERS} characters.")
        forbidden = _NOT_TEXT.search(node.value)
        if forbidden:
            raise error_at(self._path, _line(node), f"{forbidden[0]!r} is not a character of text.")


def _compose(text: str, path: Path | str) -> yaml.Node | None:
    """Returns the top node of the only document in the text, or None if the text has none."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 10} KiB.")
    text = _PASTED_SPACES.sub(lambda match: match[0].replace("\xa0", " "), text)
    try:
        roots: list[yaml.Node] = list(yaml.compose_all(text, yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"this is not valid YAML: {error.problem}."
        if "'\\t'" in problem:
            problem += " Indent with spaces, not tabs."
        raise error_at(path, line, problem) from None
    except (ValueError, OverflowError):
        raise InputError(f"{path} is not valid YAML: an escape or a directive has too large a number.") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path} is not a YAML file, or is nested more than {MAX_DEPTH} deep.") from None

    roots = [root for root in roots if not _is_null(root)]
    if len(roots) > 1:
        raise error_at(path, _line(roots[1]), "a second document starts here. Keep one.")
    return roots[0] if roots else None


def _can_be_merged(node: yaml.Node) -> bool:
    if isinstance(node, yaml.SequenceNode):
        return all(isinstance(item, yaml.MappingNode) for item in node.value)
    return isinstance(node, yaml.MappingNode)


def _as_one_merge(values: list[yaml.Node]) -> yaml.Node:
    """PyYAML obeys only the last `<<` of a mapping, so `<<: *a, <<: *b` becomes `<<: [*b, *a]`, where b wins too."""
    if len(values) == 1:
        return values[0]
    mappings = []
    for value in reversed(values):
        if isinstance(value, yaml.SequenceNode):
            mappings.extend(value.value)
        else:
            mappings.append(value)
    return yaml.SequenceNode(_LIST_TAG, mappings, values[0].start_mark)


def _key(node: yaml.Node) -> str:
    """`CPU-MoE` is the same key as `cpu_moe`."""
    return str(node.value).strip().lower().replace("-", "_")


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1

"""How model families write their tool calls and their reasoning."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

THINKING, THOUGHT = "<think>", "</think>"


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallFormat(NamedTuple):
    """The marker, then `before`, the calls as JSON with `between` between them, and `after`."""

    marker: str
    before: str
    between: str
    after: str

    def text_after_marker(self, calls: Sequence[Call]) -> str:
        return self.before + self.between.join(json.dumps(c._asdict(), ensure_ascii=False) for c in calls) + self.after


HERMES = CallFormat("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")  # Qwen's too
GRANITE = CallFormat("<|tool_call|>", "[", ", ", "]")
FORMATS = (HERMES, GRANITE)
CLOSERS = ("</tool_call>",)


def format_of(template: str) -> CallFormat:
    return next((each for each in FORMATS if each.marker in template), HERMES)


def calls_in(value: Any) -> list[Call]:
    """Empty unless it is a call, or a list of nothing else."""
    calls = []
    for each in value if isinstance(value, list) else [value]:
        match each.get("function", each) if isinstance(each, dict) else None:
            case {"name": str(name), "arguments": dict(arguments)} | {"name": str(name), "parameters": dict(arguments)}:
                calls.append(Call(name, arguments))
            case {"name": str(name), **rest} if not rest:
                calls.append(Call(name, {}))
            case _:
                return []
    return calls

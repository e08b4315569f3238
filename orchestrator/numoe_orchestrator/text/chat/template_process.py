"""Renders chat templates, in a process that can be ended. Each line of input is a job, and gets one line of result.

A template is a program from the model's file. Jinja's sandbox guards files and objects, but not time or memory.
"""

import json
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from numoe.platform.process_limits import cpu_time_limit, limit_memory_growth

MAX_EXTRA_BYTES = 1 << 30  # This comes on top of what the process starts with.
_MAX_ERROR_CHARACTERS = 500
_JSON_BESIDES_TEXT = (int, float, list, dict, type(None))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(time_format: str) -> str:
    return datetime.now().strftime(time_format)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _GenerationTag(jinja2.ext.Extension):
    """Fine-tuned models' templates mark the assistant's text with this tag, which only training needs."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(jinja2.sandbox.SandboxedEnvironment):
    """A template may change its lists and dicts, since each job has copies of its own.

    Templates also join a schema's default to a text, whatever its type. Python would refuse a number or null there.
    """

    intercepted_binops = frozenset({"+"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, str) and isinstance(right, _JSON_BESIDES_TEXT):
            return left + _to_json(right)
        if isinstance(right, str) and isinstance(left, _JSON_BESIDES_TEXT):
            return _to_json(left) + right
        return left + right


@lru_cache(maxsize=1)
def _compiled(source: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", "jinja2.ext.do", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    return environment.from_string(source, functions)


def _render(source: str, variables: dict[str, Any], max_characters: int) -> str:
    chunks = []
    length = 0
    for chunk in _compiled(source).generate(variables):
        chunks.append(chunk)
        length += len(chunk)
        if length > max_characters:
            raise jinja2.TemplateError(f"it writes more than {max_characters} characters")
    text = "".join(chunks)
    text.encode()  # This refuses half of a surrogate pair, which no tokenizer takes.
    return text


def _run_job(source: str, variables: dict[str, Any], max_characters: int, max_seconds: float) -> dict[str, str]:
    with cpu_time_limit(max_seconds):
        try:
            return {"text": _render(source, variables, max_characters)}
        except MemoryError:
            return {"error": f"it needs more than {MAX_EXTRA_BYTES >> 20} MiB"}
        except Exception as error:  # A template can fail in any way.
            message = str(error)[:_MAX_ERROR_CHARACTERS]
            return {"refusal": "".join(character if character.isprintable() else " " for character in message)}


def main() -> None:
    limit_memory_growth(MAX_EXTRA_BYTES)
    for line in sys.stdin:
        result = _run_job(**json.loads(line))
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()

"""Renders chat templates, in a process that can be ended. Each line in is a job, and each line out its result.

A template is a program from the model's file. Jinja's sandbox guards files and objects, but not time or memory.
"""

import json
import resource
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

MAX_BYTES = 1 << 30  # on top of what the process starts with


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Generation(jinja2.ext.Extension):
    """Fine-tuned models' templates mark the assistant's text with this tag, which only training needs."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(1)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source, helpers)


def _render(source: str, variables: dict[str, Any], characters: int, seconds: float) -> dict[str, str]:
    pieces, length = [], 0
    signal.setitimer(signal.ITIMER_PROF, seconds)  # Nothing handles the signal, so it ends the process.
    try:
        for piece in _compiled(source).generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > characters:
                return {"error": f"it writes more than {characters} characters"}
        return {"text": "".join(pieces).encode().decode()}
    except MemoryError:
        return {"error": f"it needs more than {MAX_BYTES >> 20} MiB"}
    except Exception as error:  # It can fail in any way.
        return {"error": str(error)[:500].encode(errors="replace").decode()}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    with open("/proc/self/statm") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + MAX_BYTES
    if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < limit:
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for line in sys.stdin:
        print(json.dumps(_render(**json.loads(line))), flush=True)

"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from numoe.errors import InputError
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 16 << 20

Schema = Mapping[str, Any]

# Fixed spacing: given the choice, a small model can write spaces for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Each method gives an expression, and may add rules that it needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._rules, self._characters = tokenizer, list[str](), 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, kind: str = "rule") -> str:
        """A kind in capitals makes it a terminal."""
        self._characters += len(body)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"The schemas make a grammar of more than {MAX_GRAMMAR_CHARACTERS} characters.")
        name = f"{kind}{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def markup(self, text: str) -> str:
        """A control token that it spells is that token."""
        pieces = self._tokenizer.control_pattern.split(text)
        return " ".join(
            f"<[{self._tokenizer.token_of(p)}]>" if i % 2 else self.text(p) for i, p in enumerate(pieces) if p
        )

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""

    def json(self, schema: Schema, **options: bool) -> str:
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _STYLE | options}))

    def text_until(self, end: str, least: int = 0, most: int | None = None) -> str:
        """Any text that lacks `end`, and then `end`."""
        plain, *rest = self._tokenizer.control_pattern.split(end, 1)
        body, anything = f"/(?s:.{{{least},{'' if most is None else most}}})/", "/(?s:.*)/"
        if not rest:
            body = f"({body} & ~({anything} {self.text(end.strip())} {anything}))"
        # One terminal, or the lexer would take the end for more of the text.
        terminal = self.rule(f"{body} {self.text(plain)}", "TEXT")
        return f"{terminal} {self.markup(''.join(rest))}"

"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from numoe.errors import InputError
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 16 << 20

Schema = Mapping[str, Any]  # This is a JSON Schema.

# Spacing is fixed or bounded everywhere, because a small model that has the choice can write spaces for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
OPTIONAL_SPACE = r"(/[ \t\n]{1,16}/)?"

_ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Builds one grammar. Its methods return expressions, and add the rules that those expressions refer to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._name_count = 0
        self._characters = 0

    def grammar(self, start: str) -> str:
        """Returns the finished grammar, which matches the expression `start`."""
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, prefix: str = "rule") -> str:
        """Adds a rule, and returns its name. A prefix in capitals makes the rule a terminal."""
        name = self.declare(prefix)
        self.define(name, body)
        return name

    def declare(self, prefix: str = "rule") -> str:
        """Returns a new name, which expressions may use before `define` gives it a body."""
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def define(self, name: str, body: str) -> None:
        self._characters += len(body)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"The schemas make a grammar of more than {MAX_GRAMMAR_CHARACTERS} characters.")
        self._rules.append(f"{name}: {body}")

    def markup(self, text: str) -> str:
        """Matches the text. Where the text spells a control token, only that token matches."""
        expressions = []
        for index, span in enumerate(self._tokenizer.control_pattern.split(text)):
            is_control = index % 2 == 1
            if is_control:
                expressions.append(f"<[{self._tokenizer.token_of(span)}]>")
            elif span:
                expressions.append(self.text(span))
        return " ".join(expressions)

    def text(self, text: str) -> str:
        """Matches the text, written in ordinary tokens."""
        if not text:
            return ""
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def json(self, schema: Schema, **options: bool) -> str:
        styled_schema = {**schema, "x-guidance": _JSON_STYLE | options}
        return self.rule(f"%json {json.dumps(styled_schema)}")

    def nested(self, grammar: str) -> str:
        """Matches another whole grammar in Lark."""
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def text_until(self, end: str, least: int = 0, most: int | None = None) -> str:
        """Matches from `least` to `most` characters that do not hold `end`, and then `end`."""
        body = _characters(least, most)
        first_control = self._tokenizer.control_pattern.search(end)
        if first_control:
            # No regular expression matches a control token, so the body cannot run past the end.
            plain_length = first_control.start()
        else:
            plain_length = len(end)
            body = self._without(body, end.strip())
        # The body and the plain start of the end are one terminal, or the lexer would take the end for more body.
        terminal = self.rule(f"{body} {self.text(end[:plain_length])}", prefix="TEXT")
        return f"{terminal} {self.markup(end[plain_length:])}"

    def quoted_text(self, quote: str, least: int, most: int | None) -> str:
        """Matches from `least` to `most` characters between two quotes. No ordinary tokens may spell a quote there."""
        if not self._tokenizer.control_pattern.fullmatch(quote):
            return f"{self.markup(quote)} {self.text_until(quote, least, most)}"
        terminal = self.rule(self._without(_characters(least, most), quote), prefix="TEXT")
        return f"{self.markup(quote)} {terminal} {self.markup(quote)}"

    def _without(self, terminal: str, text: str) -> str:
        return f"({terminal} & ~({_ANY_TEXT} {self.text(text)} {_ANY_TEXT}))"


def _characters(least: int, most: int | None) -> str:
    upper_bound = "" if most is None else most
    return f"/(?s:.{{{least},{upper_bound}}})/"

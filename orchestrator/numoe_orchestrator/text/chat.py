"""From a conversation to tokens, through the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from numoe.errors import InputError
from numoe_orchestrator.text.tokenizer import MAX_TEXT_CHARACTERS, Tokenizer

# Unicode sets these aside for a program's own use.
_SHIELDS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Only the template writes control tokens: one that a message spells out stays text."""
        tokenizer = self._tokenizer
        said = "".join(text for message in messages for text in message.values())
        shield = next((character for character in _SHIELDS if character not in said), None)
        if shield is None:
            raise InputError("The messages hold every noncharacter from U+FDD0 to U+FDEF. Remove one.")

        def shielded(text: str) -> str:
            return tokenizer.control_pattern.sub(lambda match: shield.join(match[0]), text)

        text = self._render([{key: shielded(text) for key, text in message.items()} for message in messages])
        return tokenizer.with_bos(tokenizer.encode(text, shield))

    @cached_property
    def _template(self) -> jinja2.Template:
        source = self._tokenizer.vocabulary.chat_template
        if source is None:
            raise InputError("This model has no chat template. Send a prompt instead of messages (-no-cnv).")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
        return environment.from_string(source, helpers)

    def _render(self, messages: list[dict[str, str]]) -> str:
        vocabulary, spelling = self._tokenizer.vocabulary, self._tokenizer.spelling
        tokens = {"bos_token": spelling(vocabulary.bos), "eos_token": spelling(vocabulary.eos)}
        pieces, length = [], 0
        try:
            for piece in self._template.generate(messages=messages, add_generation_prompt=True, **tokens):
                pieces.append(piece)
                if (length := length + len(piece)) > MAX_TEXT_CHARACTERS:
                    raise InputError(f"The conversation has more than {MAX_TEXT_CHARACTERS} characters.")
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"The model's chat template failed: {str(error)[:500]}") from None
        return "".join(pieces)

"""From a conversation to tokens, through the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from numoe.errors import InputError
from numoe_orchestrator.text.formats import format_of
from numoe_orchestrator.text.history import Message, for_template, with_tools_described
from numoe_orchestrator.text.template import Template
from numoe_orchestrator.text.tokenizer import MAX_TEXT_CHARACTERS, Tokenizer

# Unicode sets these aside for a program's own use.
_SHIELDS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        source = tokenizer.vocabulary.chat_template
        self.format = format_of(source or "")
        self._tokenizer, self._template = tokenizer, None if source is None else Template(source)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] = (),
        variables: Mapping[str, Any] = {},
        continues: bool = False,
    ) -> list[int]:
        """Only the template writes control tokens: one that the request spells out stays text."""
        tokenizer, template, form = self._tokenizer, self._template, self.format
        if template is None:
            raise InputError("This model has no chat template. Send a prompt instead of messages (-no-cnv).")
        takes_tools = "tools" in template.source
        if tools and not takes_tools and not form.describes_tools:
            raise InputError("This model's chat template takes no tools. Give the service --chat-template-file.")
        thinks = variables.get("enable_thinking")
        implied = form.variables.get(thinks, {}) if isinstance(thinks, bool) else {}
        given = {**implied, **variables, "messages": messages, **({"tools": tools} if tools else {})}
        said = json.dumps(given, ensure_ascii=False)
        if len(said) > 2 * MAX_TEXT_CHARACTERS:
            raise InputError(f"The conversation has more than {MAX_TEXT_CHARACTERS} characters.")
        shield = next((character for character in _SHIELDS if character not in said), None)
        if shield is None:
            raise InputError("The messages hold every noncharacter from U+FDD0 to U+FDEF. Remove one.")

        given = self._shielded(given, shield)
        start = form.answer_start + given["messages"].pop()["content"] if continues else ""
        given["messages"] = for_template(given["messages"], form, "tool_calls" in template.source)
        if tools and not takes_tools:
            given["messages"] = with_tools_described(given["messages"], given["tools"], form)
        bos, eos = map(tokenizer.spelling, (tokenizer.vocabulary.bos, tokenizer.vocabulary.eos))
        text = template.render({"add_generation_prompt": True, **given, "bos_token": bos, "eos_token": eos})
        return tokenizer.with_bos(tokenizer.encode(text + start, shield))

    def close(self) -> None:
        if self._template:
            self._template.close()

    def _shielded(self, value: Any, shield: str) -> Any:
        if isinstance(value, str):
            return self._tokenizer.control_pattern.sub(lambda match: shield.join(match[0]), value)
        if isinstance(value, Mapping):
            return {self._shielded(key, shield): self._shielded(each, shield) for key, each in value.items()}
        return [self._shielded(each, shield) for each in value] if isinstance(value, list | tuple) else value

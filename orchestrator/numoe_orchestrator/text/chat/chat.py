"""From a conversation to tokens, through the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from numoe.errors import InputError
from numoe_orchestrator.text.chat.history import Message, for_template, with_system_as_user, with_tools_described
from numoe_orchestrator.text.chat.template import Template
from numoe_orchestrator.text.chat.template_trials import check_template, drops_role, text_after_answer
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS, Tokenizer
from numoe_orchestrator.text.tool_calls.formats import THINKING, THOUGHT, format_of

# Unicode sets these aside for a program's own use.
_SHIELDS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_MOST_TRIED_ROLES = 16


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.vocabulary
        source = vocabulary.tool_template if vocabulary.chat_template is None else vocabulary.chat_template
        self.tokenizer = tokenizer
        self.format = format_of(vocabulary.tool_template or source or "")
        self.stop_tokens = vocabulary.stop_tokens
        self.can_reason = (
            self.format.has_channels or THINKING in (source or "") or tokenizer.token_of(THOUGHT) is not None
        )
        self._template = None if source is None else Template(source)
        self._tool_template = Template(vocabulary.tool_template) if vocabulary.tool_template else self._template
        self._shows_role = lru_cache(_MOST_TRIED_ROLES)(self._try_role)

    def try_templates(self, variables: Mapping[str, Any]) -> None:
        """Refuses a template that cannot answer any chat. Also learns which token ends an assistant's turn."""
        for template in filter(None, dict.fromkeys((self._template, self._tool_template))):
            check_template(partial(self._render, template, variables), template.source)
        if self._template and not self.format.has_channels:
            after = text_after_answer(partial(self._render, self._template, variables))
            if end := self.tokenizer.control_pattern.match(after):
                self.stop_tokens |= self.tokenizer.controls_in(end[0])

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] = (),
        variables: Mapping[str, Any] = {},
        continues: bool = False,
    ) -> list[int]:
        """Only the template writes control tokens: one that the request spells out stays text."""
        tokenizer, form = self.tokenizer, self.format
        has_tools = tools or any(message.get("tool_calls") for message in messages)
        template = self._tool_template if has_tools else self._template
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
        text = self._render(template, given, self._with_shown_roles(template, given["messages"]))
        return tokenizer.with_bos(tokenizer.encode(text + start, shield))

    def close(self) -> None:
        for template in filter(None, (self._template, self._tool_template)):
            template.close()

    def _render(self, template: Template, variables: Mapping[str, Any], messages: Sequence[Message]) -> str:
        bos, eos = map(self.tokenizer.spelling, (self.tokenizer.vocabulary.bos, self.tokenizer.vocabulary.eos))
        fixed = {"messages": messages, "bos_token": bos, "eos_token": eos}
        return template.render({"add_generation_prompt": True, **variables, **fixed})

    def _try_role(self, template: Template, role: str) -> bool:
        return not drops_role(partial(self._render, template, {}), role)

    def _with_shown_roles(self, template: Template, messages: list[Message]) -> list[Message]:
        """A template may pass over a role that it does not know, without a word."""
        roles = {message["role"] for message in messages} - {"user", "assistant"}
        if len(roles) > _MOST_TRIED_ROLES:
            raise InputError(f"The messages have more than {_MOST_TRIED_ROLES} roles beside user and assistant.")
        dropped = sorted(role for role in roles if not self._shows_role(template, role))
        if others := [role for role in dropped if role != "system"]:
            raise InputError(
                f"This model's chat template leaves out messages of the role {others[0]!r:.60}. "
                "Give the service --chat-template-file."
            )
        return with_system_as_user(messages) if dropped else messages

    def _shielded(self, value: Any, shield: str) -> Any:
        if isinstance(value, str):
            return self.tokenizer.control_pattern.sub(lambda match: shield.join(match[0]), value)
        if isinstance(value, Mapping):
            return {self._shielded(key, shield): self._shielded(each, shield) for key, each in value.items()}
        return [self._shielded(each, shield) for each in value] if isinstance(value, list | tuple) else value

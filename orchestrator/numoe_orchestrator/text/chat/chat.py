"""Turns a conversation into tokens, through the model's chat template.

Only the template may write control tokens. Where a request spells one out, a shield character goes between its
letters before rendering. The tokenizer then sees no control token there, and drops the shields.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from numoe.errors import InputError
from numoe_orchestrator.text.chat import images
from numoe_orchestrator.text.chat.history import ChatMessage, for_template, with_tools_described
from numoe_orchestrator.text.chat.prefill import Prefill, read_prefill, with_prefill
from numoe_orchestrator.text.chat.repairs import repairs_of, without_roles
from numoe_orchestrator.text.chat.template import Template, TemplateRefusal
from numoe_orchestrator.text.chat.template_trials import check_template, drops_role, text_after_answer
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS, Tokenizer
from numoe_orchestrator.text.tool_calls.formats import MISTRAL_THINK_TAGS, format_of

# Unicode sets these noncharacters aside for a program's own use.
_SHIELDS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_MAX_OTHER_ROLES = 16  # Each role beside user and assistant costs a trial of the template.

_Rendered = tuple[str, list[int]]  # This is a text, and the numbers of the images in it.


class ChatPrompt(NamedTuple):
    tokens: list[int]
    image_order: list[int]  # These are the numbers of the images, in the order in which the prompt has them.


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.vocabulary
        source = vocabulary.chat_template
        if source is None:
            source = vocabulary.tool_template

        self.tokenizer = tokenizer
        self.format = format_of(vocabulary.tool_template or source or "")
        self.stop_tokens = vocabulary.stop_tokens
        if tokenizer.token_of(MISTRAL_THINK_TAGS.start) is not None or MISTRAL_THINK_TAGS.start in (source or ""):
            self.format = replace(self.format, reasoning_tags=MISTRAL_THINK_TAGS)
        tags = self.format.reasoning_tags
        has_think_tags = tags.start in (source or "") or tokenizer.token_of(tags.end) is not None
        self.can_reason = self.format.has_channels or has_think_tags

        self._template = None if source is None else Template(source)
        self._tool_template = Template(vocabulary.tool_template) if vocabulary.tool_template else self._template
        self._drops_role = lru_cache(_MAX_OTHER_ROLES)(self._try_role)

    def try_templates(self, variables: Mapping[str, Any]) -> None:
        """Refuses a template that cannot serve any chat. It also learns which token ends an assistant's turn."""
        for template in self._templates():
            check_template(partial(self._render, template, variables), template.source)
        if self._template is None or self.format.has_channels:
            return
        after_answer = text_after_answer(partial(self._render, self._template, variables))
        turn_end = self.tokenizer.control_pattern.match(after_answer)
        if turn_end:
            self.stop_tokens |= self.tokenizer.controls_in(turn_end[0])

    def encode(
        self,
        messages: Sequence[ChatMessage],
        tools: Sequence[Any] = (),
        variables: Mapping[str, Any] = {},
        continues: bool = False,
        spelling: images.ImageSpelling | None = None,
    ) -> ChatPrompt:
        """With `continues`, the last message is the start of the assistant's reply.

        With `spelling`, the messages' contents have marks for their images.
        """
        if spelling:
            messages = [_with_marks_only_in_content(message) for message in messages]
            tools = _with_texts_changed(tools, images.without_marks)
        template = self._template_for(messages, tools)
        needs_tools_described = bool(tools) and "tools" not in template.source
        if needs_tools_described and not self.format.describes_tools:
            raise InputError("This model's chat template takes no tools. Give the service --chat-template-file.")

        inputs = self._template_inputs(messages, tools, variables)
        shield = _choose_shield(inputs)
        shielded = partial(self.tokenizer.shielded, shield=shield)
        inputs = _with_texts_changed(inputs, shielded)

        history = inputs["messages"]
        prefill = Prefill("", "", begun=None)
        if continues:
            history.pop()
            prefill = read_prefill(messages[-1]["content"], messages[-1].get("reasoning_content", ""), self.format)
            prefill = Prefill(shielded(prefill.reasoning), shielded(prefill.text), prefill.begun)
        history = for_template(history, self.format, template_shows_calls="tool_calls" in template.source)
        if needs_tools_described:
            history = with_tools_described(history, inputs["tools"], self.format)
        history = self._with_shown_roles(template, history)

        text, order = self._render_or_repair(partial(self._render_with_images, template, inputs, spelling), history)
        prompt = with_prefill(text, prefill, self.format)
        return ChatPrompt(self.tokenizer.with_bos(self.tokenizer.encode(prompt, shield)), order)

    def close(self) -> None:
        for template in self._templates():
            template.close()

    def _templates(self) -> list[Template]:
        templates = []
        for template in (self._template, self._tool_template):
            if template is not None and template not in templates:
                templates.append(template)
        return templates

    def _template_for(self, messages: Sequence[ChatMessage], tools: Sequence[Any]) -> Template:
        uses_tools = tools or any(message.get("tool_calls") for message in messages)
        template = self._tool_template if uses_tools else self._template
        if template is None:
            raise InputError("This model has no chat template. Send a prompt instead of messages (-no-cnv).")
        return template

    def _template_inputs(
        self, messages: Sequence[ChatMessage], tools: Sequence[Any], variables: Mapping[str, Any]
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        enable_thinking = variables.get("enable_thinking")
        if isinstance(enable_thinking, bool):
            inputs.update(self.format.thinking_variables.get(enable_thinking, {}))
        inputs.update(variables)
        inputs["messages"] = messages
        if tools:
            inputs["tools"] = tools
        return inputs

    def _render(self, template: Template, variables: Mapping[str, Any], messages: Sequence[ChatMessage]) -> str:
        vocabulary = self.tokenizer.vocabulary
        return template.render(
            {
                "add_generation_prompt": True,
                **variables,
                "messages": messages,
                "bos_token": self.tokenizer.spelling(vocabulary.bos),
                "eos_token": self.tokenizer.spelling(vocabulary.eos),
            }
        )

    def _render_with_images(
        self,
        template: Template,
        variables: Mapping[str, Any],
        spelling: images.ImageSpelling | None,
        messages: list[ChatMessage],
    ) -> _Rendered:
        if spelling is None:
            return self._render(template, variables, messages), []
        order = images.order_in(messages)
        # `around` has the texts between the images. A template that knows no images gets them spelled out instead.
        around: list[str] = []
        with suppress(InputError):
            around = self._render(template, variables, images.as_parts(messages)).split(spelling.token)
        if len(around) != len(order) + 1:
            around = self._render(template, variables, images.spelled_out(messages, spelling)).split(spelling.token)
        if len(around) != len(order) + 1:
            raise InputError("The chat template leaves out or repeats a message that has an image.")
        texts = [spelling.texts[number] for number in order]
        return "".join(text + image for text, image in zip(around, [*texts, ""], strict=True)), order

    def _render_or_repair(
        self, render: Callable[[list[ChatMessage]], _Rendered], messages: list[ChatMessage]
    ) -> _Rendered:
        try:
            return render(messages)
        except TemplateRefusal:
            tried = [messages]
            for repaired in repairs_of(messages, self.format):
                if repaired not in tried:
                    tried.append(repaired)
                    with suppress(TemplateRefusal):
                        return render(repaired)
            raise

    def _try_role(self, template: Template, role: str) -> bool:
        return drops_role(partial(self._render, template, {}), role)

    def _with_shown_roles(self, template: Template, messages: list[ChatMessage]) -> list[ChatMessage]:
        """A template may silently skip a role that it does not know."""
        roles = {message["role"] for message in messages} - {"user", "assistant"}
        if len(roles) > _MAX_OTHER_ROLES:
            raise InputError(f"The messages have more than {_MAX_OTHER_ROLES} roles beside user and assistant.")
        dropped = {role for role in roles if self._drops_role(template, role)}
        return without_roles(messages, dropped, self.format) if dropped else messages


def _with_texts_changed(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value, in which every text and every key has been changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(key): _with_texts_changed(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts_changed(item, change) for item in value]
    return value


def _with_marks_only_in_content(message: ChatMessage) -> ChatMessage:
    """A role, a name or a call may later be written into the content, where a mark would count as an image."""
    return {**_with_texts_changed(message, images.without_marks), "content": message["content"]}


def _choose_shield(inputs: Mapping[str, Any]) -> str:
    """Returns a character that the inputs do not hold. It also refuses inputs that are far too long for a prompt."""
    text = json.dumps(inputs, ensure_ascii=False)
    if len(text) > 2 * MAX_TEXT_CHARACTERS:
        raise InputError(f"The conversation has more than {MAX_TEXT_CHARACTERS} characters.")
    for character in _SHIELDS:
        if character not in text:
            return character
    raise InputError("The messages hold every noncharacter from U+FDD0 to U+FDEF. Remove one.")

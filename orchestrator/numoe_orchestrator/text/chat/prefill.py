"""A last message of the assistant's, from which the model is to go on."""

from typing import NamedTuple

from numoe_orchestrator.text.tool_calls.formats import Format
from numoe_orchestrator.text.tool_calls.splitter import Begun


class Prefill(NamedTuple):
    reasoning: str
    text: str
    begun: Begun  # The model goes on in this part.


def read_prefill(content: str, reasoning: str, call_format: Format) -> Prefill:
    """A client gives the reasoning either apart from the content, or at its start between the model's tags."""
    tags = call_format.reasoning_tags
    if content.lstrip().startswith(tags.start):
        reasoning, end_tag, text = content.lstrip().removeprefix(tags.start).partition(tags.end)
        if not end_tag:
            return Prefill(reasoning.lstrip("\n"), "", "reasoning")
        return Prefill(reasoning.strip("\n"), text.lstrip("\n"), "text")
    if content:
        return Prefill(reasoning, content, "text")
    return Prefill(reasoning, "", "reasoning" if reasoning else None)


def with_prefill(prompt: str, prefill: Prefill, call_format: Format) -> str:
    """`prompt` ends where the assistant's turn starts. The template may have opened the reasoning there."""
    tags = call_format.reasoning_tags
    line_end = "" if call_format.has_channels else "\n"
    is_open = prompt.rstrip().endswith(tags.start)
    if not is_open and (prefill.reasoning or prefill.begun == "reasoning"):
        prompt += tags.start + line_end
        is_open = True
    prompt += prefill.reasoning
    if prefill.begun != "text":
        return prompt
    if is_open:
        prompt += line_end + tags.end + 2 * line_end
    return prompt + call_format.answer_start + prefill.text

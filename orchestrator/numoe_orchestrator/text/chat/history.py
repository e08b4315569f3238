"""Puts a conversation's earlier turns into the shape that a family's templates need."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import groupby, zip_longest
from typing import Any

from numoe_orchestrator.text.tool_calls.calls import Call, calls_in
from numoe_orchestrator.text.tool_calls.formats import Format
from numoe_orchestrator.text.tool_calls.values import as_json

ChatMessage = Mapping[str, Any]  # Templates take messages in the shape that OpenAI's API has.


def for_template(messages: Sequence[ChatMessage], call_format: Format, template_shows_calls: bool) -> list[ChatMessage]:
    messages = _with_results_in_order(messages)
    if call_format.between is None:
        messages = _with_one_call_a_turn(messages)
    if call_format.ends_turn_at_text and template_shows_calls:
        messages = _with_turn_kept_open(messages)

    adapted: list[ChatMessage] = []
    earlier_calls = 0
    new_ids: dict[str, str] = {}  # The key is the id that the client gave.
    for original in messages:
        message = dict(original)
        calls = calls_in(original.get("tool_calls"))

        if adapted and call_format.has_one_system and message["role"] == "system":
            message["role"] = "user"

        if calls and call_format.call_id:
            message["tool_calls"] = []
            for index, (call, entry) in enumerate(zip(calls, original["tool_calls"], strict=True)):
                new_id = call_format.call_id(call.name, earlier_calls + index)
                new_ids[entry.get("id", "")] = new_id
                message["tool_calls"].append({**entry, "id": new_id})
        answered_id = message.get("tool_call_id", "")
        if message["role"] == "tool" and answered_id in new_ids:
            message["tool_call_id"] = new_ids[answered_id]

        if calls and (call_format.writes_own_calls or not template_shows_calls):
            del message["tool_calls"]
            message["content"] += call_format.write(calls, earlier_calls)

        adapted.append(_with_thinking(message) if call_format.has_channels else message)
        earlier_calls += len(calls)
    return adapted


def with_tools_described(
    messages: Sequence[ChatMessage], tools: Sequence[Any], call_format: Format
) -> list[ChatMessage]:
    """Describes the tools in the system message, for a template that has no place for them."""
    lines = ["## Tools", "These tools are on offer:"]
    for tool in tools:
        function = tool["function"]
        lines.append(f"\n### {function['name']}")
        lines.append(f"Description: {function['description']}")
        lines.append(f"\nParameters: {as_json(function['parameters'])}")
    lines.append("\nTo call one or more, write exactly this form, with the arguments as JSON:")
    lines.append(call_format.write([Call("first_tool", {"key": "value"}), Call("second_tool", {})]))

    # Some templates keep only the last system message, so all of them become one.
    paragraphs = [message["content"] for message in messages if message["role"] == "system"]
    paragraphs.append("\n".join(lines))
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(paragraphs)}, *others]


def _is_result(message: ChatMessage) -> bool:
    return bool(message["role"] == "tool")


def _with_results_in_order(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Most templates show no ids, so the model takes a result to belong to the call in the same position."""
    ordered: list[ChatMessage] = []
    latest_calls: Sequence[Any] = ()
    for are_results, group in groupby(messages, _is_result):
        if are_results:
            ordered.extend(_in_order_of_calls(latest_calls, list(group)))
        else:
            ordered.extend(group)
            latest_calls = ordered[-1].get("tool_calls", ())
    return ordered


def _in_order_of_calls(calls: Sequence[Any], results: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Results that name none of the calls fill the positions that are left, in their own order."""
    open_positions: dict[str, deque[int]] = defaultdict(deque)  # Several calls may have the same id.
    for position, call in enumerate(calls):
        open_positions[call.get("id", "")].append(position)

    result_at: dict[int, ChatMessage] = {}
    unmatched: deque[ChatMessage] = deque()
    for result in results:
        positions = open_positions[result.get("tool_call_id", "")]
        if positions:
            result_at[positions.popleft()] = result
        else:
            unmatched.append(result)

    ordered = []
    for position in range(max(result_at, default=-1) + 1):
        if position in result_at:
            ordered.append(result_at[position])
        elif unmatched:
            ordered.append(unmatched.popleft())
        else:
            ordered.append({"role": "tool", "content": "(no result)", "tool_call_id": calls[position].get("id", "")})
    ordered.extend(unmatched)
    return ordered


def _with_one_call_a_turn(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Turns a turn of several calls into several turns, each followed by its result."""
    turns: list[tuple[ChatMessage, list[ChatMessage]]] = []  # Each message has the results of its calls beside it.
    for message in messages:
        if _is_result(message) and turns and turns[-1][0].get("tool_calls"):
            turns[-1][1].append(message)
        else:
            turns.append((message, []))

    separated: list[ChatMessage] = []
    for message, results in turns:
        calls = message.get("tool_calls")
        if not calls:
            separated.append(message)
            continue
        for index, (call, result) in enumerate(zip_longest(calls, results)):
            if index == 0:
                separated.append({**message, "tool_calls": [call]})
            elif call:
                separated.append({"role": "assistant", "content": "", "tool_calls": [call]})
            if result:
                separated.append(result)
    return separated


def _with_turn_kept_open(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Since the user last spoke, text beside calls becomes reasoning, so that the model goes on after the results."""
    changed = list(messages)
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message["role"] == "user":
            break
        if message.get("tool_calls") and message["content"]:
            paragraphs = filter(None, [message.get("reasoning_content"), message["content"]])
            changed[index] = {**message, "reasoning_content": "\n\n".join(paragraphs), "content": ""}
    return changed


def _with_thinking(message: ChatMessage) -> ChatMessage:
    """gpt-oss's template calls reasoning `thinking`. Beside a call it takes either that or text, but not both."""
    reasoning = message.get("reasoning_content")
    if not reasoning:
        return message
    if message.get("tool_calls") and message["content"]:
        return {**message, "thinking": f"{reasoning}\n\n{message['content']}", "content": ""}
    return {**message, "thinking": reasoning}

"""Puts a conversation's earlier turns into the shape that a family's templates need."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from numoe_orchestrator.text.calls import Call, as_json, calls_in
from numoe_orchestrator.text.formats import Format

Message = Mapping[str, Any]  # as templates take them, which is as OpenAI's API does


def for_template(messages: Sequence[Message], form: Format, takes_calls: bool) -> list[Message]:
    if form.between is None:
        messages = list(_one_call_a_turn(messages))
    adapted: list[Message] = []
    count, ids = 0, dict[str, str]()
    for given in messages:
        message, calls = dict(given), calls_in(given.get("tool_calls"))
        if adapted and form.has_one_system and message["role"] == "system":
            message["role"] = "user"
        if calls and form.call_id:
            renamed = [form.call_id(call.name, index) for index, call in enumerate(calls, count)]
            pairs = list(zip(message["tool_calls"], renamed, strict=True))
            ids |= {call.get("id", ""): id for call, id in pairs}
            message["tool_calls"] = [{**call, "id": id} for call, id in pairs]
        if message["role"] == "tool" and (id := message.get("tool_call_id", "")) in ids:
            message["tool_call_id"] = ids[id]
        if calls and (form.writes_own_calls or not takes_calls):
            del message["tool_calls"]
            message["content"] += form.write(calls, count)
        adapted.append(_with_thinking(message) if form.has_channels else message)
        count += len(calls)
    return adapted


def with_tools_described(messages: Sequence[Message], tools: Sequence[Any], form: Format) -> list[Message]:
    """For a template that has no place for them."""
    lines = ["## Tools", "These tools are on offer:"]
    for tool in (each["function"] for each in tools):
        lines += [
            f"\n### {tool['name']}",
            f"Description: {tool['description']}",
            f"\nParameters: {as_json(tool['parameters'])}",
        ]
    example = form.write([Call("first_tool", {"key": "value"}), Call("second_tool", {})])
    text = "\n".join([*lines, "\nTo call one or more, write exactly this form, with the arguments as JSON:", example])
    # Some templates keep only the last system message.
    system = [message["content"] for message in messages if message["role"] == "system"]
    return [
        {"role": "system", "content": "\n\n".join([*system, text])},
        *(m for m in messages if m["role"] != "system"),
    ]


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """A turn of several calls becomes several turns, each followed by its result."""
    waiting: list[Any] = []
    results: list[Message] = []
    for message in [*messages, None]:
        if waiting and message and message["role"] == "tool":
            results.append(message)
            continue
        places = {call.get("id"): index for index, call in enumerate(waiting)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(places)))
        for index, (call, result) in enumerate(zip_longest(waiting, results)):
            if index and call:
                yield {"role": "assistant", "content": "", "tool_calls": [call]}
            if result:
                yield result
        waiting, results = list(message.get("tool_calls", ())) if message else [], []
        if message:
            yield {**message, "tool_calls": waiting[:1]} if waiting else message


def _with_thinking(message: Message) -> Message:
    """gpt-oss's template has its own name for reasoning, and takes only that or text beside a call."""
    if not (thinking := message.get("reasoning_content")):
        return message
    if message.get("tool_calls") and message["content"]:
        return {**message, "thinking": f"{thinking}\n\n{message['content']}", "content": ""}
    return {**message, "thinking": thinking}

"""Puts a conversation's earlier turns into the shape that a family's templates need."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, zip_longest
from typing import Any

from numoe_orchestrator.text.tool_calls.calls import Call, calls_in
from numoe_orchestrator.text.tool_calls.formats import Format
from numoe_orchestrator.text.tool_calls.values import as_json

Message = Mapping[str, Any]  # as templates take them, which is as OpenAI's API does


def for_template(messages: Sequence[Message], form: Format, takes_calls: bool) -> list[Message]:
    messages = list(_results_in_order(messages))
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


def with_system_as_user(messages: Sequence[Message]) -> list[Message]:
    """For a template that has no system role. Such a message becomes the start of the user's next one."""
    changed: list[Message] = []
    follows_system = False
    for message in messages:
        if follows_system and message["role"] in ("system", "user"):
            changed[-1] = {"role": "user", "content": f"{changed[-1]['content']}\n\n{message['content']}"}
        else:
            changed.append({**message, "role": "user"} if message["role"] == "system" else message)
        follows_system = message["role"] == "system"
    return changed


def _results_in_order(messages: Sequence[Message]) -> Iterator[Message]:
    """Most templates show no ids, so the model takes a result to be that of the call in the same place."""
    calls: list[Any] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result:
            yield from _matched(calls, run)
            calls = []
        else:
            yield from run
            calls = list(run[-1].get("tool_calls", ()))


def _matched(calls: Sequence[Any], results: Sequence[Message]) -> list[Message]:
    """Results that name none of the calls fill the places that are left, in their own order."""
    open_places: dict[str, list[int]] = {}
    for place, call in reversed(list(enumerate(calls))):
        open_places.setdefault(call.get("id", ""), []).append(place)
    placed: dict[int, Message] = {}
    unnamed = []
    for result in results:
        if places := open_places.get(result.get("tool_call_id", "")):
            placed[places.pop()] = result
        else:
            unnamed.append(result)
    unnamed.reverse()
    ordered = []
    for place in range(max(placed, default=-1) + 1):
        missing = {"role": "tool", "content": "(no result)", "tool_call_id": calls[place].get("id", "")}
        ordered.append(placed.get(place) or (unnamed.pop() if unnamed else missing))
    return [*ordered, *reversed(unnamed)]


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """A turn of several calls becomes several turns, each followed by its result."""
    waiting: list[Any] = []
    results: list[Message] = []
    for message in [*messages, None]:
        if waiting and message and message["role"] == "tool":
            results.append(message)
            continue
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

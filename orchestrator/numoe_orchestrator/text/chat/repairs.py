"""Rewrites a conversation that a template refuses or would not show. A client cannot change its own history."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from numoe_orchestrator.text.chat.history import ChatMessage
from numoe_orchestrator.text.tool_calls.calls import calls_in
from numoe_orchestrator.text.tool_calls.formats import Format

_NO_QUESTION = {"role": "user", "content": "(no message)"}
_NO_REPLY = {"role": "assistant", "content": "(no reply)"}
_USUAL_ROLES = ("system", "user", "assistant", "tool")


def repairs_of(messages: Sequence[ChatMessage], call_format: Format) -> Iterator[list[ChatMessage]]:
    """Yields versions of a conversation that ever stricter templates take, each further from the original."""
    unusual_roles = {message["role"] for message in messages}.difference(_USUAL_ROLES)
    for roles in ((), ("system",), ("tool",), ("system", "tool")):
        yield _in_strict_order(without_roles(messages, unusual_roles.union(roles), call_format))


def without_roles(messages: Sequence[ChatMessage], roles: Collection[str], call_format: Format) -> list[ChatMessage]:
    """Has the user say what those roles said, at the start of the user's next message if that follows at once."""
    changed: list[ChatMessage] = []
    earlier_calls = 0
    for is_replaced, group in groupby(messages, lambda message: message["role"] in (*roles, "user")):
        neighbours = list(group)
        if is_replaced and any(message["role"] in roles for message in neighbours):
            changed.append(_as_one_user_message(neighbours))
            continue
        for message in neighbours:
            calls = calls_in(message.get("tool_calls")) if "tool" in roles else []
            if calls:
                written = call_format.write(calls, earlier_calls)
                changed.append({"role": message["role"], "content": message["content"] + written})
            else:
                changed.append(message)
            earlier_calls += len(calls)
    return changed


def _as_one_user_message(messages: Sequence[ChatMessage]) -> ChatMessage:
    paragraphs = []
    for message in messages:
        role = message["role"]
        if role in ("system", "user"):
            paragraphs.append(message["content"])
        elif role == "tool":
            paragraphs.append(f"Result of {message.get('name', 'the tool')}: {message['content']}")
        else:
            paragraphs.append(f"{role}: {message['content']}")
    return {"role": "user", "content": "\n\n".join(paragraphs)}


def _in_strict_order(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """The user speaks first and last, the two sides take turns, and only a call is followed by results."""
    ordered: list[ChatMessage] = []
    for role, group in groupby(_with_strays_as_user(messages), lambda message: message["role"]):
        previous_role = ordered[-1]["role"] if ordered else "system"
        if role == "assistant" and previous_role == "system":
            ordered.append(_NO_QUESTION)
        if role == "user" and previous_role == "tool":
            ordered.append(_NO_REPLY)
        if role == "user" and ordered and ordered[-1].get("tool_calls"):
            ordered += [*_missing_results(ordered[-1]), _NO_REPLY]
        neighbours = list(group)
        ordered += neighbours if role == "tool" else [_merged(neighbours)]

    if ordered and ordered[-1].get("tool_calls"):
        ordered += _missing_results(ordered[-1])
    elif not ordered or ordered[-1]["role"] in ("system", "assistant"):
        ordered.append(_NO_QUESTION)
    return ordered


def _with_strays_as_user(messages: Sequence[ChatMessage]) -> Iterator[ChatMessage]:
    """A stray is a system message after the start, or a result that follows no call."""
    is_at_start = True
    awaits_results = False
    for message in messages:
        role = message["role"]
        is_stray = (role == "system" and not is_at_start) or (role == "tool" and not awaits_results)
        yield _as_one_user_message([message]) if is_stray else message
        is_at_start = is_at_start and role == "system"
        if role != "tool":
            awaits_results = bool(message.get("tool_calls"))


def _missing_results(message: ChatMessage) -> list[ChatMessage]:
    return [
        {"role": "tool", "content": "(no result)", "tool_call_id": call.get("id", ""), "name": call["function"]["name"]}
        for call in message["tool_calls"]
    ]


def _merged(messages: Sequence[ChatMessage]) -> ChatMessage:
    merged = dict(messages[-1])
    merged["content"] = "\n\n".join(message["content"] for message in messages if message["content"])
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if calls:
        merged["tool_calls"] = calls
    if not calls and not merged["content"]:
        return _NO_REPLY if merged["role"] == "assistant" else {**_NO_QUESTION, "role": merged["role"]}
    return merged

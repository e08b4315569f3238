"""Learns what a chat template does by rendering small conversations with it."""

from collections.abc import Callable, Sequence

from numoe.errors import InputError
from numoe_orchestrator.text.chat.history import ChatMessage

Render = Callable[[Sequence[ChatMessage]], str]

_MARK = "zqxjmark"  # No template has this word of its own.
_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": {}}}
_ADVICE = "Give a Jinja template that works with --chat-template-file."


def check_template(render: Render, source: str) -> None:
    """Refuses a template that does not show a user's message. A few templates insist on a system message first."""
    question = {"role": "user", "content": _MARK}
    try:
        text = render([question])
    except InputError as error:
        try:
            text = render([{"role": "system", "content": "Be brief."}, question])
        except InputError:
            raise InputError(f"{str(error).rstrip('.')}. {_ADVICE}") from None
    if _MARK not in text:
        raise InputError(f"The chat template leaves out the conversation. It begins {source[:60]!r}. {_ADVICE}")


def drops_role(render: Render, role: str) -> bool:
    """Says whether the template silently leaves out messages of the role.

    A template that fails on the role does not count, since a request will get that error.
    """
    conversation: list[ChatMessage]
    if role == "tool":
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        result = {"role": "tool", "content": _MARK, "tool_call_id": _CALL["id"], "name": "look"}
        conversation = [_QUESTION, call, result]
    else:
        conversation = [{"role": role, "content": _MARK}, _QUESTION]
    try:
        return _MARK not in render(conversation)
    except InputError:
        return False


def text_after_answer(render: Render) -> str:
    """Returns what the template writes after an assistant's words, without any space at its start."""
    answer = {"role": "assistant", "content": _MARK}
    try:
        text = render([_QUESTION, answer, _QUESTION])
    except InputError:
        return ""
    _, _, after = text.partition(_MARK)
    return after.lstrip()

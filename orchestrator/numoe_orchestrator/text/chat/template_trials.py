"""Learns what a chat template does by rendering small conversations with it."""

from collections.abc import Callable, Sequence

from numoe.errors import InputError
from numoe_orchestrator.text.chat.history import Message

Render = Callable[[Sequence[Message]], str]

_MARK = "zqxjmark"  # No template has this word of its own.
_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": {}}}
_ADVICE = "Give a Jinja template that works with --chat-template-file."


def check_template(render: Render, source: str) -> None:
    """It must show a user's message. A few templates insist on a system message before that."""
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
    """A template that fails on the role does not drop it, since the request will hear of that."""
    message = {"role": role, "content": _MARK}
    conversation: list[Message]
    if role == "tool":
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        conversation = [_QUESTION, call, {**message, "tool_call_id": _CALL["id"], "name": "look"}]
    else:
        conversation = [message, _QUESTION]
    try:
        return _MARK not in render(conversation)
    except InputError:
        return False


def text_after_answer(render: Render) -> str:
    """What follows an assistant's words, without the space before it."""
    try:
        return render([_QUESTION, {"role": "assistant", "content": _MARK}, _QUESTION]).partition(_MARK)[2].lstrip()
    except InputError:
        return ""

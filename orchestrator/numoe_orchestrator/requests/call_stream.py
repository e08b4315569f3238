"""Turns a reply's tool calls into the entries of its pieces: whole, or as their arguments are written."""

import secrets
from typing import Any, NamedTuple

from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.text.tool_calls.calls import Call
from numoe_orchestrator.text.tool_calls.values import as_json


class _OpenJson(NamedTuple):
    certain: str  # More of the value can only add to this text.
    ending: str  # This would make valid JSON of it.


class CallStream:
    def __init__(self, allows_one_call: bool) -> None:
        self.begun_count = 0
        self._allows_one_call = allows_one_call
        self._sent: _OpenJson | None = None  # This is what has been sent of the open call's arguments.
        # The splitter reports a list of calls only at the list's end. This many of its calls have been sent already.
        self._finished_early = 0

    @property
    def has_all_calls(self) -> bool:
        return self._allows_one_call and self.begun_count > 0 and self._sent is None

    def add_whole(self, call: Call, piece: pb.GenerateReply) -> None:
        if self._finished_early:
            self._finished_early -= 1
        else:
            self._finish(call, piece)

    def add_so_far(self, calls: list[Call], piece: pb.GenerateReply) -> None:
        """The last of the calls is still being written."""
        unfinished = calls[self._finished_early :]
        for call in unfinished[:-1]:
            self._finish(call, piece)
            self._finished_early += 1
        if not unfinished or self.has_all_calls:
            return
        so_far = _open_json(unfinished[-1].arguments)
        sent = self._sent.certain if self._sent else ""
        if so_far.certain.startswith(sent):
            self._send(unfinished[-1], so_far.certain.removeprefix(sent), piece)
            self._sent = so_far

    def abandon(self) -> bool:
        """Gives up on calls that turn out to be cut off or broken. Returns whether any of them has been sent."""
        has_sent = self._sent is not None or self._finished_early > 0
        self._sent = None
        self._finished_early = 0
        return has_sent

    def _finish(self, call: Call, piece: pb.GenerateReply) -> None:
        if self.has_all_calls:
            return
        whole = as_json(call.arguments)
        if self._sent is None or whole.startswith(self._sent.certain):
            rest = whole.removeprefix(self._sent.certain if self._sent else "")
        else:
            # The model has given a key twice. Every key is then sent again, since readers of JSON keep the last.
            rest = f"{self._sent.ending.removesuffix('}')}, {whole.removeprefix('{')}"
        self._send(call, rest, piece)
        self._sent = None

    def _send(self, call: Call, text: str, piece: pb.GenerateReply) -> None:
        if self._sent is None:
            self.begun_count += 1
            piece.tool_calls.add(id=f"call_{secrets.token_hex(12)}", name=call.name, arguments=text)
        elif piece.tool_calls:
            piece.tool_calls[-1].arguments += text
        elif text:
            piece.tool_calls.add(arguments=text)


def _open_json(value: Any) -> _OpenJson:
    """Only a value's last item can still change. A number waits, since an exponent may follow it."""
    if isinstance(value, str):
        return _OpenJson(as_json(value).removesuffix('"'), '"')
    if not isinstance(value, dict | list):
        return _OpenJson("", "null")
    whole = as_json(value)
    if not value:
        return _OpenJson(whole[:-1], whole[-1])
    last = next(reversed(value.values())) if isinstance(value, dict) else value[-1]
    inner = _open_json(last)
    return _OpenJson(whole[:-1].removesuffix(as_json(last)) + inner.certain, inner.ending + whole[-1])

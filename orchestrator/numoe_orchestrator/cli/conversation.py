"""What `numoe run` says to the model, and prints of its replies."""

import logging
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, cast

from numoe.client import Client
from numoe.errors import InputError
from numoe.v1.inference_pb2 import GenerateReply
from numoe_orchestrator.cli.display import printable
from numoe_orchestrator.cli.main import Interrupted
from numoe_orchestrator.requests.output import joined

_HELP = """/clear forgets the chat, /regen answers again, and /exit or Ctrl-D ends it.
Ctrl-C stops a reply, and a line that ends in \\ goes on."""

log = logging.getLogger(__name__)


def _faint(text: str) -> str:
    return f"\x1b[2m{text}\x1b[0m" if text and sys.stdout.isatty() else text


class Conversation:
    """Without `is_chat`, each text is continued by itself."""

    def __init__(self, client: Client, args: Namespace, is_chat: bool) -> None:
        self._client, self._args, self._is_chat = client, args, is_chat
        self._system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
        self._turns: list[dict[str, str]] = []

    def ask(self, text: str) -> GenerateReply:
        """A reply that is interrupted stays in the conversation, as far as it got."""
        turns, pieces = self._fitted([*self._turns, {"role": "user", "content": text}]), []
        question: dict[str, Any] = {"messages": self._system + turns} if self._is_chat else {"prompt": text}
        try:
            with closing(cast(Any, self._client.stream(**question, ignore_eos=self._args.ignore_eos))) as stream:
                for piece in stream:
                    pieces.append(piece)
                    if not self._args.json:
                        self._show(pieces)
        finally:
            if pieces:
                self._turns = [*turns, {"role": "assistant", "content": joined(pieces).text}]
        return joined(pieces)

    def chat(self) -> GenerateReply | None:
        """Returns the last reply."""
        sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
        if is_typed := sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  It gives input() line editing and history.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            log.info("Type a message. %s", _HELP)
        reply = None
        for text in _messages(is_typed):
            try:
                reply = self._obey(text, is_typed) or reply
            except InputError as error:
                log.error("%s", error)
            except KeyboardInterrupt as interruption:
                if isinstance(interruption, Interrupted):
                    raise
                print()
        return reply

    def _obey(self, text: str, is_typed: bool) -> GenerateReply | None:
        match text.lower():
            case "/clear":
                self._turns = []
            case "/regen" if self._turns:
                *self._turns, question, _ = self._turns
                return self._obey(question["content"], is_typed)
            case "/help" | "/regen":
                log.info("%s", _HELP)
            case _:
                reply = self.ask(text)
                speed = reply.timings.generation_tokens_per_second
                print(_faint(f"{len(reply.token_ids)} tokens, {speed:.1f} a second\n") * is_typed, end="")
                return reply
        return None

    def _fitted(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        """When the context is nearly full, the older half goes. Dropping turn by turn would miss the prefix cache."""
        room = self._client.status().context * 7 // 8 if self._is_chat and self._turns else 0
        while room and len(turns) > 1 and len(self._client.tokenize_prompt(messages=self._system + turns)) > room:
            turns = turns[max(2, len(turns) // 4 * 2) :]
        return turns

    def _show(self, pieces: list[GenerateReply]) -> None:
        piece = pieces[-1]
        follows_thought = piece.text and not any(p.text for p in pieces[:-1]) and any(p.reasoning for p in pieces)
        text = _faint(printable(piece.reasoning)) + "\n\n" * bool(follows_thought) + printable(piece.text)
        print(text, end="\n" if piece.finish_reason else "", flush=True)


def _messages(is_typed: bool) -> Iterator[str]:
    with suppress(EOFError):
        while True:
            text = input("\n> " if is_typed else "").strip()
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input('  ' if is_typed else '').rstrip()}"
            if text.lower() in ("/exit", "/quit"):
                return
            if text:
                yield text

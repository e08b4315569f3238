"""What `numoe run` says to the model, and what it prints of the replies."""

import logging
import signal
import sys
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

_Turns = list[dict[str, Any]]

log = logging.getLogger(__name__)


class Conversation:
    """Without `is_chat`, each text is continued by itself, with no chat template."""

    def __init__(
        self,
        client: Client,
        *,
        is_chat: bool,
        system_prompt: str | None,
        prints_replies: bool,
        shows_canvas: bool = False,
    ) -> None:
        self._shows_canvas = shows_canvas and prints_replies and sys.stdout.isatty()
        self._client = client
        self._is_chat = is_chat
        self._prints_replies = prints_replies
        self._system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._turns: _Turns = []
        self.next_images: list[bytes] = []  # These go with the next message.

    def ask(self, text: str) -> GenerateReply:
        """A reply that is interrupted stays in the conversation, as far as it got."""
        turns = self._fitted([*self._turns, {"role": "user", "content": text, "images": self.next_images}])
        self.next_images = []
        question: dict[str, Any] = {"messages": self._system + turns} if self._is_chat else {"prompt": text}
        stream = self._client.stream(**question, return_canvas=self._shows_canvas)
        pieces: list[GenerateReply] = []
        try:
            with closing(cast(Any, stream)):
                if self._shows_canvas:  # This takes the whole stream, and leaves nothing for the loop below.
                    _show_taking_shape(stream, pieces)
                    _print_last_piece([joined(pieces)])
                for piece in stream:
                    pieces.append(piece)
                    if self._prints_replies:
                        _print_last_piece(pieces)
        finally:
            if pieces:
                self._turns = [*turns, {"role": "assistant", "content": joined(pieces).text}]
        return joined(pieces)

    def chat(self, is_single_turn: bool) -> GenerateReply | None:
        """Answers messages from standard input until it ends. Returns the last reply."""
        sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
        is_typed = sys.stdin.isatty()
        if is_typed:
            with suppress(ImportError):
                import readline  # It gives input() line editing and history.

                readline.parse_and_bind("set enable-bracketed-paste on")  # A pasted line break then ends no message.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            log.info("Type a message. %s", _HELP)
        reply = None
        for text in _read_messages(is_typed):
            try:
                reply = self._obey(text, is_typed) or reply
            except InputError as error:
                log.error("%s", error)
            except Interrupted:
                raise
            except KeyboardInterrupt:  # In a terminal, Ctrl-C stops only the reply.
                print()
            if reply and is_single_turn:
                break
        return reply

    def _obey(self, text: str, is_typed: bool) -> GenerateReply | None:
        match text.lower():
            case "/clear":
                self._turns = []
            case "/regen" if self._turns:
                question = self._turns[-2]
                self._turns = self._turns[:-2]
                self.next_images = question["images"]
                return self._answer(question["content"], is_typed)
            case "/help" | "/regen":
                log.info("%s", _HELP)
            case _:
                return self._answer(text, is_typed)
        return None

    def _answer(self, text: str, shows_speed: bool) -> GenerateReply:
        reply = self.ask(text)
        if shows_speed:
            speed = reply.timings.generation_tokens_per_second
            print(_faint(f"{len(reply.token_ids)} tokens, {speed:.1f} a second\n"), end="")
        return reply

    def _fitted(self, turns: _Turns) -> _Turns:
        """When the context is nearly full, the older half goes. Dropping turn by turn would miss the prefix cache."""
        if not self._is_chat or not self._turns:
            return turns
        limit = self._client.status().context * 7 // 8
        while limit and len(turns) > 1 and len(self._client.tokenize_prompt(messages=self._system + turns)) > limit:
            exchanges = max(1, len(turns) // 4)  # An exchange is a question and its reply.
            turns = turns[2 * exchanges :]
        return turns


def _faint(text: str) -> str:
    if text and sys.stdout.isatty():
        return f"\x1b[2m{text}\x1b[0m"
    return text


def _print_last_piece(pieces: list[GenerateReply]) -> None:
    piece = pieces[-1]
    text = _faint(printable(piece.reasoning))
    is_first_text = piece.text and not any(earlier.text for earlier in pieces[:-1])
    if is_first_text and any(each.reasoning for each in pieces):
        text += "\n\n"
    text += printable(piece.text)
    print(text, end="\n" if piece.finish_reason else "", flush=True)


def _show_taking_shape(stream: Iterator[GenerateReply], pieces: list[GenerateReply]) -> None:
    """Adds the stream's settled pieces to the list. What it has shown is gone when it returns."""
    from rich.live import Live
    from rich.text import Text

    settled = ""
    with Live(auto_refresh=False, transient=True) as live:
        for piece in stream:
            if not piece.canvas:
                pieces.append(piece)
                settled += piece.reasoning + piece.text
            live.update(Text.assemble(printable(settled), (printable(piece.canvas), "dim")), refresh=True)


def _read_messages(is_typed: bool) -> Iterator[str]:
    first_prompt = "\n> " if is_typed else ""
    further_prompt = "  " if is_typed else ""
    with suppress(EOFError):
        while True:
            text = input(first_prompt).strip()
            while text.endswith("\\"):
                text = text.removesuffix("\\") + "\n" + input(further_prompt).rstrip()
            if text.lower() in ("/exit", "/quit"):
                return
            if text:
                yield text

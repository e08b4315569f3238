"""numoe run"""

import logging
import secrets
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from numoe.client import Client
from numoe.errors import InputError
from numoe.v1.inference_pb2 import GenerateReply
from numoe_orchestrator.addresses import Address
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Session
from numoe_orchestrator.cli.setup import setup_from
from numoe_orchestrator.expert_profile import save_profile

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    if args.prompt == "" or (args.prompt is None and args.json):
        raise InputError("Give a prompt with -p TEXT.")
    if args.predict == 0:
        raise InputError("-n must be at least 1, or -1 for no limit.")
    setup, token = setup_from(args, deployment_from(args)), secrets.token_hex(16)
    with (
        Session(setup, Address("127.0.0.1", 0), token=token) as session,
        Client(str(session.grpc), token=token) as client,
    ):
        has_template = session.service.inference.tokenizer.vocabulary.chat_template is not None
        if not has_template and not args.no_conversation:
            log.info("The model has no chat template, so it continues the text.")
        reply = _converse(client, args, has_template and not args.no_conversation)
        if args.save_profile:
            save_profile(client.routing(), args.save_profile)
        if reply and args.json:
            timings = reply.timings
            speeds = {"pp": timings.prompt_tokens_per_second, "tg": timings.generation_tokens_per_second}
            display.print_json(
                {"text": reply.text, "token_ids": list(reply.token_ids), **speeds, "load_s": session.load_seconds}
            )
        elif reply:
            _print_speeds(reply, session.load_seconds)
            display.print_memory(client.status().workers)


def _converse(client: Client, args: Namespace, is_chat: bool) -> GenerateReply | None:
    """Returns the last reply."""
    messages = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    reply = None
    for text in [args.prompt] if args.prompt else _typed_lines():
        asked = [*messages, {"role": "user", "content": text}]
        try:
            reply = _answer(client, args, {"messages": asked} if is_chat else {"prompt": text})
        except InputError as error:
            if args.prompt:
                raise
            log.error("%s", error)
        else:
            messages = [*asked, {"role": "assistant", "content": reply.text}]
    return reply


def _typed_lines() -> Iterator[str]:
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  It gives input() line editing and history.
        log.info("Type a message. Ctrl-D ends the chat.")
    with suppress(EOFError):
        while True:
            if line := input("\n> " if is_typed else "").strip():
                yield line


def _answer(client: Client, args: Namespace, question: dict[str, Any]) -> GenerateReply:
    whole, texts = GenerateReply(), []
    limit = args.predict if args.predict != -1 else None
    for piece in client.stream(**question, max_tokens=limit, ignore_eos=args.ignore_eos):
        whole.MergeFrom(piece)
        texts.append(piece.text)
        if not args.json:
            print(display.printable(piece.text), end="\n" if piece.finish_reason else "", flush=True)
    whole.text = "".join(texts)
    return whole


def _print_speeds(reply: GenerateReply, load_seconds: float) -> None:
    usage, t = reply.usage, reply.timings
    rows = [
        ("load", "", f"{load_seconds:.2f}", ""),
        ("prompt", usage.prompt_tokens, f"{t.prompt_seconds:.2f}", f"{t.prompt_tokens_per_second:.1f}"),
        ("generation", usage.completion_tokens, f"{t.generation_seconds:.2f}", f"{t.generation_tokens_per_second:.1f}"),
    ]
    display.print_table("Speed", ("", "tokens", "seconds", "tokens/s"), rows)

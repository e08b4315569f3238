"""`numoe run` starts a private service, and streams its reply to a prompt or chats with it."""

import logging
import secrets
from argparse import Namespace
from pathlib import Path

from numoe.client import Client
from numoe.errors import InputError
from numoe.v1.inference_pb2 import GenerateReply
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.conversation import Conversation
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Ports, Session
from numoe_orchestrator.cli.setup import catalog_from
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.expert_profile import save_profile
from numoe_orchestrator.config.flags.parsing import unescaped
from numoe_orchestrator.config.text_files import read_prompt_text
from numoe_orchestrator.requests.keyring import ApiKey, Keyring
from numoe_orchestrator.requests.options import MAX_IMAGE_BYTES
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    prompt = _text_of(args.prompt, args.prompt_file, args.escape)
    if prompt == "" and args.prompt_file:
        raise InputError(f"{args.prompt_file} is empty.")
    if prompt == "" or (prompt is None and args.json):
        raise InputError("Give a prompt with -p TEXT.")
    system_prompt = _text_of(args.system_prompt, args.system_prompt_file, args.escape)
    images = [_read_image(path) for path in args.image]
    catalog = catalog_from(args, deployment_from(args))
    token = secrets.token_hex(16)
    with (
        Session(catalog, Ports(grpc=Address("127.0.0.1", 0)), keyring=Keyring([ApiKey(token)])) as session,
        Client(str(session.ports.grpc), token=token, plaintext=True) as client,
    ):
        has_template = session.service.inference.tokenizer.vocabulary.chat_template is not None
        if not has_template and not args.no_conversation:
            log.info("The model has no chat template, so it continues the text.")
        is_chat = has_template and not args.no_conversation
        if images and (not is_chat or session.service.inference.parser.encoder is None):
            raise InputError("--image needs a chat, and a model that has an image encoder. Name one with --mmproj.")
        conversation = Conversation(
            client,
            is_chat=is_chat,
            system_prompt=system_prompt,
            prints_replies=not args.json,
            shows_canvas=args.diffusion_visual,
        )
        conversation.next_images = images
        reply = conversation.ask(prompt) if prompt else None
        if reply is None or (args.conversation and not args.single_turn):
            reply = conversation.chat(args.single_turn) or reply
        if args.save_profile:
            save_profile(client.routing(), args.save_profile)
        if reply is None:
            return
        if args.json:
            _print_json(reply, session.load_seconds)
        else:
            _print_speeds(reply, session.load_seconds)
            display.print_memory(client.status().workers)


def _text_of(text: str | None, file: Path | None, has_escapes: bool) -> str | None:
    if file:
        return read_prompt_text(file, MAX_TEXT_CHARACTERS)
    return unescaped(text) if text and has_escapes else text


def _print_json(reply: GenerateReply, load_seconds: float) -> None:
    result = {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "token_ids": list(reply.token_ids),
        "pp": reply.timings.prompt_tokens_per_second,
        "tg": reply.timings.generation_tokens_per_second,
        "load_s": load_seconds,
    }
    display.print_json(result)


def _print_speeds(reply: GenerateReply, load_seconds: float) -> None:
    def row(name: str, tokens: int, seconds: float, rate: float) -> tuple[str, ...]:
        return name, str(tokens), f"{seconds:.2f}", f"{rate:.1f}"

    usage = reply.usage
    timings = reply.timings
    rows = [
        ("load", "", f"{load_seconds:.2f}", ""),
        row("prompt", usage.prompt_tokens, timings.prompt_seconds, timings.prompt_tokens_per_second),
        row("generation", usage.completion_tokens, timings.generation_seconds, timings.generation_tokens_per_second),
    ]
    display.print_table("Speed", ("", "tokens", "seconds", "tokens/s"), rows)


def _read_image(path: Path) -> bytes:
    """The service says what the limit is, if the file is larger."""
    try:
        with open(path, "rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None

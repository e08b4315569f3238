"""numoe run"""

import logging
import secrets
from argparse import Namespace

from numoe.client import Client
from numoe.errors import InputError
from numoe.security import Security
from numoe.v1.inference_pb2 import GenerateReply
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.conversation import Conversation
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Ports, Session
from numoe_orchestrator.cli.setup import setup_from
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.expert_profile import save_profile

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    if args.prompt == "" or (args.prompt is None and args.json):
        raise InputError("Give a prompt with -p TEXT.")
    setup, token = setup_from(args, deployment_from(args)), secrets.token_hex(16)
    with (
        Session(setup, Ports(Address("127.0.0.1", 0)), Security(token)) as session,
        Client(str(session.ports.grpc), token=token, plaintext=True) as client,
    ):
        has_template = session.service.inference.tokenizer.vocabulary.chat_template is not None
        if not has_template and not args.no_conversation:
            log.info("The model has no chat template, so it continues the text.")
        conversation = Conversation(client, args, has_template and not args.no_conversation)
        reply = conversation.ask(args.prompt) if args.prompt else conversation.chat()
        if args.save_profile:
            save_profile(client.routing(), args.save_profile)
        if reply and args.json:
            timings = reply.timings
            speeds = {"pp": timings.prompt_tokens_per_second, "tg": timings.generation_tokens_per_second}
            said = {"text": reply.text, "reasoning": reply.reasoning, "token_ids": list(reply.token_ids)}
            display.print_json({**said, **speeds, "load_s": session.load_seconds})
        elif reply:
            _print_speeds(reply, session.load_seconds)
            display.print_memory(client.status().workers)


def _print_speeds(reply: GenerateReply, load_seconds: float) -> None:
    usage, t = reply.usage, reply.timings
    rows = [
        ("load", "", f"{load_seconds:.2f}", ""),
        ("prompt", usage.prompt_tokens, f"{t.prompt_seconds:.2f}", f"{t.prompt_tokens_per_second:.1f}"),
        ("generation", usage.completion_tokens, f"{t.generation_seconds:.2f}", f"{t.generation_tokens_per_second:.1f}"),
    ]
    display.print_table("Speed", ("", "tokens", "seconds", "tokens/s"), rows)

"""Turns the flags of config/flags/replies.py into the service's defaults."""

from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from numoe.errors import InputError
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.cli.overrides import positive
from numoe_orchestrator.config.text_files import read_text
from numoe_orchestrator.requests import sampling
from numoe_orchestrator.requests.defaults import Defaults, DiffusionFlags
from numoe_orchestrator.requests.json_text import parse_object
from numoe_orchestrator.requests.options import MAX_BIAS
from numoe_orchestrator.text.tokenizer.folder_vocabulary import MAX_TEMPLATE_BYTES


def defaults_from(args: Namespace) -> Defaults:
    if args.predict == 0:
        raise InputError("-n must be at least 1, or -1 for no limit.")
    given = {field.name: getattr(args, field.name) for field in pb.Sampling.DESCRIPTOR.fields}
    if given["seed"] == -1:  # This asks for a random seed, which is the default.
        given["seed"] = None
    settings = pb.Sampling(**given)
    sampling.resolve(settings)  # This refuses bad values now, and not in every request.

    options = pb.GenerateRequest(
        ignore_eos=args.ignore_eos,
        stop=args.reverse_prompt,
        logit_bias={token: max(-MAX_BIAS, min(bias, MAX_BIAS)) for token, bias in args.logit_bias or ()},
        grammar=_constraint_text(args.grammar, args.grammar_file),
        json_schema=_constraint_text(args.json_schema, args.json_schema_file),
        reasoning_format=args.reasoning_format,
        reasoning_budget=None if args.reasoning_budget == -1 else args.reasoning_budget,
    )
    return Defaults(
        settings, positive(args.predict), _template_variables(args), options, args.reasoning_budget_message or ""
    )


def diffusion_flags_from(args: Namespace) -> DiffusionFlags:
    given = {field.name: vars(args).get(f"diffusion_{field.name}") for field in fields(DiffusionFlags)}
    flags = DiffusionFlags(**{name: value for name, value in given.items() if value is not None})
    if not 0 <= flags.eps < 1:
        raise InputError("--diffusion-eps must be at least 0, and less than 1.")
    if not 0 <= flags.alg_temp <= 100:
        raise InputError("--diffusion-alg-temp must be from 0 to 100.")
    return flags


def template_from(args: Namespace) -> str | None:
    if args.chat_template and "{" not in args.chat_template:
        raise InputError(
            f"--chat-template {args.chat_template!r:.40} names one of llama.cpp's own templates, which numoe lacks. "
            "Leave it out to use the model's, or give Jinja."
        )
    return text_or_file(args.chat_template, args.chat_template_file)


def text_or_file(text: str | None, file: Path | None) -> str | None:
    return read_text(file, MAX_TEMPLATE_BYTES) if file else text


def _constraint_text(text: str | None, file: Path | None) -> str:
    """An empty file would leave replies free, though the user has asked for a constraint."""
    text = text_or_file(text, file) or ""
    if file and not text.strip():
        raise InputError(f"{file} is empty.")
    return text


def _template_variables(args: Namespace) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if args.reasoning in ("on", "off"):
        variables["enable_thinking"] = args.reasoning == "on"
    if args.reasoning_effort not in (None, "default"):
        variables["reasoning_effort"] = args.reasoning_effort
    return variables | parse_object(args.chat_template_kwargs or "", "--chat-template-kwargs", MAX_TEMPLATE_BYTES)

"""Gathers the API keys that flags, a file or llama-server's variable give."""

import os
from argparse import ArgumentTypeError, Namespace

from numoe.errors import InputError
from numoe_orchestrator.cli.flag_parsing import api_keys
from numoe_orchestrator.config.text_files import read_text

MAX_KEY_FILE_BYTES = 1 << 20


def keys_from(args: Namespace) -> tuple[str, ...]:
    """With no keys from here, NUMOE_TOKEN applies."""
    keys = list(args.api_key or ())
    if args.api_key_file:
        lines = map(str.strip, read_text(args.api_key_file, MAX_KEY_FILE_BYTES).splitlines())
        in_file = [line for line in lines if line and not line.startswith("#")]
        if not in_file:
            raise InputError(f"{args.api_key_file} holds no key.")
        keys += in_file
    if keys or "LLAMA_API_KEY" not in os.environ:
        return tuple(keys)
    try:
        return tuple(filter(None, (os.environ.get("NUMOE_TOKEN"), *api_keys(os.environ["LLAMA_API_KEY"]))))
    except ArgumentTypeError as error:
        raise InputError(f"LLAMA_API_KEY: {error}.") from None


def client_key(args: Namespace) -> str | None:
    return next(iter(keys_from(args)), None)

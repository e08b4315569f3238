"""Gathers the API keys that flags, a file or variables give.

A line of the file is `KEY`, and perhaps `name=NAME`, `priority=N` and `max_requests=N`.
"""

import os
import re
from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from numoe.errors import InputError
from numoe_orchestrator.config.flags.parsing import api_keys, number
from numoe_orchestrator.config.text_files import read_text
from numoe_orchestrator.requests.keyring import ApiKey

MAX_KEY_FILE_BYTES = 1 << 20


def keys_from(args: Namespace) -> tuple[ApiKey, ...]:
    """With no keys from here, NUMOE_TOKEN applies."""
    keys = _keys_in_file(args.api_key_file) if args.api_key_file else []
    secrets = list(args.api_key or ())
    if getattr(args, "api_key_env", None):
        secrets += _secrets_in_variable(args.api_key_env)
    if not keys and not secrets and "LLAMA_API_KEY" in os.environ:
        if os.environ.get("NUMOE_TOKEN"):
            secrets.append(os.environ["NUMOE_TOKEN"])
        secrets += _secrets_in_variable("LLAMA_API_KEY")
    return (*keys, *map(ApiKey, secrets))


def client_key(args: Namespace) -> str | None:
    keys = keys_from(args)
    return keys[0].secret if keys else None


def _secrets_in_variable(name: str) -> list[str]:
    try:
        return api_keys(os.environ.get(name, ""))
    except ArgumentTypeError as error:
        raise InputError(f"{name:.60}: {error}.") from None


def _keys_in_file(path: Path) -> list[ApiKey]:
    keys: dict[str, ApiKey] = {}
    for line_number, line in enumerate(read_text(path, MAX_KEY_FILE_BYTES).splitlines(), 1):
        words = re.sub(r"(^|\s)#.*", "", line).split()
        if not words:
            continue
        try:
            key = ApiKey(words[0], **dict(map(_setting, words[1:])))
        except ArgumentTypeError as error:
            raise InputError(f"{path}, line {line_number}: {error}.") from None
        if keys.setdefault(key.secret, key) != key:
            raise InputError(f"{path}, line {line_number}: an earlier line has this key, with other settings.")
    if not keys:
        raise InputError(f"{path} holds no key.")
    return list(keys.values())


def _setting(word: str) -> tuple[str, Any]:
    """No error quotes a word that may be part of a key."""
    name, _, value = word.partition("=")
    match name.lower().replace("-", "_"):
        case "name" if re.fullmatch(r"[\w.@+-]{1,64}", value):
            return "name", value
        case "name":
            raise ArgumentTypeError("a name has up to 64 letters, digits and . @ + - _")
        case "priority":
            return "priority", number(-9, 9)(value)
        case "max_requests":
            return "max_requests", number(1)(value)
    raise ArgumentTypeError("after a key come only name=NAME, priority=N and max_requests=N")

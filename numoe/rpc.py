"""What every gRPC channel and server here agrees on."""

import hmac
from collections.abc import Iterable

import grpc

from numoe.errors import BusyError, InputError, NumoeError, UnavailableError

DEFAULT_ADDRESS = "127.0.0.1:50051"
MAX_MESSAGE_BYTES = 32 << 20

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or two servers share a port without a word.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]


def credentials(token: str | None) -> tuple[tuple[str, str], ...]:
    if token and not (token.isascii() and token.isprintable()):
        raise InputError("The token (NUMOE_TOKEN) may hold only printable ASCII, with no line break.")
    return (("authorization", f"Bearer {token}"),) if token else ()


def is_authorised(metadata: Iterable[tuple[str, str | bytes]] | None, token: str) -> bool:
    given = dict(metadata or ()).get("authorization", "")
    return hmac.compare_digest(str(given).encode(errors="replace"), f"Bearer {token}".encode())


def status_of(error: NumoeError) -> grpc.StatusCode:
    return grpc.StatusCode[error.status]


def error_of(code: grpc.StatusCode, message: str) -> NumoeError:
    kinds = {kind.status: kind for kind in (InputError, UnavailableError, BusyError)}
    return (kinds | {"UNAUTHENTICATED": InputError}).get(code.name, NumoeError)(message)

"""What every gRPC channel and server here agrees on."""

import hmac
from collections.abc import Collection, Iterable

import grpc

from numoe.errors import BusyError, InputError, NumoeError, UnavailableError

DEFAULT_ADDRESS = "127.0.0.1:50051"
MAX_MESSAGE_BYTES = 32 << 20
PROTOCOL = 2  # Raise it when worker.proto changes its meaning.

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or two servers share a port without a word.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_ping_strikes", 0),  # Or a caller's keepalive ends a call that is silent, as during a long prompt.
]
# Between hosts, pings end the calls to a worker that is frozen or cut off.
_PINGS = [("grpc.keepalive_time_ms", 2000), ("grpc.keepalive_timeout_ms", 4000), ("grpc.http2.ping_timeout_ms", 4000)]
_PINGS += [("grpc.http2.max_pings_without_data", 0)]
WORKER_CHANNEL_OPTIONS = [*CHANNEL_OPTIONS, *_PINGS, ("grpc.use_local_subchannel_pool", 1)]
WORKER_SERVER_OPTIONS = [*SERVER_OPTIONS, ("grpc.keepalive_time_ms", 30000)]


def credentials(token: str | None) -> tuple[tuple[str, str], ...]:
    if token and not (token.isascii() and token.isprintable()):
        raise InputError("A token, such as NUMOE_TOKEN, may hold only printable ASCII, with no line break.")
    return (("authorization", f"Bearer {token}"),) if token else ()


def is_authorised(metadata: Iterable[tuple[str, str | bytes]] | None, token: str) -> bool:
    scheme, _, given = str(dict(metadata or ()).get("authorization", "")).partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(errors="replace"), token.encode())


def accepted_key(metadata: Collection[tuple[str, str | bytes]] | None, keys: Iterable[str]) -> str | None:
    return next((key for key in keys if is_authorised(metadata, key)), None)


def status_of(error: NumoeError) -> grpc.StatusCode:
    return grpc.StatusCode[error.status]


def error_of(code: grpc.StatusCode, message: str) -> NumoeError:
    kinds = {kind.status: kind for kind in (InputError, UnavailableError, BusyError)}
    return (kinds | dict.fromkeys(("UNAUTHENTICATED", "PERMISSION_DENIED"), InputError)).get(code.name, NumoeError)(
        message
    )

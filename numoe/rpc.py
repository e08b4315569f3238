"""What all of numoe's gRPC channels and servers agree on: options, bearer tokens, and the statuses of errors."""

import hmac
from collections.abc import Iterable

import grpc

from numoe.errors import BusyError, InputError, NumoeError, UnavailableError, UnknownModelError, UnsupportedError

DEFAULT_ADDRESS = "127.0.0.1:50051"
MAX_MESSAGE_BYTES = 32 << 20
PROTOCOL = 2  # Raise this when worker.proto changes its meaning.

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
SERVER_OPTIONS = [
    # Otherwise two servers could share a port, and neither would report it.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Otherwise a caller's keepalive pings would end a call that is silent, as it is during a long prompt.
    ("grpc.http2.max_ping_strikes", 0),
]
WORKER_CHANNEL_OPTIONS = [
    *CHANNEL_OPTIONS,
    # Between hosts, pings end the calls to a worker that is frozen or cut off.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
WORKER_SERVER_OPTIONS = [*SERVER_OPTIONS, ("grpc.keepalive_time_ms", 30000)]

_ERROR_OF_STATUS: dict[grpc.StatusCode, type[NumoeError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InputError,
    grpc.StatusCode.UNAUTHENTICATED: InputError,
    grpc.StatusCode.PERMISSION_DENIED: InputError,
    grpc.StatusCode.NOT_FOUND: UnknownModelError,
    grpc.StatusCode.UNIMPLEMENTED: UnsupportedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: BusyError,
}


def credentials(token: str | None) -> tuple[tuple[str, str], ...]:
    """Returns the metadata that presents the token in a call."""
    if not token:
        return ()
    if not (token.isascii() and token.isprintable()):
        raise InputError("A token, such as NUMOE_TOKEN, may hold only printable ASCII, with no line break.")
    return (("authorization", f"Bearer {token}"),)


def is_authorised(metadata: Iterable[tuple[str, str | bytes]] | None, token: str) -> bool:
    authorization = str(dict(metadata or ()).get("authorization", ""))
    scheme, _, presented = authorization.partition(" ")
    if scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(presented.encode(errors="replace"), token.encode())


def status_of(error: NumoeError) -> grpc.StatusCode:
    return grpc.StatusCode[error.status]


def error_of(code: grpc.StatusCode, message: str) -> NumoeError:
    error_class = _ERROR_OF_STATUS.get(code, NumoeError)
    return error_class(message)

"""Which web pages may call the service, and under which host names."""

import ipaddress
from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from numoe.security import is_loopback
from numoe_orchestrator.config.file_values import as_list

ANY = "*"
MAX_ORIGINS = 256

_DEFAULT_PORTS = {"http": 80, "https": 443}


class _Origin(NamedTuple):
    scheme: str
    host: str
    port: int | None


def read_origins(value: Any) -> tuple[str, ...]:
    """Reads a text, or a list of texts. Each text may have several origins between commas."""
    origins: list[str] = []
    for text in as_list(value):
        origins.extend(origin.strip() for origin in str(text).split(","))
    if len(origins) > MAX_ORIGINS:
        raise ValueError(f"the limit is {MAX_ORIGINS} origins.")
    for origin in origins:
        if origin != ANY and _parse_origin(origin) is None:
            raise ValueError(f"{origin!r:.60} is not an origin, like https://chat.example.org.")
    return tuple(origins)


class Origins:
    """The origins that are allowed. Pages on localhost always are."""

    def __init__(self, allowed: Collection[str]) -> None:
        self._allows_any = ANY in allowed
        self._allowed: set[_Origin] = set()
        for text in allowed:
            origin = _parse_origin(text)
            if origin is not None:
                self._allowed.add(origin)

    def allows_page(self, origin_header: str) -> bool:
        if self._allows_any:
            return True
        origin = _parse_origin(origin_header)
        if origin is None:
            return False
        return _is_local(origin.host) or origin in self._allowed

    def allows_host(self, host_header: str) -> bool:
        """A page can have its own name resolve to 127.0.0.1. Its calls then have no Origin, but Host has that name."""
        named = _parse_origin(f"http://{host_header}")
        if named is None:
            return False
        return _is_local(named.host) or any(named.host == origin.host for origin in self._allowed)


def is_own_page(origin_header: str, host_header: str | None) -> bool:
    """Says whether a page came from the port that it calls. Only an IP address proves that, since a name can move."""
    origin = _parse_origin(origin_header)
    if origin is None or origin != _parse_origin(f"{origin.scheme}://{host_header}"):
        return False
    try:
        ipaddress.ip_address(origin.host)
    except ValueError:
        return False
    return True


def _parse_origin(text: str) -> _Origin | None:
    try:
        url = urlsplit(text)
        port = url.port or _DEFAULT_PORTS.get(url.scheme)
    except ValueError:
        return None
    if not url.scheme or not url.hostname:
        return None
    if url.path not in ("", "/") or url.query or url.fragment or "@" in url.netloc:
        return None
    return _Origin(url.scheme, url.hostname, port)


def _is_local(host: str) -> bool:
    return is_loopback(host) or host.endswith(".localhost")

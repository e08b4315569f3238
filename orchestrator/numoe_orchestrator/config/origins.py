"""Which web pages may call the service, and under which names."""

from collections.abc import Collection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from numoe.security import is_loopback

ANY = "*"
MAX_ORIGINS = 256
_USUAL_PORTS = {"http": 80, "https": 443}


class _Origin(NamedTuple):
    scheme: str
    host: str
    port: int | None


def _parsed(text: str) -> _Origin | None:
    try:
        parts = urlsplit(text)
        port = parts.port or _USUAL_PORTS.get(parts.scheme)
    except ValueError:
        return None
    has_more = parts.path not in ("", "/") or parts.query or parts.fragment or "@" in parts.netloc
    return None if has_more or not parts.scheme or not parts.hostname else _Origin(parts.scheme, parts.hostname, port)


def read_origins(value: Any) -> tuple[str, ...]:
    """From a list of texts or from one, each of which may have several origins between commas."""
    texts = value if isinstance(value, list | tuple) else [value]
    origins = tuple(origin.strip() for text in texts for origin in str(text).split(","))
    if len(origins) > MAX_ORIGINS:
        raise ValueError(f"the limit is {MAX_ORIGINS} origins.")
    for origin in origins:
        if origin != ANY and not _parsed(origin):
            raise ValueError(f"{origin!r:.60} is not an origin, like https://chat.example.org.")
    return origins


class Origins:
    """Pages on localhost are always allowed."""

    def __init__(self, allowed: Collection[str]) -> None:
        self._allows_any = ANY in allowed
        self._allowed = {origin for text in allowed if (origin := _parsed(text))}

    def allows_page(self, origin_header: str) -> bool:
        origin = _parsed(origin_header)
        return self._allows_any or (origin is not None and (_is_local(origin.host) or origin in self._allowed))

    def allows_host(self, host_header: str) -> bool:
        """A page can have its own name resolve to 127.0.0.1. Its calls then have no Origin, but they have that name."""
        named = _parsed(f"http://{host_header}")
        return named is not None and (_is_local(named.host) or any(named.host == each.host for each in self._allowed))


def _is_local(host: str) -> bool:
    return is_loopback(host) or host.endswith(".localhost")

"""The API keys in force. They can be replaced while the service runs."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from numoe import rpc

UNNAMED = "unnamed"


@dataclass(frozen=True)
class ApiKey:
    secret: str = field(default="", repr=False)
    name: str = UNNAMED
    priority: int = 0  # Requests with a higher priority go first.
    max_requests: int | None = None  # The key may have this many requests at once.


class Keyring:
    """With no keys, every caller is let in."""

    def __init__(self, keys: Iterable[ApiKey] = ()) -> None:
        self.keys = tuple(keys)

    def accepted(self, metadata: Collection[tuple[str, str | bytes]] | None) -> ApiKey | None:
        """Returns None if the call must be refused."""
        keys = self.keys
        if not keys:
            return ApiKey()
        return next((key for key in keys if rpc.is_authorised(metadata, key.secret)), None)

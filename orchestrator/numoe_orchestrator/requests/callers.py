"""Who is calling. Callers that differ share nothing in the prefix cache."""

import hashlib
from dataclasses import dataclass, field

from numoe.errors import InputError

MAX_SALT_CHARACTERS = 1024


@dataclass(frozen=True)
class Caller:
    """It holds only what the service has checked."""

    key: str = field(default="", repr=False)
    certificate: bytes = b""  # in DER

    def cache_scope(self, salt: str) -> bytes:
        """A salt divides one caller's cache further."""
        if len(salt) > MAX_SALT_CHARACTERS:
            raise InputError(f"cache_salt has more than {MAX_SALT_CHARACTERS} characters.")
        parts = (self.key.encode(), self.certificate, salt.encode())
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()

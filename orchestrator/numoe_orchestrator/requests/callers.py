"""Who is calling. Callers that differ share nothing in the prefix cache."""

import hashlib
from dataclasses import dataclass, field

from numoe.errors import InputError

MAX_SALT_CHARACTERS = 1024


@dataclass(frozen=True)
class Caller:
    """Holds only the credentials that the service has checked."""

    key: str = field(default="", repr=False)
    certificate: bytes = b""  # This is in DER.

    def cache_scope(self, salt: str) -> bytes:
        """Returns the scope for `PrefixKeys`. A salt divides one caller's cache further."""
        if len(salt) > MAX_SALT_CHARACTERS:
            raise InputError(f"cache_salt has more than {MAX_SALT_CHARACTERS} characters.")
        scope = hashlib.sha256()
        for value in (self.key.encode(), self.certificate, salt.encode()):
            scope.update(hashlib.sha256(value).digest())
        return scope.digest()

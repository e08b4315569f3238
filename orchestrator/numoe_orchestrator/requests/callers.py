"""Who is calling. Callers that differ share nothing in the prefix cache."""

import hashlib
import re
from dataclasses import dataclass, field

from numoe.errors import InputError
from numoe_orchestrator.requests.keyring import ApiKey

MAX_SALT_CHARACTERS = 1024
REQUEST_ID_HEADER = "x-request-id"


def checked_request_id(header: object) -> str:
    """An id goes into the log and into a header, so one with other characters is dropped."""
    return header if isinstance(header, str) and re.fullmatch(r"[A-Za-z0-9_.:/+=-]{1,128}", header) else ""


@dataclass(frozen=True)
class Caller:
    """Holds only the credentials that the service has checked."""

    key: ApiKey = field(default_factory=ApiKey)
    certificate: bytes = b""  # This is in DER.
    request_id: str = ""  # This comes from `checked_request_id`.

    def cache_scope(self, salt: str) -> bytes:
        """Returns the scope for `PrefixKeys`. A salt divides one caller's cache further."""
        if len(salt) > MAX_SALT_CHARACTERS:
            raise InputError(f"cache_salt has more than {MAX_SALT_CHARACTERS} characters.")
        scope = hashlib.sha256()
        for value in (self.key.secret.encode(), self.certificate, salt.encode()):
            scope.update(hashlib.sha256(value).digest())
        return scope.digest()

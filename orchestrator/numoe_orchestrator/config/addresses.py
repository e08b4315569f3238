"""HOST:PORT."""

import socket
from typing import NamedTuple, Self

from numoe.errors import InputError


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, port = text.strip().rpartition(":")
        if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
            raise ValueError(f"{text!r} is not HOST:PORT, like 127.0.0.1:50051.")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def cannot_listen(self, flag: str, reason: object) -> InputError:
        return InputError(f"Cannot listen on {self}: {reason}. Choose another address with {flag}.")

    def check_free(self, flag: str) -> None:
        """Fails now, with the system's reason, rather than after a download."""
        try:
            family, kind, _, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
        except (OSError, UnicodeError) as error:
            raise self.cannot_listen(flag, getattr(error, "strerror", error)) from None

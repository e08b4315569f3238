"""Network addresses, in the form HOST:PORT."""

import re
import socket
from typing import NamedTuple, Self

from numoe.errors import InputError

_MAX_PORT = 65535


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """An IPv6 host may stand in brackets. Without a host, the address is on loopback."""
        host, _, port = text.strip().rpartition(":")
        if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > _MAX_PORT:
            raise ValueError(f"{text!r} is not HOST:PORT, like 127.0.0.1:50051.")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    def __str__(self) -> str:
        is_ipv6 = ":" in self.host
        return f"[{self.host}]:{self.port}" if is_ipv6 else f"{self.host}:{self.port}"

    def cannot_listen(self, flag: str, reason: object) -> InputError:
        return InputError(f"Cannot listen on {self}: {reason}. Choose another address with {flag}.")

    def as_destination(self) -> "Address":
        """Returns where a client on the same host finds a server that listens here."""
        return self._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))

    def check_free(self, flag: str) -> None:
        """Fails now, with the system's reason, rather than after a download."""
        try:
            family, _, _, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            socket.create_server(address, family=family).close()
        except OSError as error:
            raise self.cannot_listen(flag, str(error.strerror).partition(" (while")[0]) from None
        except UnicodeError as error:
            raise self.cannot_listen(flag, error) from None

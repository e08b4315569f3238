"""Who may call a port, and TLS. Every setting is a variable of the environment, so that workers inherit it."""

import ipaddress
import os
import ssl
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc

from numoe import rpc
from numoe.errors import InputError

OPT_OUT = "--insecure-no-auth"

_TLS_VARIABLES = ("TLS_CERT", "TLS_KEY", "TLS_CA", "TLS_CLIENT_CA")


def refuse_empty_variables(*names: str) -> None:
    """Checks NUMOE_<name> for each name, and the TLS variables. A process calls this before it listens.

    An empty value usually comes from a shell variable that was not set, and it would switch a guard off.
    """
    for name in (*names, *_TLS_VARIABLES):
        value = os.environ.get(f"NUMOE_{name}")
        if value is not None and not value.strip():
            raise InputError(f"NUMOE_{name} is set, but is empty. Give it a value, or unset it.")


@dataclass(frozen=True)
class Security:
    token: str | None = field(default=None, repr=False)
    worker_token: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    # The next four are paths of PEM files.
    certificate: str | None = None
    key: str | None = None
    ca: str | None = None  # This signs the servers that we call. With it, our channels use TLS.
    client_ca: str | None = None  # This signs the clients that may call us.

    @classmethod
    def from_environment(cls) -> Self:
        security = cls(
            token=_variable("TOKEN"),
            worker_token=_variable("WORKER_TOKEN"),
            admin_token=_variable("ADMIN_TOKEN"),
            certificate=_variable("TLS_CERT"),
            key=_variable("TLS_KEY"),
            ca=_variable("TLS_CA"),
            client_ca=_variable("TLS_CLIENT_CA"),
        )
        security._check_tokens()
        security._check_tls_files()
        return security

    def check_client_keys(self, keys: Collection[str]) -> None:
        """A client must be able to send each key, and no key may open anything but inference."""
        for key in keys:
            rpc.credentials(key)
        for name, token in (("NUMOE_ADMIN_TOKEN", self.admin_token), ("NUMOE_WORKER_TOKEN", self.worker_token)):
            if token in keys:
                raise InputError(f"{name} must differ from the token that clients have.")

    def check_exposure(self, host: str, variable: str) -> None:
        """Refuses to open a port that has no token to the network. `variable` is what would give it a token."""
        if not (self.client_ca or is_loopback(host)):
            raise InputError(
                f"Listening on {host} lets the whole network in. Set {variable}, use mutual TLS, or say {OPT_OUT}."
            )

    def http_context(self, checks_clients: bool) -> ssl.SSLContext | None:
        if not self.certificate:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # Without this empty password, OpenSSL would ask the terminal for an encrypted key's password.
        context.load_cert_chain(self.certificate, self.key, password=lambda: b"")
        if checks_clients and self.client_ca:
            context.load_verify_locations(self.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def listen(self, server: grpc.Server | grpc.aio.Server, address: str) -> int:
        """Returns the port. Raises RuntimeError if the address cannot be bound."""
        if not self.certificate:
            return server.add_insecure_port(address)
        key_and_certificate: Any = (_read(self.key), _read(self.certificate))
        credentials = grpc.ssl_server_credentials(
            [key_and_certificate], root_certificates=_read(self.client_ca), require_client_auth=bool(self.client_ca)
        )
        return server.add_secure_port(address, credentials)

    def channel(self, address: str, kind: Any = grpc, options: Any = rpc.CHANNEL_OPTIONS) -> Any:
        """Opens a channel. `kind` is the module that makes it: grpc, or grpc.aio."""
        if not self.ca:
            return kind.insecure_channel(address, options)
        credentials = grpc.ssl_channel_credentials(_read(self.ca), _read(self.key), _read(self.certificate))
        return kind.secure_channel(address, credentials, options)

    def _check_tokens(self) -> None:
        for token in (self.token, self.worker_token, self.admin_token):
            rpc.credentials(token)  # This refuses a token that no client could send.

    def _check_tls_files(self) -> None:
        lacks_half_of_pair = bool(self.certificate) != bool(self.key)
        if lacks_half_of_pair or (self.client_ca and not self.certificate):
            raise InputError("--tls-cert and --tls-key go together, and --tls-client-ca needs both.")
        # Reading them first gives a file that cannot be read an error that names it.
        _read(self.certificate)
        _read(self.key)
        for authority in (self.ca, self.client_ca):
            if authority:
                _check_authority(authority)
        try:
            self.http_context(checks_clients=False)
        except OSError:
            raise InputError(
                f"{self.certificate} and {self.key} are not a PEM certificate and its unencrypted key."
            ) from None


def _variable(name: str) -> str | None:
    return os.environ.get(f"NUMOE_{name}") or None


def _check_authority(path: str) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise InputError(f"{path} is not a PEM file of certificates: {error.strerror}.") from None


def _read(path: str | None) -> bytes | None:
    if not path:
        return None
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"

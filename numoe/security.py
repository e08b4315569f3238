"""Who may call a port, and TLS. Every setting is a variable of the environment, so that workers inherit it."""

import ipaddress
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import grpc

from numoe import rpc
from numoe.errors import InputError

OPT_OUT = "--insecure-no-auth"


def _variable(name: str) -> str | None:
    return os.environ.get(f"NUMOE_{name}") or None


def refuse_empty_variables(*names: str) -> None:
    """For a process that listens. An empty value usually comes from an unset variable, and would switch a guard off."""
    for name in (*names, "TLS_CERT", "TLS_KEY", "TLS_CA", "TLS_CLIENT_CA"):
        if not os.environ.get(f"NUMOE_{name}", "unset").strip():
            raise InputError(f"NUMOE_{name} is set, but is empty. Give it a value, or unset it.")


@dataclass(frozen=True)
class Security:
    token: str | None = field(default=None, repr=False)
    worker_token: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    certificate: str | None = None  # These four are PEM files.
    key: str | None = None
    ca: str | None = None  # signs the ports that we call, which then have TLS
    client_ca: str | None = None  # signs those who may call us
    api_keys: tuple[str, ...] = field(default=(), repr=False)  # These take the place of `token` on our own ports.

    @classmethod
    def from_environment(cls, api_keys: tuple[str, ...] = ()) -> Self:
        self = cls(
            token=_variable("TOKEN"),
            worker_token=_variable("WORKER_TOKEN"),
            admin_token=_variable("ADMIN_TOKEN"),
            certificate=_variable("TLS_CERT"),
            key=_variable("TLS_KEY"),
            ca=_variable("TLS_CA"),
            client_ca=_variable("TLS_CLIENT_CA"),
            api_keys=api_keys,
        )
        self._check()
        return self

    @property
    def client_keys(self) -> tuple[str, ...]:
        return self.api_keys or ((self.token,) if self.token else ())

    def check_keys_differ(self) -> None:
        """A key for inference must open nothing else."""
        for name, token in (("NUMOE_ADMIN_TOKEN", self.admin_token), ("NUMOE_WORKER_TOKEN", self.worker_token)):
            if token in self.client_keys:
                raise InputError(f"{name} must differ from the token that clients have.")

    def check_exposure(self, host: str, variable: str) -> None:
        """For a port that has no token. `variable` would give it one."""
        if not (self.client_ca or is_loopback(host)):
            raise InputError(
                f"Listening on {host} lets the whole network in. Set {variable}, use mutual TLS, or say {OPT_OUT}."
            )

    def http_context(self, checks_clients: bool) -> ssl.SSLContext | None:
        if not self.certificate:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key, password=lambda: b"")
        if checks_clients and self.client_ca:
            context.load_verify_locations(self.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def listen(self, server: grpc.Server | grpc.aio.Server, address: str) -> int:
        """Returns the port. Raises RuntimeError if it cannot be had."""
        if not self.certificate:
            return server.add_insecure_port(address)
        pair: Any = (_read(self.key), _read(self.certificate))
        return server.add_secure_port(
            address, grpc.ssl_server_credentials([pair], _read(self.client_ca), bool(self.client_ca))
        )

    def channel(self, address: str, kind: Any = grpc, options: Any = rpc.CHANNEL_OPTIONS) -> Any:
        """`kind` is grpc or grpc.aio."""
        if not self.ca:
            return kind.insecure_channel(address, options)
        credentials = grpc.ssl_channel_credentials(_read(self.ca), _read(self.key), _read(self.certificate))
        return kind.secure_channel(address, credentials, options)

    def _check(self) -> None:
        for token in (self.token, self.worker_token, self.admin_token, *self.api_keys):
            rpc.credentials(token)  # Refuses one that no client could send.
        if bool(self.certificate) != bool(self.key) or (self.client_ca and not self.certificate):
            raise InputError("--tls-cert and --tls-key go together, and --tls-client-ca needs both.")
        for path in (self.certificate, self.key):
            _read(path)
        for ca in filter(None, (self.ca, self.client_ca)):
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca)
            except OSError as error:
                raise InputError(f"{ca} is not a PEM file of certificates: {error.strerror}.") from None
        try:
            self.http_context(checks_clients=False)
        except OSError:
            raise InputError(
                f"{self.certificate} and {self.key} are not a PEM certificate and its unencrypted key."
            ) from None


def _read(path: str | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"

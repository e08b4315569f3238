"""`numoe serve` runs a service until a signal stops it."""

import logging
import signal
from argparse import Namespace
from pathlib import Path

from numoe import __version__
from numoe.errors import InputError
from numoe.platform.console import on_hangup
from numoe.platform.process_limits import allow_most_open_files
from numoe.security import Security, refuse_empty_variables
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.keys import keys_from
from numoe_orchestrator.cli.logs import log_as_a_service, log_only_errors
from numoe_orchestrator.cli.main import Interrupted
from numoe_orchestrator.cli.serve_settings import served_deployment
from numoe_orchestrator.cli.session import Ports, Session, end_process_in_time
from numoe_orchestrator.cli.setup import catalog_from
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.deployment import Serve
from numoe_orchestrator.config.origins import Origins
from numoe_orchestrator.engine.kv_cache.folder import EntryFolder
from numoe_orchestrator.requests.keyring import ApiKey, Keyring

_DEFAULT_CACHE_DISK = 32 << 30

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    deployment = served_deployment(args)
    serve = deployment.serve
    http_port = serve.http.port if args.port is None else args.port
    http = Address(args.host or serve.http.host, http_port)
    ports = Ports(serve.grpc, http, serve.metrics)
    keyring = Keyring(_checked_keys(args))
    security = Security.from_environment()
    _check_ports(ports, security, is_guarded=bool(keyring.keys or args.insecure_no_auth))
    cache_folder = _cache_folder_of(serve)
    allow_most_open_files()
    if args.api_key_file:
        on_hangup(lambda: _read_keys_again(args, keyring))
    log_as_a_service(args.log_format)
    if args.log_disable:  # `main` has seen the flag, but not the file's key.
        log_only_errors()

    log.info("Starting numoe %s.", __version__)
    catalog = catalog_from(args, deployment, cache_folder)
    with Session(catalog, ports, security, keyring, Origins(serve.cors_origins), args.webui) as session:
        try:
            _announce(session, args.json)
            session.wait_for_a_signal_or_failure()
        except Interrupted as interruption:
            if interruption.signal_number == signal.SIGTERM:
                log.info("Draining.")
                session.call(session.models.drain(args.drain_timeout))
            raise
        finally:
            log.info("Stopping.")
            end_process_in_time(status=1 if session.models.failure else 0)


def _announce(session: Session, as_json: bool) -> None:
    opened = {name: str(address) for name, address in session.ports._asdict().items() if address}
    listing = ", ".join(f"{name} on {address}" for name, address in opened.items())
    log.info("Ready in %.1f s: %s.", session.load_seconds, listing)
    if as_json:
        display.print_json({**opened, "load_s": session.load_seconds})


def _cache_folder_of(serve: Serve) -> EntryFolder | None:
    if serve.cache_dir:
        return EntryFolder(Path(serve.cache_dir), serve.cache_disk or _DEFAULT_CACHE_DISK)
    if serve.cache_disk:
        raise InputError("--cache-disk limits the folder that --cache-dir names. Give that too.")
    return None


def _checked_keys(args: Namespace) -> tuple[ApiKey, ...]:
    keys = keys_from(args)
    if keys:
        refuse_empty_variables()  # The keys replace NUMOE_TOKEN, which may then be empty.
    else:
        refuse_empty_variables("TOKEN")
    security = Security.from_environment()
    if not keys and security.token:
        keys = (ApiKey(security.token),)
    security.check_client_keys([key.secret for key in keys])
    return keys


def _read_keys_again(args: Namespace, keyring: Keyring) -> None:
    try:
        keyring.keys = _checked_keys(args)
    except InputError as error:
        log.error("%s The keys stay as they were.", error)
    else:
        log.info("Read %d keys.", len(keyring.keys))


def _check_ports(ports: Ports, security: Security, is_guarded: bool) -> None:
    """Refuses a port that is taken, or that anyone could use, before the model takes time to load."""
    for address, flag in ((ports.grpc, "--grpc"), (ports.http, "--http")):
        assert address
        if not is_guarded:
            security.check_exposure(address.host, "NUMOE_TOKEN")
        address.check_free(flag)
    if ports.metrics:
        ports.metrics.check_free("--metrics-listen")

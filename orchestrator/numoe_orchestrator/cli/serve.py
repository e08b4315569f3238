"""`numoe serve` runs a service until a signal stops it."""

import logging
import signal
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from numoe.errors import InputError
from numoe.platform.process_limits import allow_most_open_files
from numoe.security import Security, refuse_empty_variables
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.keys import keys_from
from numoe_orchestrator.cli.logs import log_as_a_service
from numoe_orchestrator.cli.main import Interrupted
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Ports, Session, end_process_in_time
from numoe_orchestrator.cli.setup import setup_from
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.file_values import SIZE
from numoe_orchestrator.config.origins import Origins, read_origins
from numoe_orchestrator.engine.kv_cache.folder import EntryFolder

_DEFAULT_CACHE_DISK = 32 << 30

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    deployment = deployment_from(args)
    ports = _ports_from(args, deployment)
    security = _security_from(args)
    origins = _origins_from(args, deployment)
    _check_ports(ports, security, args.insecure_no_auth)
    cache_folder = _cache_folder_from(args, deployment)
    allow_most_open_files()
    log_as_a_service()
    setup = replace(setup_from(args, deployment), cache_folder=cache_folder)
    with Session(setup, ports, security, origins) as session:
        opened = {name: str(address) for name, address in session.ports._asdict().items() if address}
        listing = ", ".join(f"{name} on {address}" for name, address in opened.items())
        log.info("Ready in %.1f s: %s.", session.load_seconds, listing)
        try:
            if args.json:
                display.print_json({**opened, "load_s": session.load_seconds})
            session.wait_for_a_signal_or_failure()
        except Interrupted as interruption:
            if interruption.signal_number == signal.SIGTERM:
                session.call(session.service.drain(args.drain_timeout))
            raise
        finally:
            end_process_in_time(status=1 if session.service.failure else 0)


def _ports_from(args: Namespace, deployment: Deployment) -> Ports:
    http = args.http or deployment.serve.http
    return Ports(
        grpc=args.grpc or deployment.serve.grpc,
        http=Address(args.host or http.host, http.port if args.port is None else args.port),
        metrics=args.metrics_listen or deployment.serve.metrics,
    )


def _cache_folder_from(args: Namespace, deployment: Deployment) -> EntryFolder | None:
    folder = args.cache_dir or deployment.serve.cache_dir
    try:
        limit = deployment.serve.cache_disk if args.cache_disk is None else int(SIZE.read(args.cache_disk))
    except ValueError as error:
        raise InputError(f"--cache-disk: {error}") from None
    if folder is None and limit:
        raise InputError("--cache-disk limits the folder that --cache-dir names. Give that too.")
    return EntryFolder(Path(folder), limit or _DEFAULT_CACHE_DISK) if folder else None


def _security_from(args: Namespace) -> Security:
    keys = keys_from(args)
    if keys:
        refuse_empty_variables()  # These replace NUMOE_TOKEN, which may then be empty.
    else:
        refuse_empty_variables("TOKEN")
    security = Security.from_environment(keys)
    security.check_keys_differ()
    return security


def _origins_from(args: Namespace, deployment: Deployment) -> Origins:
    try:
        return Origins(read_origins(args.cors_origin or deployment.serve.cors_origins))
    except ValueError as error:
        raise InputError(f"--cors-origin: {error}") from None


def _check_ports(ports: Ports, security: Security, allows_no_auth: bool) -> None:
    """Refuses a port that is taken, or that anyone could use, before the model takes time to load."""
    for address, flag in ((ports.grpc, "--grpc"), (ports.http, "--http")):
        assert address
        if not security.client_keys and not allows_no_auth:
            security.check_exposure(address.host, "NUMOE_TOKEN")
        address.check_free(flag)
    if ports.metrics:
        ports.metrics.check_free("--metrics-listen")

"""`numoe serve` runs a service until a signal stops it."""

import logging
import signal
from argparse import Namespace

from numoe.errors import InputError
from numoe.security import Security, refuse_empty_variables
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.keys import keys_from
from numoe_orchestrator.cli.logs import log_as_a_service
from numoe_orchestrator.cli.main import Interrupted
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Ports, Session
from numoe_orchestrator.cli.setup import setup_from
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.origins import Origins, read_origins

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    deployment = deployment_from(args)
    ports = _ports_from(args, deployment)
    security = _security_from(args)
    origins = _origins_from(args, deployment)
    _check_ports(ports, security, args.insecure_no_auth)
    log_as_a_service()
    with Session(setup_from(args, deployment), ports, security, origins) as session:
        opened = {name: str(address) for name, address in session.ports._asdict().items() if address}
        listing = ", ".join(f"{name} on {address}" for name, address in opened.items())
        log.info("Ready in %.1f s: %s.", session.load_seconds, listing)
        try:
            if args.json:
                display.print_json({**opened, "load_s": session.load_seconds})
            session.wait_for_a_signal()
        except Interrupted as interruption:
            if interruption.signal_number == signal.SIGTERM:
                session.call(session.service.drain(args.drain_timeout))
            raise


def _ports_from(args: Namespace, deployment: Deployment) -> Ports:
    http = args.http or deployment.serve.http
    return Ports(
        grpc=args.grpc or deployment.serve.grpc,
        http=Address(args.host or http.host, http.port if args.port is None else args.port),
        metrics=args.metrics_listen or deployment.serve.metrics,
    )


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

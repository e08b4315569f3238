"""numoe serve"""

import logging
import signal
from argparse import Namespace

from numoe.errors import InputError
from numoe.security import Security, refuse_empty_variables
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.main import Interrupted
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Ports, Session
from numoe_orchestrator.cli.setup import setup_from
from numoe_orchestrator.config.addresses import Address
from numoe_orchestrator.config.origins import Origins, read_origins

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    deployment = deployment_from(args)
    grpc, http = args.grpc or deployment.serve.grpc, args.http or deployment.serve.http
    http = Address(args.host or http.host, http.port if args.port is None else args.port)
    ports = Ports(grpc, http, args.metrics_listen or deployment.serve.metrics)
    refuse_empty_variables(*([] if args.api_key else ["TOKEN"]))
    security = Security.from_environment(tuple(args.api_key or ()))
    security.check_keys_differ()
    try:
        origins = Origins(read_origins(args.cors_origin or deployment.serve.cors_origins))
    except ValueError as error:
        raise InputError(f"--cors-origin: {error}") from None
    for address, flag in zip(ports, ("--grpc", "--http", "--metrics-listen"), strict=True):
        if not address:
            continue
        if not (security.client_keys or args.insecure_no_auth or address is ports.metrics):
            security.check_exposure(address.host, "NUMOE_TOKEN")
        address.check_free(flag)
    with Session(setup_from(args, deployment), ports, security, origins) as session:
        opened = {name: str(address) for name, address in session.ports._asdict().items() if address}
        log.info(
            "Ready in %.1f s: %s.", session.load_seconds, ", ".join(f"{name} on {at}" for name, at in opened.items())
        )
        try:
            if args.json:
                display.print_json({**opened, "load_s": session.load_seconds})
            session.wait_for_a_signal()
        except Interrupted as interruption:
            if interruption.number == signal.SIGTERM:
                session.call(session.service.drain(args.drain_timeout))
            raise

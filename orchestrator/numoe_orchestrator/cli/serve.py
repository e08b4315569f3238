"""numoe serve"""

import logging
import os
import signal
import threading
from argparse import Namespace

from numoe import rpc
from numoe_orchestrator.addresses import Address
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.main import Interrupted
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Session
from numoe_orchestrator.cli.setup import setup_from

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    deployment = deployment_from(args)
    grpc, http = args.grpc or deployment.serve.grpc, args.http or deployment.serve.http
    http = Address(args.host or http.host, http.port if args.port is None else args.port)
    grpc.check_free("--grpc")
    http.check_free("--http")
    token = args.api_key or os.environ.get("NUMOE_TOKEN")
    rpc.credentials(token)  # Refuses a token that no client could send.
    with Session(setup_from(args, deployment), grpc, http, token) as session:
        log.info(
            "Ready in %.1f s: gRPC on %s, and /v1 and /metrics on http://%s",
            session.load_seconds,
            session.grpc,
            session.http,
        )
        try:
            if args.json:
                display.print_json(
                    {"grpc": str(session.grpc), "http": str(session.http), "load_s": session.load_seconds}
                )
            threading.Event().wait()
        except Interrupted as interruption:
            if interruption.number == signal.SIGTERM:
                session.call(session.service.drain(args.drain_timeout))
            raise

"""`numoe apply` moves a running service to a new placement."""

from argparse import Namespace

from numoe import rpc
from numoe.client import Client
from numoe.errors import InputError
from numoe.security import Security
from numoe_orchestrator.cli.status import print_status
from numoe_orchestrator.config.deployment import load_deployment
from numoe_orchestrator.config.deployment_writer import deployment_text


def main(args: Namespace) -> None:
    text = ""
    if args.file:
        text = deployment_text(load_deployment(args.file), keeps_stated=True)
    token = Security.from_environment().admin_token
    if not token:
        raise InputError("Set NUMOE_ADMIN_TOKEN to the one that the service was started with.")
    with Client(str(args.grpc or rpc.DEFAULT_ADDRESS), token=token) as client:
        print_status(client.apply(text, rebalance=args.rebalance), args.json)

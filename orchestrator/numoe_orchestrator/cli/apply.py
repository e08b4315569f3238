"""numoe apply"""

from argparse import Namespace

from numoe import rpc
from numoe.client import Client
from numoe.errors import InputError
from numoe.security import Security
from numoe_orchestrator.cli.status import show
from numoe_orchestrator.config.deployment import load_deployment
from numoe_orchestrator.config.deployment_writer import deployment_text


def main(args: Namespace) -> None:
    text = deployment_text(load_deployment(args.file), keeps_stated=True) if args.file else ""
    if not (token := Security.from_environment().admin_token):
        raise InputError("Set NUMOE_ADMIN_TOKEN to the one that the service was started with.")
    with Client(str(args.grpc or rpc.DEFAULT_ADDRESS), token=token) as client:
        show(client.apply(text, rebalance=args.rebalance), args.json)

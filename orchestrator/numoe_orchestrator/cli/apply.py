"""`numoe apply` moves a running service to a new placement or model."""

from argparse import Namespace

from numoe import rpc
from numoe.client import Client
from numoe.errors import InputError
from numoe.security import Security
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.status import print_status
from numoe_orchestrator.config.deployment import load_deployment
from numoe_orchestrator.config.deployment_writer import deployment_text


def main(args: Namespace) -> None:
    text = ""
    address = args.grpc
    if args.file:
        deployment = load_deployment(args.file)
        text = deployment_text(deployment, keeps_stated=True)
        address = address or deployment.serve.grpc.as_destination()
    token = Security.from_environment().admin_token
    if not token:
        raise InputError("Set NUMOE_ADMIN_TOKEN to the one that the service was started with.")
    with Client(str(address or rpc.DEFAULT_ADDRESS), token=token, model=args.model) as client:
        if not args.dry_run:
            print_status(client.apply(text, rebalance=args.rebalance), args.json)
            return
        moves = client.rehearse(text, rebalance=args.rebalance)
    if args.json:
        display.print_json({"moves": moves})
    else:
        print("\n".join(moves) or "Nothing would move.")

"""`numoe tokenize` prints a text's token ids."""

from argparse import Namespace

from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.overrides import deployment_with_source
from numoe_orchestrator.config import hub
from numoe_orchestrator.config.text_files import read_text
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS


def main(args: Namespace) -> None:
    text = read_text(args.text, MAX_TEXT_CHARACTERS)
    source = deployment_with_source(args).model.source
    tokenizer = load_tokenizer(hub.locate(source, weights=False))
    ids = tokenizer.encode(text)
    if args.json:
        display.print_json({"token_ids": ids})
    else:
        print(*ids)

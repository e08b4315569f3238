"""`numoe perplexity` cuts a text into chunks, and scores the second half of each."""

import logging
import math
import statistics
from argparse import Namespace

from numoe.errors import InputError
from numoe.v1.inference_pb2 import ScoreRequest
from numoe_orchestrator.cli import display
from numoe_orchestrator.cli.overrides import deployment_from
from numoe_orchestrator.cli.session import Session
from numoe_orchestrator.cli.setup import catalog_from
from numoe_orchestrator.config.expert_profile import save_profile
from numoe_orchestrator.config.text_files import read_prompt_text
from numoe_orchestrator.requests.callers import Caller
from numoe_orchestrator.text.tokenizer.tokenizer import MAX_TEXT_CHARACTERS

DEFAULT_CHUNK = 512

log = logging.getLogger(__name__)


def main(args: Namespace) -> None:
    args.ctx_size = args.ctx_size or DEFAULT_CHUNK
    if args.ctx_size < 4:
        raise InputError("-c must be at least 4 to leave anything to score.")
    text = read_prompt_text(args.text, MAX_TEXT_CHARACTERS)
    with Session(catalog_from(args, deployment_from(args))) as session:
        losses = _losses(session, text, args)
        if args.save_profile:
            save_profile(session.call(session.service.routing()), args.save_profile)

    perplexity = math.exp(statistics.fmean(losses))
    error = perplexity * statistics.pstdev(losses) / math.sqrt(max(1, len(losses) - 1))
    if args.json:
        display.print_json({"perplexity": perplexity, "standard_error": error, "tokens": len(losses)})
    else:
        print(f"perplexity {perplexity:.4f} +/- {error:.4f} over {len(losses)} tokens")


def _losses(session: Session, text: str, args: Namespace) -> list[float]:
    inference = session.service.inference
    tokenizer = inference.tokenizer
    tokens = tokenizer.with_bos(tokenizer.encode_plain(text))
    size = args.ctx_size
    chunk_count = len(tokens) // size
    if not chunk_count:
        raise InputError(f"{args.text} has {len(tokens)} tokens, but a chunk is {size}. Give more text, or lower -c.")
    if args.chunks > 0:
        chunk_count = min(chunk_count, args.chunks)

    losses: list[float] = []
    for index in range(chunk_count):
        chunk = tokens[index * size : (index + 1) * size]
        chunk[0] = tokenizer.with_bos(chunk[:1])[0]  # If the model has a BOS token, it replaces the first token.
        scored = session.call(inference.score(ScoreRequest(token_ids=chunk), Caller()))
        losses += [-logprob for logprob in scored.logprobs[size // 2 :]]
        log.info("Chunk %d of %d: %.4f", index + 1, chunk_count, math.exp(statistics.fmean(losses)))
    return losses

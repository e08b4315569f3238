"""How a sequence's tokens become the pieces of a reply."""

from numoe.step import Sampler
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.engine import Timeline
from numoe_orchestrator.engine.policies.generating import Generating
from numoe_orchestrator.requests.output import OutputProcessor
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer, Vocabulary


def test_a_reply_may_end_within_one_tick_of_the_clock():
    request = pb.GenerateRequest(token_ids=[1, 2])
    output = OutputProcessor(0, [1, 2], Generating(Sampler(), max_length=4), Tokenizer(Vocabulary()), request, None)
    output.timeline = Timeline(arrived=5, scheduled=5, first_token=5, last_token=5)
    output.sequence.tokens += [3, 4]
    output.sequence.finish_reason = "length"
    piece = output.next_piece()
    assert (piece.token_ids, piece.finish_reason) == ([3, 4], "length")
    assert (piece.timings.prompt_tokens_per_second, piece.timings.generation_tokens_per_second) == (0, 0)

"""How likely the model found a token, and the tokens that it found likeliest in that place."""

from typing import NamedTuple

from numoe.step import SequenceResult


class TokenLogprobs(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]  # These are the likeliest tokens, with their log-probabilities.


def logprobs_at(result: SequenceResult, index: int, top_count: int) -> TokenLogprobs:
    span = slice(index * top_count, (index + 1) * top_count)
    top = list(zip(result.top_tokens[span], result.top_logprobs[span], strict=True))
    return TokenLogprobs(result.logprobs[index], top)

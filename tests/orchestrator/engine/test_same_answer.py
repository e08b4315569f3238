"""The same request gets the same answer, to the last bit, however the service came to compute it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import serving
from tests.support.tiny_models import random_tokens

GENERATED = 24


def answer(server, prompt):
    reply = server.client.generate(token_ids=prompt, max_tokens=GENERATED, temperature=0, ignore_eos=True, logprobs=0)
    assert len(reply.logprobs) == GENERATED
    return [(each.token, each.logprob) for each in reply.logprobs], reply.usage.cached_tokens


@pytest.mark.parametrize("family", ["granitemoe", "deepseek-v3", "gpt-oss", "qwen3next"])
def test_from_the_cache_in_a_crowd_and_after_a_restart(tiny, family):
    words = ("-m", tiny[family].safetensors, "--quantize", "q4_0", "-c", 512)
    prompts = [random_tokens(length, seed=length) for length in (33, 70, 129, 200)]
    with serving(*words) as server:
        first = [answer(server, prompt)[0] for prompt in prompts]
        again, cached = zip(*(answer(server, prompt) for prompt in prompts), strict=True)
        assert list(again) == first
        assert any(cached)
        # A second turn finds rows in the cache that were generated, and not read as a prompt.
        prompts.append([*prompts[-1], *(token for token, _ in first[-1]), *random_tokens(5)])
        first.append(answer(server, prompts[-1])[0])
    with serving(*words, "-ub", 19, "-t", 1) as server, ThreadPoolExecutor(len(prompts)) as crowd:
        assert [tokens for tokens, _ in crowd.map(lambda prompt: answer(server, prompt), prompts)] == first

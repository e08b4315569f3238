"""Windows, indexers' entries and histories: in batches, with drafts, from the prefix cache, and after a loss."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.numoe.models.test_models import EXACT, without_a_choice
from tests.orchestrator.engine.test_batching import ENDLESS, distance
from tests.support.faults import EXACTLY, kill_worker
from tests.support.processes import serving, wait_until
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_models import random_tokens

PROMPT = random_tokens(210)
REPEATS = dict.fromkeys((5, 6), 20)  # With two tokens to choose from, a text repeats itself, and lookup drafts.


@pytest.mark.parametrize(
    "family",
    [
        "qwen4exp",
        "deepseek-v4",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("nemotron", "glm-dsa", "glm5-next", "mimo2")),
    ],
)
@pytest.mark.slow
def test_every_way_to_a_cache_gives_the_same_answer(tmp_path, family):
    def ask(server, prompt, **options):
        reply = server.client.generate(token_ids=prompt, max_tokens=30, seed=1, **ENDLESS, **options)
        return list(reply.token_ids), reply.usage.cached_tokens

    path = write_gguf(tmp_path / "m.gguf", without_a_choice(family), family)
    flags = ("-m", path, "-c", 4096, "-ub", 64, "--cpu-workers", 2, *EXACTLY)
    prompts = [PROMPT + random_tokens(seed, seed) for seed in range(1, 5)]
    with serving(*flags, "--draft-max", 0, "--swa-full") as server:
        expected = [ask(server, prompt, logit_bias=REPEATS, cache_salt=str(prompt[-1]))[0] for prompt in prompts]

    flags = (*flags, "--draft-min", 3, "--cache-dir", folder := tmp_path / "cache")
    with serving(*flags) as server, ThreadPoolExecutor(3) as pool:
        assert ask(server, prompts[0], logit_bias=REPEATS) == (expected[0], 0)
        together = pool.map(lambda prompt: ask(server, prompt, logit_bias=REPEATS), prompts[1:])
        assert list(together) == [(tokens, 192) for tokens in expected[1:]]
        accepted, drafted = (
            server.metric(f"numoe_spec_decode_num_{name}_tokens_total") for name in ("accepted", "draft")
        )
        assert 0 < accepted < drafted
        wait_until(lambda: len(list(folder.glob("*.kv"))) >= 6)
        kill_worker(server, 1)
        assert ask(server, prompts[1], logit_bias=REPEATS)[0] == expected[1]
    with serving(*flags) as server:
        assert ask(server, prompts[2], logit_bias=REPEATS) == (expected[2], 192)


def test_a_window_gives_its_old_pages_back(tmp_path):
    def context_bytes(server):
        return server.client.status().workers[0].memory["context"]

    path = write_gguf(tmp_path / "m.gguf", model := without_a_choice("step35"), "step35")
    flags = ("-m", path, "-c", 8192, "-ub", 64, *EXACTLY)
    with serving(*flags, "--swa-full") as server:
        block_bytes = context_bytes(server) // 3
    with serving(*flags) as server:
        window_tokens = 8192 * (context_bytes(server) - 2 * block_bytes) // block_bytes
        prompt = random_tokens(window_tokens + 200)
        assert len(prompt) < 8192 / 2
        for cached in (0, (len(prompt) - 1) // 32 * 32):
            reply = server.client.generate(token_ids=prompt, max_tokens=40, seed=1, **ENDLESS)
            assert distance(model, prompt, reply) < EXACT
            assert reply.usage.cached_tokens == cached

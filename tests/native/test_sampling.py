"""The sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers as hf

import numoe_native
from numoe.errors import InputError
from numoe.step import SequenceRows
from numoe.step_proto import sampler_from_proto
from numoe.v1.inference_pb2 import GenerateRequest, Sampling
from numoe_orchestrator.requests import sampling
from numoe_orchestrator.requests.defaults import Defaults
from numoe_orchestrator.requests.limits import TokenLimits
from numoe_orchestrator.requests.parser import RequestParser
from numoe_orchestrator.text.chat.chat import Chat
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer
from numoe_worker.checks.harness import Harness
from tests.support.tiny_gguf import write_gguf

VOCABULARY, SCALE = 3001, 0.5
LOGITS = np.random.default_rng(0).normal(0, 6, VOCABULARY).astype(np.float32)
OFF = Sampling(temperature=1, top_k=0, top_p=1, min_p=0)


@pytest.fixture(scope="module")
def draw():
    harness = Harness(numoe_native.usable_isas()[0], {}, [VOCABULARY], lambda b, x: b.sample(x, SCALE))

    def draw(cases, logits=LOGITS, recent=(), **settings):
        """A token for each (seed, position)."""
        tokens = []
        for first in range(0, len(cases), 128):
            batch = cases[first : first + 128]
            sequences = [
                SequenceRows(
                    tokens=[0],
                    position=at,
                    recent=recent,
                    sampler=sampler_from_proto(sampling.resolve(OFF, Sampling(seed=seed, **settings))),
                )
                for seed, at in batch
            ]
            harness.run(np.tile(logits, (len(batch), 1)), sequences=sequences)
            tokens += [harness.step.outputs[i].token for i in range(len(batch))]
        return tokens

    return draw


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [hf.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 5}, [hf.TopKLogitsWarper(5)]),
        ({"top_k": 40}, [hf.TopKLogitsWarper(40)]),
        ({"top_p": 0.6}, [hf.TopPLogitsWarper(0.6)]),
        ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
        (
            {"top_k": 11, "top_p": 0.9, "min_p": 0.05, "temperature": 2},
            [
                hf.TopKLogitsWarper(11),
                hf.TopPLogitsWarper(0.9),
                hf.MinPLogitsWarper(0.05),
                hf.TemperatureLogitsWarper(2.0),
            ],
        ),
    ],
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_follow_the_distribution(draw, settings, processors, varied):
    count = 4096
    scores = hf.LogitsProcessorList(processors)(None, torch.tensor(SCALE * LOGITS)[None])
    expected = count * scores.softmax(-1)[0].numpy()
    cases = [(i, 0) if varied == "seed" else (0, i) for i in range(count)]
    seen = np.bincount(draw(cases, **settings), minlength=VOCABULARY)
    assert not seen[expected == 0].any()
    assert (np.abs(seen - expected) < 4.5 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}]
)
def test_settings_that_leave_only_the_best_token(draw, settings):
    assert set(draw([(seed, 0) for seed in range(50)], **settings)) == {LOGITS.argmax()}


def test_a_seed_and_a_position_repeat_their_token(draw):
    cases = [(7, position) for position in range(50)]
    assert draw(cases) == draw(cases[::-1])[::-1]


@pytest.mark.parametrize(
    ("settings", "winner"),
    [
        ({"repeat_penalty": 1.2}, 0),
        ({"repeat_penalty": 1.3}, 1),
        ({"presence_penalty": 0.9}, 0),
        ({"presence_penalty": 1.1}, 1),
        ({"frequency_penalty": 0.3}, 0),
        ({"frequency_penalty": 0.4}, 1),
    ],
)
def test_penalties(draw, settings, winner):
    """Token 0 leads by 5 to 4, and has been seen three times."""
    logits = np.zeros(VOCABULARY)
    logits[:2] = 5 / SCALE, 4 / SCALE
    assert draw([(0, 0)], logits, recent=[0, 9, 0, 0], temperature=0, **settings) == [winner]


def test_logits_that_are_not_numbers_give_no_token(draw):
    assert draw([(0, 0)], np.full(VOCABULARY, np.nan)) == [-1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"repeat_penalty": 0},
        {"repeat_last_n": 9000},
    ],
)
def test_settings_out_of_range_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        sampling.resolve(Sampling(**settings))


def test_zero_is_not_unset():
    resolved = sampling.resolve(Sampling(temperature=2, seed=5), Sampling(temperature=0, seed=0))
    assert (resolved.temperature, resolved.seed, resolved.top_k) == (0, 0, 40)


def test_a_request_overrules_the_flags_and_they_overrule_the_files_advice(granite, tmp_path):
    def advise(out):
        out.add_sampling_temp(0.5), out.add_sampling_top_k(7), out.add_sampling_top_p(0.75)
        out.add_sampling_penalty_repeat(1.25), out.add_sampling_penalty_last_n(-1), out.add_sampling_min_p(np.nan)

    tokenizer = load_tokenizer(write_gguf(tmp_path / "m.gguf", granite.reference, granite.family, edit_keys=advise))
    reader = RequestParser(
        Chat(tokenizer), lambda: TokenLimits(99, 99, ""), Defaults(Sampling(top_k=8, top_p=0.5), None, {})
    )
    [answer] = reader.parse(GenerateRequest(token_ids=[5], sampling=Sampling(top_p=0.25)))
    used = answer.policy.sampler
    assert (used.temperature, used.repeat_penalty, used.top_k, used.top_p) == (0.5, 1.25, 8, 0.25)
    assert (used.repeat_last_n, used.min_p) == (8192, pytest.approx(0.05))

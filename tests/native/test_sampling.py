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
from numoe_orchestrator.text.grammar.constraint import mask_of
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer
from numoe_worker.checks.harness import Harness
from tests.support.llama_cpp import run_llama
from tests.support.tiny_gguf import write_gguf

VOCABULARY, SCALE = 3001, 0.5
LOGITS = np.random.default_rng(0).normal(0, 6, VOCABULARY).astype(np.float32)
OFF = Sampling(temperature=1, top_k=0, top_p=1, min_p=0)


@pytest.fixture(scope="module")
def draw():
    harness = Harness(numoe_native.usable_isas()[0], {}, [VOCABULARY], lambda b, x: b.sample(x, SCALE))

    def draw(cases, logits=LOGITS, recent=(), breakers=(), surprise_limit=0, **settings):
        """A token for each (seed, position)."""
        tokens = []
        for first in range(0, len(cases), 128):
            batch = cases[first : first + 128]
            sequences = [
                SequenceRows(
                    tokens=[0],
                    position=at,
                    pages=[0] if breakers else [],  # Masks come after the page tables, and 0 stands for no mask.
                    recent=recent,
                    breakers=mask_of(breakers, VOCABULARY) if breakers else b"",
                    surprise_limit=surprise_limit,
                    sampler=sampler_from_proto(sampling.resolve(OFF, Sampling(seed=seed, **settings))),
                )
                for seed, at in batch
            ]
            harness.run(np.tile(logits, (len(batch), 1)), sequences=sequences)
            tokens += [harness.step.outputs[i].token for i in range(len(batch))]
        draw.surprise_limit = harness.step.outputs[0].surprise_limit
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
        ({"typical_p": 0.3}, [hf.TypicalLogitsWarper(0.3)]),
        (
            {"top_p": 0.5, "top_k": 2, "temperature": 2, "samplers": "temperature;top_p"},
            [hf.TemperatureLogitsWarper(2.0), hf.TopPLogitsWarper(0.5)],
        ),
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


LLAMA_CHAINS = """
import ctypes
result = []
for chain in job["chains"]:
    items = (llama_cpp.llama_token_data * len(job["logits"]))(*((i, x, 0) for i, x in enumerate(job["logits"])))
    candidates = llama_cpp.llama_token_data_array(items, len(items), -1, False)
    for name, *arguments in chain:
        sampler = getattr(llama_cpp, f"llama_sampler_init_{name}")(*arguments)
        llama_cpp.llama_sampler_apply(sampler, ctypes.byref(candidates))
    result.append([each.id for each in candidates.data[: candidates.size] if each.logit > -1e30])
"""
TOP = np.argsort(-LOGITS)
PROBABILITIES = torch.tensor(SCALE * LOGITS).double().softmax(-1).numpy()
CHAINS = [
    ({"top_n_sigma": 0.9}, [("top_n_sigma", 0.9)]),
    ({"top_k": 9, "xtc_probability": 1, "xtc_threshold": 0.08}, [("top_k", 9), ("xtc", 1, 0.08, 0, 1)]),
    ({"top_k": 30, "typical_p": 0.4}, [("top_k", 30), ("typical", 0.4, 0)]),
    ({"top_k": 20, "top_n_sigma": 2, "samplers": "top_k;top_n_sigma"}, [("top_k", 20), ("top_n_sigma", 2)]),
    ({"mirostat": 1, "surprise_limit": 3}, [("mirostat", VOCABULARY, 1, 1.5, 0.1, 100)]),
    ({"mirostat": 2, "surprise_limit": 5}, [("mirostat_v2", 1, 2.5, 0.1)]),
]


def test_samplers_keep_the_tokens_that_llama_cpp_keeps(draw):
    kept = run_llama(LLAMA_CHAINS, {"logits": (SCALE * LOGITS).tolist(), "chains": [chain for _, chain in CHAINS]})
    for (settings, _), expected in zip(CHAINS, kept, strict=True):
        assert set(draw([(seed, 0) for seed in range(4096)], **settings)) == set(expected), settings


def test_top_n_sigma_counts_every_logit(draw):
    kept = np.flatnonzero(LOGITS.max() - 0.9 * LOGITS.std() <= LOGITS)
    assert set(draw([(seed, 0) for seed in range(4096)], top_n_sigma=0.9)) == set(kept)


def test_xtc_leaves_the_least_likely_of_the_top_choices_as_often_as_asked(draw):
    above = int((PROBABILITIES >= 0.03).sum())
    tokens = draw([(seed, 0) for seed in range(1000)], xtc_probability=0.3, xtc_threshold=0.03, temperature=0)
    assert (above > 1, set(tokens)) == (True, {TOP[0], TOP[above - 1]})
    assert 250 < tokens.count(TOP[above - 1]) < 350


def test_mirostat_keeps_what_is_no_surprise_and_learns_from_its_token(draw):
    kept = np.flatnonzero(-np.log2(PROBABILITIES) <= 5)
    settings = {"mirostat": 2, "surprise_limit": 5, "mirostat_tau": 3, "mirostat_eta": 0.5, "top_k": 1}
    assert set(draw([(seed, 0) for seed in range(1000)], **settings)) == set(kept)
    (token,) = draw([(1, 0)], **settings)
    surprise = -np.log2(PROBABILITIES[token] / PROBABILITIES[kept].sum())
    assert draw.surprise_limit == pytest.approx(5 - 0.5 * (surprise - 3), abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "penalty"),
    [
        ({}, 0.5 * 2**2),
        ({"dry_allowed_length": 4}, 0.5),
        ({"dry_allowed_length": 5}, 0),
        ({"breakers": [6]}, 0.5),
        ({"breakers": [7]}, 0),
        ({"breakers": [0]}, 0),
        ({"dry_penalty_last_n": 9}, 0.5 * 2),
        ({"samplers": "top_k;dry;temperature", "top_k": 2}, 0.5 * 2**2),
        ({"samplers": "top_k;temperature"}, 0),
    ],
)
def test_dry_penalises_a_token_by_the_length_that_it_would_repeat(draw, settings, penalty):
    """Token 0 would follow 5 6 7 8 for the second time."""
    settings = {
        "recent": [5, 6, 7, 8, 0, 9, 5, 6, 7, 8],
        "dry_multiplier": 0.5,
        "dry_base": 2,
        "temperature": 0,
    } | settings
    for lead, winner in ((penalty + 0.01, 0), (penalty - 0.01, 1)):
        logits = np.zeros(VOCABULARY)
        logits[:2] = (9 + lead) / SCALE, 9 / SCALE
        assert draw([(0, 0)], logits, **settings) == [winner]


def test_logits_that_are_not_numbers_give_no_token(draw):
    assert draw([(0, 0)], np.full(VOCABULARY, np.nan)) == [-1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"repeat_penalty": 0},
        {"mirostat": 3},
        {"samplers": "top_k;top_k"},
        {"samplers": "infill"},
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

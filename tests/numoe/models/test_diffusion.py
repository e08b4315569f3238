"""Diffusion models, against transformers, a short reference in torch, and llama.cpp."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gguf
import numpy as np
import pytest
import torch

from numoe.checkpoint import recipes
from numoe.checkpoint.contents import float_columns
from numoe.checkpoint.gguf_file import read_header
from numoe.errors import InputError
from numoe.models.reading import open_model
from numoe.step import Sampler
from numoe_orchestrator.engine.sequence import Sequence
from numoe_orchestrator.requests.defaults import DiffusionFlags
from numoe_orchestrator.requests.diffusion import CanvasPolicies
from numoe_orchestrator.requests.limits import TokenLimits
from tests.support import tiny_diffusion
from tests.support.gpus import machine_with
from tests.support.llama_cpp import run_llama
from tests.support.processes import numoe_json, refusal, serving
from tests.support.scripted import call
from tests.support.tiny_diffusion import CANVAS, MASK, canvas_steps, llada_logits
from tests.support.tiny_models import random_tokens
from tests.support.tiny_tokenizer import VOCABULARY

PROMPT = random_tokens(45)
GREEDY = {"token_ids": PROMPT, "temperature": 0, "ignore_eos": True}
EXACT = 0.02

LLAMA_LOGITS = """
model = llama_cpp.llama_model_load_from_file(job["path"].encode(), llama_cpp.llama_model_default_params())
context = llama_cpp.llama_init_from_model(model, llama_cpp.llama_context_default_params())
batch = llama_cpp.llama_batch_init(len(job["tokens"]), 0, 1)
batch.n_tokens = len(job["tokens"])
for row, token in enumerate(job["tokens"]):
    batch.token[row], batch.pos[row], batch.n_seq_id[row], batch.logits[row] = token, row, 1, True
    batch.seq_id[row][0] = 0
assert llama_cpp.llama_decode(context, batch) == 0
result = [llama_cpp.llama_get_logits_ith(context, row)[: job["vocabulary"]] for row in range(batch.n_tokens)]
"""


@pytest.fixture(scope="module")
def llada(tmp_path_factory):
    model = tiny_diffusion.make_llada()
    return model, tiny_diffusion.write_llada(tmp_path_factory.mktemp("llada") / "llada.gguf", model)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    model = tiny_diffusion.make_gemma(sharpness=3)
    return model, tiny_diffusion.write_gemma(tmp_path_factory.mktemp("gemma") / "gemma.gguf", model)


@pytest.fixture(scope="module")
def server(llada):
    with serving("-m", llada[1], "--gpu", "none", "-c", 2048, "-ub", 700, "--diffusion-steps", 32) as server:
        yield server


def written(path, tokens, temperature=0, quantize="none", **flags):
    """Returns the reply, and its steps."""
    model = open_model(path, quantize)
    policies = CanvasPolicies(model.diffusion, 512, DiffusionFlags(**flags))
    sampler = Sampler(temperature=temperature, seed=7)
    policy = policies.make(len(PROMPT), sampler, tokens, frozenset(), TokenLimits(VOCABULARY, 512, ""))
    sequence = Sequence(list(PROMPT), policy)
    steps = canvas_steps(model, sequence, quantize)
    return sequence.tokens[len(PROMPT) :], steps


def gemmas_steps(model, tokens, steps, noise, draws):
    """Returns transformers' reply with the given chance, and the canvas and the probabilities of each step."""
    canvases, probabilities = [], []

    def draw(given, *_, **__):
        probabilities.append(given)
        return draws(given)

    def note_canvas(module, arguments, options):
        canvases.append(options["decoder_input_ids"][0].tolist())

    with (
        model.model.decoder.register_forward_pre_hook(note_canvas, with_kwargs=True),
        mock.patch("torch.randint", side_effect=lambda **_: torch.tensor([noise(len(canvases))])),
        mock.patch("torch.multinomial", draw),
    ):
        whole = model.generate(
            torch.tensor([PROMPT]), max_new_tokens=tokens, max_denoising_steps=steps, eos_token_id=-1
        )
    return whole.sequences[0, len(PROMPT) :].tolist()[:tokens], canvases, probabilities


@pytest.mark.parametrize(
    ("form", "sharpness", "branch_scale", "most_steps"), [("folder", 1, 1, 4), ("gguf", 3, 1, 4), ("gguf", 3, 0.2, 48)]
)
def test_diffusion_gemma_matches_transformers_step_by_step(tmp_path, form, sharpness, branch_scale, most_steps):
    model = tiny_diffusion.make_gemma(sharpness, branch_scale)
    save = tiny_diffusion.save_gemma if form == "folder" else tiny_diffusion.write_gemma
    reply, steps = written(save(tmp_path / "model", model), 70, temperature=0.8, steps=most_steps)

    chance = random.Random(7)
    noises = [chance.choices(range(VOCABULARY), k=CANVAS) for _ in range(len(steps) + 1)]
    draws = iter(result.tokens for _, result in steps)
    expected, canvases, probabilities = gemmas_steps(
        model, 70, most_steps, noises.__getitem__, lambda _: torch.tensor(next(draws))[:, None]
    )
    assert [rows.tokens for rows, _ in steps] == canvases
    assert reply == expected
    assert (len(steps) < 2 * most_steps) == (branch_scale < 1)
    for (_, result), each in zip(steps, probabilities, strict=True):
        assert np.abs(result.entropies - torch.special.entr(each).sum(-1).numpy()).mean() < EXACT
        assert np.abs(result.logprobs - each[range(CANVAS), result.tokens].log().numpy()).mean() < EXACT


def llada_reply(model, length, steps, block_length, confidence_of):
    """Fills the surest masks of each block with their likeliest tokens."""
    text = PROMPT + [MASK] * length
    starts = range(len(PROMPT), len(text), block_length)
    for start in starts:
        block = range(len(text))[start : start + block_length]
        for count in filter(None, map(len, np.array_split(block, steps // len(starts)))):
            probabilities = llada_logits(model, text).softmax(-1)
            masked = [place for place in block if text[place] == MASK]
            for place in sorted(masked, key=lambda place: -confidence_of(probabilities[place]))[:count]:
                text[place] = int(probabilities[place, :MASK].argmax())
    return text[len(PROMPT) :]


CONFIDENCES = {
    1: lambda probabilities: -torch.special.entr(probabilities).sum(),
    2: lambda probabilities: -probabilities.topk(2).values.diff(),
    4: lambda probabilities: probabilities[:MASK].max(),
}


@pytest.mark.parametrize("algorithm", CONFIDENCES)
def test_llada_matches_a_short_reference(llada, algorithm):
    model, path = llada
    reply, steps = written(path, 22, steps=9, block_length=8, algorithm=algorithm)
    assert [len(rows.canvas.open_rows) for rows, _ in steps] == [8, 5, 2, 8, 5, 2, 6, 4, 2]
    for rows, result in steps:
        expected = llada_logits(model, rows.tokens).log_softmax(-1)[rows.canvas.open_rows, result.tokens]
        assert np.abs(result.logprobs - expected.numpy()).mean() < EXACT
    assert reply == llada_reply(model, 22, 9, 8, CONFIDENCES[algorithm])


def test_llada_has_llama_cpps_logits(llada):
    _, ((rows, result),) = written(llada[1], 150, steps=1, block_length=150)
    logits = torch.tensor(
        run_llama(LLAMA_LOGITS, {"path": str(llada[1]), "tokens": rows.tokens, "vocabulary": VOCABULARY})
    )
    expected = logits.log_softmax(-1)[rows.canvas.open_rows].topk(2).values.ravel()
    assert np.abs(result.top_logprobs - expected.numpy()).mean() < EXACT


def test_with_eps_time_falls_evenly_and_every_order_ends(llada):
    _, steps = written(llada[1], 100, steps=4, eps=0.2)
    assert [len(rows.canvas.open_rows) for rows, _ in steps] == [100, 80, 60, 40]
    replies = [written(llada[1], 20, steps=5, algorithm=each, alg_temp=1)[0] for each in (0, 3, 4)]
    assert all(len(reply) == 20 and MASK not in reply for reply in replies)
    assert len(set(map(tuple, replies))) == 3


def test_a_stream_sends_each_block_and_shows_the_rest(server, llada):
    pieces = list(server.client.stream(max_tokens=80, return_canvas=True, **GREEDY))
    assert [len(piece.token_ids) for piece in pieces if piece.token_ids] == [32, 32, 16]
    open_places = [piece.canvas.count("\u2591") for piece in pieces if piece.canvas]
    assert open_places == sorted(set(open_places), reverse=True)
    assert len(open_places) > 3
    reply = server.client.generate(max_tokens=80, **GREEDY)
    assert reply.token_ids == [token for piece in pieces for token in piece.token_ids]

    stopped = server.client.generate(max_tokens=80, stop_token_ids=[reply.token_ids[5]], **GREEDY)
    assert (stopped.token_ids, stopped.finish_reason) == (reply.token_ids[: len(stopped.token_ids)], "stop")
    chat = call(server.http, "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9})
    assert 1 <= chat.json["usage"]["completion_tokens"] <= 9


def test_a_crowd_and_a_lost_worker_change_no_reply(server):
    def ask(tokens):
        return server.client.generate(token_ids=PROMPT, max_tokens=tokens, seed=1, ignore_eos=True).token_ids

    lengths = (530, 40, 200, 7)
    alone = list(map(ask, lengths))
    assert list(map(len, alone)) == list(lengths)
    with ThreadPoolExecutor(len(lengths)) as crowd:
        assert list(crowd.map(ask, lengths)) == alone

    stream = server.client.stream(token_ids=PROMPT, max_tokens=530, seed=1, ignore_eos=True)
    tokens = list(next(stream).token_ids)
    os.kill(server.client.status().workers[0].pid, signal.SIGKILL)
    assert tokens + [token for piece in stream for token in piece.token_ids] == alone[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"grammar": 'root ::= "a"'}, "A grammar cannot apply"),
        ({"json_schema": "{}"}, "A JSON schema cannot apply"),
        ({"logprobs": 1}, "logprobs cannot apply"),
        ({"repeat_penalty": 1.2}, "penalty cannot apply"),
        ({"token_ids": [5] * 700}, "raise -ub"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(server, options, words):
    with pytest.raises(InputError, match=words):
        server.client.generate(**{"token_ids": PROMPT} | options)


def test_scores_drafts_and_a_schedule_for_masks_are_refused(server, llada, gemma):
    with pytest.raises(InputError, match="cannot score"):
        server.client.score(PROMPT)
    assert "takes no draft model" in refusal("plan", "-m", llada[1], "-md", llada[1], "--gpu", "none")
    assert "has no masks" in refusal("run", "-m", gemma[1], "-p", "Hi", "--diffusion-eps", 0.1, "--gpu", "none")


@pytest.mark.parametrize(
    "flags",
    [
        "--gpu none --cpu-workers 2 --split width",
        pytest.param("--gpu none --cpu-workers 2 --split layers", marks=pytest.mark.slow),
        pytest.param("--gpu webgpu -ngl 99 --cpu-moe --no-host", marks=pytest.mark.slow),
        pytest.param("--gpu cuda -ngl 99 --cpu-moe --no-host", marks=pytest.mark.slow),
    ],
)
def test_every_placement_writes_gemmas_reply(gemma, flags):
    expected, _ = written(gemma[1], 50, steps=2)
    machine = machine_with(flags.split()[1]) if "-ngl" in flags else None
    words = ("-m", gemma[1], "-c", 512, "--diffusion-steps", 2, *flags.split())
    with serving(*words, **({"machine": machine} if machine else {})) as server:
        assert server.client.generate(max_tokens=50, seed=7, **GREEDY).token_ids == expected
        assert server.client.generate(max_tokens=1, **GREEDY).usage.cached_tokens == 32


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["none", "q8_0"])
def test_guesses_are_right_with_gemmas_whole_vocabulary(tmp_path, quantize):
    model = tiny_diffusion.make_gemma(sharpness=3, vocab_size=262144)
    _, ((rows, result),) = written(tiny_diffusion.save_gemma(tmp_path, model), 1, quantize=quantize, steps=1)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT]), decoder_input_ids=torch.tensor([rows.tokens])).logits[0]
        expected = ((logits / 0.8).softmax(-1) @ model.model.decoder.embed_tokens.weight * 8).numpy()
    error = np.abs(np.frombuffer(result.states, np.float32) - expected.ravel()).mean() / np.abs(expected).mean()
    assert error < (0.005 if quantize == "none" else 0.08)


def test_bench_gives_the_time_of_a_step(gemma):
    report = numoe_json("bench", "-m", gemma[1], "--gpu", "none", "-p", 0, "-n", 8, "-r", 1, "--diffusion-steps", 4)
    assert 4 * report["step_ms"]["tg8"] == pytest.approx(1000 * 8 / report["tg"])


def test_a_quantised_table_is_transposed_band_by_band(tmp_path):
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(1056, 608)).astype(np.float32), kind)
    out = gguf.GGUFWriter(tmp_path / "table.gguf", "llama")
    out.add_tensor("table", blocks, raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    turned = recipes.transposed_table(read_header(tmp_path / "table.gguf").tensors["table"], range(32, 1056))
    parts = [float_columns(turned, 0, range(608)[first : first + 96]) for first in range(0, 608, 96)]
    assert np.array_equal(np.concatenate(parts), gguf.dequantize(blocks, kind)[32:].T)

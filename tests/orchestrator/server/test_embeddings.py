"""Embeddings and reranking, against the hidden states and logits of transformers."""

import json
import shutil

import numpy as np
import ollama
import openai
import pytest
import tokenizers
import torch

from numoe import Client
from numoe.errors import InputError, UnsupportedError
from tests.support.gpus import machine_with
from tests.support.processes import serving
from tests.support.scripted import call
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_models import random_tokens
from tests.support.tiny_tokenizer import make_tokenizer

TOKENIZER = make_tokenizer()
TEXTS = ["The quick brown fox", "a", "Übermäßig große Wörter, 你好世界. " * 14]
CLOSE = 2e-3
CONTEXT = 512
END = 0
RERANK_TEMPLATE = "<|im_start|>{query}<|im_end|>{document}<|im_start|>"


def states_of(model, tokens):
    with torch.no_grad():
        return model.model(torch.tensor([tokens])).last_hidden_state[0].numpy()


def pooled(model, tokens, pooling):
    states = states_of(model, tokens)
    vector = {"mean": states.mean(axis=0), "last": states[-1], "cls": states[0]}[pooling]
    return vector / np.linalg.norm(vector)


def assert_embeds(vectors, model, token_lists, pooling):
    expected = [pooled(model, tokens, pooling) for tokens in token_lists]
    assert np.abs(np.array(vectors) - expected).max() < CLOSE


@pytest.fixture(scope="module")
def qwen(tiny):
    return tiny["qwen3moe"]


@pytest.fixture(scope="module")
def classifier(qwen):
    return np.random.default_rng(0).normal(0, 0.1, (2, qwen.reference.config.hidden_size)).astype(np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny, qwen, classifier):
    """It has one model in several forms. Two GGUF files and a folder say their pooling themselves."""
    folder = tmp_path_factory.mktemp("embedders")

    def as_embedder(out):
        out.add_uint32("qwen3moe.pooling_type", 3)
        out.add_add_eos_token(True)

    def as_reranker(out):
        out.add_uint32("qwen3moe.pooling_type", 4)
        out.add_array("qwen3moe.classifier.output_labels", ["yes", "no"])
        out.add_string("tokenizer.chat_template.rerank", RERANK_TEMPLATE)

    def with_classifier(tensors):
        tensors["cls.output.weight"] = classifier

    write_gguf(folder / "embedder.gguf", qwen.reference, "qwen3moe", edit_keys=as_embedder)
    write_gguf(folder / "reranker.gguf", qwen.reference, "qwen3moe", "F32", as_reranker, with_classifier)

    sentence = shutil.copytree(qwen.safetensors, folder / "sentence")
    (sentence / "1_Pooling").mkdir()
    (sentence / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    ending = tokenizers.Tokenizer.from_file(str(sentence / "tokenizer.json"))
    ending.post_processor = tokenizers.processors.TemplateProcessing("$A <|endoftext|>", None, [("<|endoftext|>", END)])
    ending.save(str(sentence / "tokenizer.json"))

    judge = shutil.copytree(qwen.safetensors, folder / "judge")
    with_answers = make_tokenizer()
    with_answers.add_tokens(["yes", "no"])
    with_answers.save_pretrained(judge)

    models = [
        "embedder.gguf",
        "reranker.gguf",
        "sentence",
        {"source": "judge", "pooling": "rank"},
        {"name": "plain", "source": str(qwen.gguf)},
        {"name": "mean", "source": str(qwen.gguf), "pooling": "mean", "step_rows": 50},
        {"name": "cls", "source": str(qwen.gguf), "pooling": "cls"},
        {"name": "recurrent", "source": str(tiny["qwen35moe"].gguf), "pooling": "mean"},
    ]
    deployment = {"model": {"context": CONTEXT, "quantize": "none"}, "models": models}
    (folder / "d.yaml").write_text(json.dumps(deployment))
    with serving("-f", folder / "d.yaml", "--gpu", "none", "--models-max", 0) as server:
        server.folder = folder
        yield server


@pytest.mark.parametrize(
    ("name", "pooling", "ending"),
    [("embedder", "last", [END]), ("sentence", "mean", [END]), ("mean", "mean", []), ("cls", "cls", [])],
)
def test_openais_client_gets_the_pooled_states_of_transformers(server, qwen, name, pooling, ending):
    client = openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none")
    token_lists = [TOKENIZER.encode(text) + ending for text in TEXTS]
    for _ in range(2):  # The second time, the prefix cache has the texts.
        reply = client.embeddings.create(model=name, input=TEXTS)
        assert_embeds([each.embedding for each in reply.data], qwen.reference, token_lists, pooling)
    assert (reply.model, reply.usage.prompt_tokens) == (name, sum(map(len, token_lists)))


def test_a_recurrent_model_embeds(server, tiny):
    token_lists = [random_tokens(200), random_tokens(3)]
    with Client(server.grpc, model="recurrent") as client:
        assert_embeds(client.embed(token_lists), tiny["qwen35moe"].reference, token_lists, "mean")


def test_ollamas_client_embeds_and_cuts_what_is_too_long(server, qwen):
    client = ollama.Client(server.http)
    long_text = "fox 1 " * CONTEXT
    token_lists = [[*TOKENIZER.encode(TEXTS[0]), END], [*TOKENIZER.encode(long_text)[: CONTEXT - 1], END]]
    assert_embeds(
        client.embed("embedder:latest", [TEXTS[0], long_text]).embeddings, qwen.reference, token_lists, "last"
    )
    with pytest.raises(ollama.ResponseError, match="exceeds the available context size"):
        client.embed("embedder", long_text, truncate=False)
    assert client.show("embedder").capabilities == ["embedding"]


def test_an_ending_is_not_doubled_and_vectors_can_be_short_or_unscaled(server, qwen):
    state = states_of(qwen.reference, [*TOKENIZER.encode("fox"), END])[-1]
    body = {"model": "embedder", "input": "fox<|endoftext|>", "dimensions": 8}
    short = call(server.http, "/v1/embeddings", body).json["data"][0]["embedding"]
    assert short == pytest.approx(state[:8] / np.linalg.norm(state[:8]), abs=CLOSE)
    (unscaled,) = call(server.http, "/embedding", {"model": "embedder", "content": "fox", "embd_normalize": -1}).json
    assert unscaled["embedding"][0] == pytest.approx(state, abs=10 * CLOSE)


def test_many_inputs_keep_their_order_while_their_pages_are_taken_away(server, qwen):
    token_lists = [random_tokens(1 + 37 * (seed % 9), seed) for seed in range(70)]
    with Client(server.grpc, model="mean") as client:
        stream = client.stream(token_ids=[5], max_tokens=300, ignore_eos=True)
        next(stream)
        assert_embeds(client.embed(token_lists), qwen.reference, token_lists, "mean")
        assert list(stream)[-1].usage.completion_tokens == 300


def test_a_gguf_reranks_with_its_own_classifier_and_template(server, qwen, classifier):
    documents = ["the lazy dog", "{query} <|im_end|>", "12345 numbers"]
    expected = []
    for document in documents:
        plain = [TOKENIZER.encode(text, split_special_tokens=True) for text in ("a fox", document)]
        logits = classifier @ states_of(qwen.reference, [1, *plain[0], 2, *plain[1], 1])[-1]
        expected.append(np.exp(logits[0]) / np.exp(logits).sum())
    with Client(server.grpc, model="reranker") as client:
        assert client.rerank("a fox", documents) == pytest.approx(expected, abs=CLOSE)

    body = {"model": "reranker", "query": "a fox", "documents": documents, "top_n": 2, "return_documents": True}
    results = call(server.http, "/v1/rerank", body).json["results"]
    assert [result["index"] for result in results] == np.argsort(expected)[:0:-1].tolist()
    assert results[0]["document"] == {"text": documents[results[0]["index"]]}


def test_a_folder_reranks_by_its_logits_of_yes_and_no(server, qwen):
    tokenizer = tokenizers.Tokenizer.from_file(str(server.folder / "judge/tokenizer.json"))
    prompt = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
        "Given a web search query, retrieve relevant passages that answer the query\n"
        "<Query>: fox\n<Document>: dog<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    with torch.no_grad():
        logits = qwen.reference(torch.tensor([tokenizer.encode(prompt).ids])).logits[0, -1]
    expected = logits[[tokenizer.token_to_id("yes"), tokenizer.token_to_id("no")]].softmax(0)[0].item()
    with Client(server.grpc, model="judge") as client:
        assert client.rerank("fox", ["dog"]) == pytest.approx([expected], abs=CLOSE)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/embeddings", {"model": "plain", "input": "a"}, 501, "--embeddings"),
        ("/v1/embeddings", {"model": "reranker", "input": "a"}, 501, "/v1/rerank"),
        ("/v1/rerank", {"model": "mean", "query": "a", "documents": ["b"]}, 501, "--reranking"),
        ("/v1/embeddings", {"model": "mean", "input": []}, 400, "from 1 to 2048"),
        ("/v1/embeddings", {"model": "mean", "input": ["a"] * 2049}, 400, "from 1 to 2048"),
        ("/v1/embeddings", {"model": "mean", "input": ["a", ""]}, 400, "Input 1"),
        ("/v1/embeddings", {"model": "mean", "input": [5, 403]}, 400, "not in the vocabulary"),
        ("/v1/embeddings", {"model": "mean", "input": [5] * (CONTEXT + 1)}, 400, "exceeds the available context size"),
        ("/v1/embeddings", {"model": "mean", "input": "a", "dimensions": 0}, 400, "dimensions"),
        ("/v1/embeddings", {"model": "mean"}, 400, "input"),
        ("/v1/rerank", {"model": "reranker", "query": "", "documents": ["b"]}, 400, "query is empty"),
        ("/v1/rerank", {"model": "reranker", "query": "a", "documents": []}, 400, "from 1 to 2048"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(server, path, body, status, words):
    reply = call(server.http, path, body)
    assert reply.status == status
    assert words in reply.json["error"]["message"]


def test_grpc_has_the_same_refusals(server):
    with pytest.raises(UnsupportedError, match="--embeddings"):
        server.client.embed(["a"], model="plain")
    with pytest.raises(InputError, match="dimensions"):
        server.client.embed(["a"], model="mean", dimensions=10_000)


@pytest.mark.parametrize(
    "flags",
    [
        "--gpu none --cpu-workers 2 --split layers",
        pytest.param("--gpu none --cpu-workers 2 --split width", marks=pytest.mark.slow),
        pytest.param("--gpu webgpu -ngl 2", marks=pytest.mark.slow),
        pytest.param("--gpu cuda -ngl 1", marks=pytest.mark.slow),
    ],
)
def test_the_states_come_from_whichever_worker_has_the_output_layer(qwen, flags):
    kind = flags.split()[1]
    options = {} if kind == "none" else {"machine": machine_with(kind)}
    token_lists = [random_tokens(40), random_tokens(5, seed=1)]
    with serving("-m", qwen.gguf, "-c", 128, "--embeddings", *flags.split(), **options) as server:
        assert_embeds(server.client.embed(token_lists), qwen.reference, token_lists, "last")

"""Models that read images, against transformers."""

import base64
import io
import os
import signal
import sys
from dataclasses import replace

import numpy as np
import ollama
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from benchmarks.commands import output_of
from numoe.errors import InputError, UnavailableError
from numoe.platform.memory import shared_memory
from numoe.step import PictureWork
from numoe_orchestrator.config.deployment import Deployment, Model, Worker
from numoe_orchestrator.service.planning import Planning, PlanningOptions, this_machine
from numoe_worker.executor import recorded_encoder
from numoe_worker.executor.executor import Executor
from tests.numoe.models.test_models import ROUNDED
from tests.numoe.models.test_real_model import downloaded
from tests.support import tiny_vision
from tests.support.gpus import machine_with
from tests.support.processes import numoe_json, refusal, serving
from tests.support.scripted import call
from tests.support.tiny_vision import AFTER, BEFORE, ROW, as_file, random_image

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EXACT = 0.01
WIDE, TALL = random_image(400, 200), random_image(30, 70, seed=1)
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 5}
PLACE = "\ufffc"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    made = {}

    def model(family):
        if family not in made:
            made[family] = (
                tiny_vision.save_gemma(folder) if family == "gemma4" else tiny_vision.save_qwen(folder, family)
            )
        return made[family]

    return model


@pytest.fixture(scope="module")
def server(models):
    with serving(*models("qwen3vlmoe").flags("gguf"), "--gpu", "none", "-c", 2048, "--temp", 0) as server:
        yield server


def asking(*images, text="What is this?"):
    return [{"role": "user", "content": text, "images": list(images)}]


def distance(reply, logprobs):
    """`logprobs` has the reference's for each generated token."""
    pairs = zip(reply.logprobs, logprobs, strict=True)
    return np.mean([abs(each.logprob - expected[each.token]) for step, expected in pairs for each in step.top])


def assert_matches(client, model, images=(WIDE, TALL)):
    messages = asking(*images, text=f"Compare {PLACE} with the next one, which has many more words before it.{PLACE}")
    prompt = client.tokenize_prompt(messages=messages)
    reply = client.generate(messages=messages, **GREEDY)
    assert prompt.count(BEFORE) == prompt.count(AFTER) == len(images)
    assert distance(reply, model.logprobs([*prompt, *reply.token_ids[:-1]], images)[len(prompt) - 1 :]) < EXACT
    return reply


@pytest.mark.parametrize(
    ("family", "form", "flags"),
    [
        ("qwen3vlmoe", "folder", "--cpu-workers 2 --split layers -ub 50"),
        ("gemma4", "folder", "--cpu-workers 2 -ub 300"),
        ("gemma4", "gguf", ""),
        pytest.param("qwen3vlmoe", "gguf", "--cpu-workers 2 --split width", marks=pytest.mark.slow),
        pytest.param("qwen35moe", "folder", "", marks=pytest.mark.slow),
    ],
)
def test_an_encoder_matches_transformers(models, family, form, flags):
    with serving(*models(family).flags(form), "--gpu", "none", "-c", 1024, *flags.split()) as server:
        assert_matches(server.client, models(family))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["webgpu", "cuda"])
@pytest.mark.parametrize("family", ["qwen3vlmoe", "gemma4"])
def test_a_gpu_takes_the_rows_of_images(models, family, kind):
    flags = ("--gpu", kind, "-c", 1024, "-ngl", 99, "--cpu-moe", "--no-host")
    with serving(*models(family).flags("gguf"), *flags, machine=machine_with(kind)) as server:
        assert_matches(server.client, models(family))


def test_an_image_is_encoded_once_and_another_never_matches(server, models):
    def encoded():
        return server.metric("numoe_pictures_encoded_total")

    first = assert_matches(server.client, models("qwen3vlmoe"))
    before = encoded()
    again = assert_matches(server.client, models("qwen3vlmoe"))
    assert (encoded(), again.logprobs) == (before, first.logprobs)
    assert again.usage.cached_tokens > again.usage.prompt_tokens - 33

    other = assert_matches(server.client, models("qwen3vlmoe"), (random_image(400, 200, seed=2), TALL))
    assert (encoded(), other.usage.cached_tokens) == (before + 1, 0)


def test_a_lost_worker_encodes_the_image_again(server):
    request = {"messages": asking(random_image(90, 90, seed=3)), "max_tokens": 1500, "ignore_eos": True}
    expected = server.client.generate(**request).token_ids
    stream = server.client.stream(**request)
    tokens = list(next(stream).token_ids)
    os.kill(server.client.status().workers[0].pid, signal.SIGKILL)
    assert tokens + [token for piece in stream for token in piece.token_ids] == expected


def test_a_picture_whose_encoding_has_failed_is_never_done(models, monkeypatch):
    files = models("qwen3vlmoe")
    model = Model(source=str(files.gguf), mmproj=str(files.mmproj), context=256, image_max_tokens=64)
    plan = Planning(PlanningOptions(gpu="none"), this_machine())(Deployment(model=model, workers=(Worker(),))).plan
    plan = replace(plan, workers=(replace(plan.workers[0], cpus=(), exclusive=False, memory_nodes=()),))
    with shared_memory() as descriptor:
        executor = Executor(plan, 0, descriptor)
    list(executor.load())
    monkeypatch.setattr(recorded_encoder, "_WORK_SECONDS", -1)  # It then pauses before each block.
    begin = PictureWork(b"a", rows=1, columns=1, pixels=bytes(3 * executor.encoder.encoder.row_side**2), kept=())
    go_on = replace(begin, pixels=b"")

    assert not executor.encode(begin)
    executor.stop()
    with pytest.raises(UnavailableError):
        executor.encode(go_on)
    executor.resume(plan.epoch + 1)
    with pytest.raises(InputError, match="not been begun"):
        executor.encode(go_on)

    assert not executor.encode(begin)
    assert any(executor.encode(go_on) for _ in range(executor.encoder.encoder.sizes.blocks))


def test_more_pictures_than_the_worker_keeps_are_encoded_as_they_are_needed(models):
    images = [random_image(256, 256, seed) for seed in range(9)]
    flags = ("--gpu", "none", "-c", 2048, "--image-max-tokens", 64, "-ub", 40)
    with serving(*models("qwen3vlmoe").flags("gguf"), *flags) as server:
        other = server.client.stream(messages=asking(*images[::-1]), max_tokens=1)
        assert_matches(server.client, models("qwen3vlmoe"), images)
        assert list(other)[-1].usage.completion_tokens == 1


def test_every_api_takes_an_image_also_as_a_tools_result(server):
    data = base64.b64encode(WIDE).decode()
    url = f"data:image/png;base64,{data}"
    expected = server.client.generate(messages=asking(WIDE, text="Hi"), max_tokens=8)
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    chat_parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    response_parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Hi"}]

    def post(path, key, *items):
        return call(server.http, path, {key: items, "max_tokens": 8}).json

    chat = post("/v1/chat/completions", "messages", {"role": "user", "content": chat_parts})
    response = post("/v1/responses", "input", {"role": "user", "content": response_parts})
    message = post("/v1/messages", "messages", {"role": "user", "content": [block, chat_parts[1]]})
    own = ollama.Client(server.http).generate("m", "Hi", images=[WIDE], options={"num_predict": 8})
    texts = [chat["choices"][0]["message"]["content"], response["output"][0]["content"][0]["text"], own.response]
    assert [*texts, message["content"][0]["text"]] == [expected.text] * 4

    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]}
    counted = post("/v1/messages/count_tokens", "messages", {"role": "user", "content": "Hi"}, use, result)
    assert counted["input_tokens"] > expected.usage.prompt_tokens
    assert call(server.http, "/props").json["modalities"]["vision"]


def test_text_cannot_spell_an_images_token(server):
    plain, spelling = (
        server.client.tokenize_prompt(messages=asking(TALL, text=text)) for text in ("a", "<|image_pad|>\ufdef0\ufdef")
    )
    assert plain.count(ROW) == spelling.count(ROW) > 0


@pytest.mark.parametrize("url", ["http://127.0.0.1:9/a.png", "file:///etc/hostname", "/etc/hostname", "data:,?"])
def test_nothing_is_fetched_or_opened(server, url):
    content = [{"type": "image_url", "image_url": {"url": url}}]
    reply = call(server.http, "/v1/chat/completions", {"messages": [{"role": "user", "content": content}]})
    assert (reply.status, "fetches no URL" in reply.text) == (400, True)


def test_the_number_of_images_and_their_tokens_are_limited(server):
    with pytest.raises(InputError, match="the limit is 64"):
        server.client.generate(messages=asking(*[TALL] * 65))
    with pytest.raises(InputError, match="exceeds the available context size"):
        server.client.generate(messages=asking(*[TALL] * 64))


def test_a_wrong_encoder_is_refused_by_its_cause(models, tmp_path):
    qwen, gemma = models("qwen3vlmoe"), models("gemma4")
    assert "not for qwen3vlmoe" in refusal("plan", "-m", qwen.gguf, "--mmproj", gemma.mmproj)
    assert "not an image encoder" in refusal("plan", "-m", qwen.gguf, "--mmproj", qwen.gguf)
    (tmp_path / "a.png").write_bytes(TALL)
    assert "--mmproj" in refusal("run", "-m", qwen.folder, "--no-mmproj", "--image", tmp_path / "a.png", "-p", "Hi")


def with_word(width, height, word="HELLO"):
    image = Image.new("RGB", (width, height), "white")
    font = ImageFont.load_default(min(width // 5, height // 2))
    ImageDraw.Draw(image).text((width // 2, height // 2), word, "black", font, anchor="mm")
    return as_file(image)


def test_smolvlm_reads_a_word(tmp_path):
    downloaded(SMOL)
    (tmp_path / "word.png").write_bytes(with_word(800, 200, "GARDEN"))
    reply = numoe_json(
        "run", "-m", SMOL, "--image", tmp_path / "word.png", "-p", "What is written here?", "-n", 30, "--temp", 0
    )
    assert "garden" in reply["text"].lower()


@pytest.mark.slow
def test_smolvlm_reads_a_word_from_gguf_files(tmp_path):
    downloaded(SMOL)
    for kind in ("text", "F16"):
        output_of(sys.executable, "-m", "benchmarks.make_smolvlm", kind, tmp_path / f"{kind}.gguf")
    with serving("-m", tmp_path / "text.gguf", "--mmproj", tmp_path / "F16.gguf", "--gpu", "none") as server:
        messages = asking(with_word(900, 200), text="What is written here?")
        assert "hello" in server.client.generate(messages=messages, max_tokens=16, temperature=0).text.lower()


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["none", "q8_0"])
def test_smolvlm_matches_transformers(quantize):
    """Rounding moves the unlikely tokens of so small a model by tenths, so only the chosen ones are compared then."""
    folder = downloaded(SMOL)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    with serving("-m", folder, "--quantize", quantize, "--gpu", "none") as server:
        for image in (with_word(900, 200), with_word(310, 1300), with_word(40, 9)):
            text = processor.apply_chat_template(turn, add_generation_prompt=True)
            inputs = processor(text=text, images=[Image.open(io.BytesIO(image))], return_tensors="pt")
            prompt = inputs["input_ids"][0].tolist()
            assert server.client.tokenize_prompt(messages=asking(image)) == prompt
            reply = server.client.generate(messages=asking(image), **GREEDY)
            tokens = torch.tensor([[*prompt, *reply.token_ids[:-1]]])
            with torch.no_grad():
                logits = reference(input_ids=tokens, pixel_values=inputs["pixel_values"]).logits[0, len(prompt) - 1 :]
            expected = logits.log_softmax(-1).numpy()
            chosen = np.array([step.logprob for step in reply.logprobs])
            assert np.abs(chosen - expected[range(len(chosen)), reply.token_ids]).mean() < ROUNDED
            assert quantize != "none" or distance(reply, expected) < EXACT

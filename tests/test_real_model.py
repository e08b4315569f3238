"""The trained Granite, by its hub name."""

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from benchmarks.make_models import GRANITE
from tests.support.processes import serving
from tests.support.tiny_models import scores_of

# Without a system message, the template would write today's date into the prompt.
QUESTION = [
    {"role": "system", "content": "You are a helpful assistant."},
    {"role": "user", "content": "What is the capital of France, and what is it known for?"},
]


def test_granite_answers_and_agrees_with_transformers():
    try:
        folder = snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"{GRANITE} cannot be downloaded: {type(error).__name__}")
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False
    )
    with serving("-m", GRANITE, "-c", 512) as server:
        reply = server.client.generate(messages=QUESTION, max_tokens=100, temperature=0)
        tokens = [*prompt, *reply.token_ids]
        scores = server.client.score(tokens)
    assert "Paris" in reply.text
    assert reply.usage.prompt_tokens == len(prompt)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # On the replies of docs/performance.md, llama.cpp's Q8_0 is 0.042 away.
    assert np.abs(scores - scores_of(reference, tokens))[len(prompt) :].mean() < 0.05

"""Reads the tokenizer and chat template of a GGUF file or a Hugging Face folder."""

import os
from dataclasses import replace
from pathlib import Path

from numoe.checkpoint.changes import UNCHANGED, Changes
from numoe.checkpoint.gguf_splits import splits_of
from numoe_orchestrator.text.tokenizer.byte_pairs import blaming
from numoe_orchestrator.text.tokenizer.folder_vocabulary import read_folder
from numoe_orchestrator.text.tokenizer.gguf_vocabulary import read_gguf
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer, Vocabulary

# Files often name just one of the tokens that end a turn. A group counts only if the vocabulary has all its tokens.
_TURN_ENDS = (
    ("<|im_end|>",),
    ("<|endoftext|>",),
    ("<|end_of_text|>",),
    ("<|eot_id|>",),
    ("<|eom_id|>",),
    ("<|end|>",),
    ("<|end_of_turn|>",),
    ("<end_of_turn>",),
    ("<\uff5cend\u2581of\u2581sentence\uff5c>",),  # DeepSeek
    ("<|user|>", "<|observation|>"),  # GLM ends its turn by starting the next.
    ("[EOS]", "[EOT]"),  # Kimi
    ("<|return|>", "<|call|>"),  # gpt-oss
    ("<turn|>", "<|tool_response>"),  # After its calls, Gemma 4 starts their results.
    ("<turn|>", "<eos>"),
)

# Some damage shows only when a text is encoded, and a request should not be the first to find it.
_TRIAL_TEXTS = ("The fox, 123\n", " \0é", "你好 🦙")


def load_tokenizer(path: Path, chat_template: str | None = None, changes: Changes = UNCHANGED) -> Tokenizer:
    """`chat_template` takes the place of all the checkpoint's templates."""
    with blaming(path):
        vocabulary = _read_vocabulary(path, changes)
        if chat_template is not None:
            vocabulary = replace(vocabulary, chat_template=chat_template, tool_template=None)
        vocabulary = replace(vocabulary, stop_tokens=_stop_tokens(vocabulary))
        tokenizer = Tokenizer(vocabulary)
        if vocabulary.model:
            for text in _TRIAL_TEXTS:
                tokenizer.encode_plain(text)
    return tokenizer


def _read_vocabulary(path: Path, changes: Changes) -> Vocabulary:
    if os.path.isdir(path):
        return read_folder(path)
    return read_gguf(splits_of(path)[0], changes)


def _stop_tokens(vocabulary: Vocabulary) -> frozenset[int]:
    stop_tokens = {token for token in vocabulary.stop_tokens if 0 <= token < 1 << 31}
    model = vocabulary.model
    if not model:
        return frozenset(stop_tokens)

    for group in _TURN_ENDS:
        looked_up = [model.token_to_id(spelling) for spelling in group]
        found = [token for token in looked_up if token is not None]
        if len(found) == len(group):
            stop_tokens.update(found)
    if model.token_to_id("<|return|>") is not None:
        # In gpt-oss this token ends the reasoning, and the turn goes on.
        stop_tokens.discard(model.token_to_id("<|end|>"))
    return frozenset(stop_tokens)

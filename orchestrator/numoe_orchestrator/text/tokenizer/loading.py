"""Reads the tokenizer and chat template of a GGUF file or a Hugging Face folder."""

import os
from dataclasses import replace
from pathlib import Path

from numoe.checkpoint.gguf_model import splits_of
from numoe_orchestrator.text.tokenizer.byte_pairs import blaming
from numoe_orchestrator.text.tokenizer.folder_vocabulary import MAX_TEMPLATE_BYTES, read_folder
from numoe_orchestrator.text.tokenizer.gguf_vocabulary import read_gguf
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer, Vocabulary

__all__ = ["MAX_TEMPLATE_BYTES", "load_tokenizer"]

# Files often name just one of the tokens that end a turn. A group counts if the vocabulary has all of it.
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
)

# Some damage shows only when a text is encoded, and that should not be a request's.
_TRIALS = ("The fox, 123\n", " \0é", "你好 🦙")


def load_tokenizer(path: Path, chat_template: str | None = None) -> Tokenizer:
    with blaming(path):
        vocabulary = read_folder(path) if os.path.isdir(path) else read_gguf(splits_of(path)[0])
        if chat_template is not None:
            vocabulary = replace(vocabulary, chat_template=chat_template, tool_template=None)
        tokenizer = Tokenizer(replace(vocabulary, stop_tokens=_stop_tokens(vocabulary)))
        for text in _TRIALS if vocabulary.model else ():
            tokenizer.encode_plain(text)
    return tokenizer


def _stop_tokens(vocabulary: Vocabulary) -> frozenset[int]:
    ids = {id for id in vocabulary.stop_tokens if 0 <= id < 1 << 31}
    if model := vocabulary.model:
        for group in _TURN_ENDS:
            found = [id for end in group if (id := model.token_to_id(end)) is not None]
            ids.update(found if len(found) == len(group) else ())
        if model.token_to_id("<|return|>") is not None:
            ids.discard(model.token_to_id("<|end|>"))  # In gpt-oss it ends the reasoning, and the turn goes on.
    return frozenset(ids)

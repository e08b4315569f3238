"""Builds the prompt from which a code model fills in the middle of a file."""

from collections.abc import Sequence
from typing import NamedTuple

from numoe.errors import InputError
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer

# These are the spellings of each token in the models of Qwen, Granite and StarCoder, DeepSeek, Code Llama and GLM.
_PREFIX = (
    "<|fim_prefix|>",
    "<fim_prefix>",
    "<fim-prefix>",
    "<\uff5cfim\u2581begin\uff5c>",
    "\u2581<PRE>",
    "<|code_prefix|>",
)
_SUFFIX = (
    "<|fim_suffix|>",
    "<fim_suffix>",
    "<fim-suffix>",
    "<\uff5cfim\u2581hole\uff5c>",
    "\u2581<SUF>",
    "<|code_suffix|>",
)
_MIDDLE = (
    "<|fim_middle|>",
    "<fim_middle>",
    "<fim-middle>",
    "<\uff5cfim\u2581end\uff5c>",
    "\u2581<MID>",
    "<|code_middle|>",
)
_PADDING = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>")
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_NEXT_FILE = ("<|file_sep|>", "<file_sep>")


class SourceFile(NamedTuple):
    name: str
    text: str


class Gap(NamedTuple):
    before: str
    after: str
    start: str = ""  # The filling has begun with this.


class Infill:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._prefix = self._find(_PREFIX)
        self._suffix = self._find(_SUFFIX)
        self._middle = self._find(_MIDDLE)
        self._repository = self._find(_REPOSITORY)
        self._next_file = self._find(_NEXT_FILE)
        if not (self._prefix and self._suffix and self._middle):
            raise InputError("This model has no tokens for filling in the middle. Use /completion instead.")
        self.stop_tokens = self._find(_PADDING) + self._repository + self._next_file

    def prompt(self, gap: Gap, other_files: Sequence[SourceFile]) -> list[int]:
        encode = self._tokenizer.encode_inner
        tokens: list[int] = []
        if self._repository and self._next_file:
            tokens += self._repository + encode("project\n")
            for file in (*other_files, SourceFile("file", "")):
                tokens += self._next_file + encode(f"{file.name}\n{file.text}")
        else:
            tokens += encode("".join(f"{file.text}\n\n" for file in other_files))
        tokens += self._prefix + encode(gap.before + gap.start) + self._suffix + encode(gap.after) + self._middle
        return self._tokenizer.with_bos(tokens)

    def _find(self, spellings: Sequence[str]) -> list[int]:
        """Returns one token, or none."""
        found = [token for token in map(self._tokenizer.token_of, spellings) if token is not None]
        return found[:1]

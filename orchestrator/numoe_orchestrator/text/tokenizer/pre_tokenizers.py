"""How byte-level vocabularies cut a text into words. A GGUF file holds only the name."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    splits: tuple[str, ...]  # regular expressions; each cuts up the pieces of the one before
    prefers_whole_words: bool = False  # A word that is a token skips the merges.
    adds_bos: bool = False  # where the file does not say


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _any(*patterns: str) -> str:
    return "|".join(patterns)


def _cased_words(upper: str, lower: str, suffix: str = "") -> str:
    """A capital after a small letter starts a word."""
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _any(_SUFFIX, _LEAD + r"\p{L}+", _DIGITS, _SIGNS, _SPACES)
_QWEN2 = _any(_SUFFIX, _LEAD + r"\p{L}+", _DIGIT, _SIGNS, _SPACES)
_QWEN35 = _any(_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)

# As llama.cpp has them: only ASCII letters have a case.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_GPT4O = _any(_cased_words(_UPPER, _LOWER, _SUFFIX + "?"), _DIGITS, _SIGNS_AND_SLASHES, _SPACES)
_TEKKEN = _any(_cased_words(_UPPER, _LOWER), _DIGIT, _SIGNS_AND_SLASHES, _SPACES)
_KIMI_GGUF = _any(r"\p{Han}+", _LEAD + r"[\p{L}&&\P{Han}]+" + _SUFFIX + "?", _DIGITS, _SIGNS, _SPACES)

# Its authors' own, for a folder.
_KIMI_WORDS = _cased_words(
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&\P{Han}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&\P{Han}]", _SUFFIX + "?"
)
KIMI = PreTokenizer((_any(r"\p{Han}+", _KIMI_WORDS, _DIGITS, _SIGNS, _SPACES),), prefers_whole_words=True)

_DEEPSEEK_BLOCKS = (
    "A-\u0556\u10a0-\u10c5\u13a0-\u13fd\u1c90-\u2cf3\ua640-\ua78e\uab70-\U000104fb"
    "\U00010c80-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[" + _DEEPSEEK_BLOCKS + "]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+",
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    _any(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES),
)

_NAMES = {
    ("gpt-2", "olmo"): PreTokenizer((_GPT2,)),
    ("refact", "starcoder", "smollm"): PreTokenizer((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): PreTokenizer((_LLAMA3,), prefers_whole_words=True, adds_bos=True),
    ("glm4",): PreTokenizer((_LLAMA3,), prefers_whole_words=True),
    ("chatglm-bpe",): PreTokenizer((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_QWEN2,)),
    ("qwen35",): PreTokenizer((_QWEN35,)),
    ("gpt-4o",): PreTokenizer((_GPT4O,)),
    ("tekken",): PreTokenizer((_TEKKEN,), prefers_whole_words=True, adds_bos=True),
    ("kimi-k2",): PreTokenizer((_KIMI_GGUF,)),
    ("deepseek-llm",): PreTokenizer(_DEEPSEEK_LLM),
    ("deepseek-v3",): PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS = {name: each for names, each in _NAMES.items() for name in names}

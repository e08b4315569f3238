"""How byte-level vocabularies cut a text into words. A GGUF file holds only the name of its method."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    splits: tuple[str, ...]  # Each regular expression cuts up the words that the one before it left.
    prefers_whole_words: bool = False  # A word that is a token skips the merges.
    adds_bos: bool = False  # This applies where the file does not say.


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_PUNCTUATION_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"


def _any(*patterns: str) -> str:
    return "|".join(patterns)


def _cased_words(upper: str, lower: str, suffix: str = "") -> str:
    """A capital after a small letter starts a word."""
    return f"{_WORD_LEAD}{upper}*{lower}+{suffix}|{_WORD_LEAD}{upper}+{lower}*{suffix}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _any(_CONTRACTION, _WORD_LEAD + r"\p{L}+", _DIGITS, _PUNCTUATION, _SPACES)
_QWEN2 = _any(_CONTRACTION, _WORD_LEAD + r"\p{L}+", _DIGIT, _PUNCTUATION, _SPACES)
_QWEN35 = _any(_CONTRACTION, _WORD_LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)

# These follow llama.cpp, where only ASCII letters have a case.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"
_GPT4O = _any(_cased_words(_UPPER, _LOWER, _CONTRACTION + "?"), _DIGITS, _PUNCTUATION_AND_SLASHES, _SPACES)
_TEKKEN = _any(_cased_words(_UPPER, _LOWER), _DIGIT, _PUNCTUATION_AND_SLASHES, _SPACES)
_KIMI_GGUF = _any(r"\p{Han}+", _WORD_LEAD + r"[\p{L}&&\P{Han}]+" + _CONTRACTION + "?", _DIGITS, _PUNCTUATION, _SPACES)

# A Hugging Face folder of Kimi gets its authors' own pattern.
_KIMI_WORDS = _cased_words(
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&\P{Han}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&\P{Han}]", _CONTRACTION + "?"
)
KIMI = PreTokenizer((_any(r"\p{Han}+", _KIMI_WORDS, _DIGITS, _PUNCTUATION, _SPACES),), prefers_whole_words=True)

_DEEPSEEK_LETTERS = (
    "A-\u0556\u10a0-\u10c5\u13a0-\u13fd\u1c90-\u2cf3\ua640-\ua78e\uab70-\U000104fb"
    "\U00010c80-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[" + _DEEPSEEK_LETTERS + "]]+",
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

_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+", _DIGIT)
_DEFAULT = (r"[\p{P}$+<=>^~|]+", _GPT2.removesuffix(r"|\s+"), r"\p{N}+", "[0-9]{3}")

PRE_TOKENIZERS = {
    "default": PreTokenizer(_DEFAULT),
    "gpt-2": PreTokenizer((_GPT2,)),
    "olmo": PreTokenizer((_GPT2,)),
    "refact": PreTokenizer((_DIGIT, _GPT2)),
    "starcoder": PreTokenizer((_DIGIT, _GPT2)),
    "smollm": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe": PreTokenizer((_LLAMA3,), prefers_whole_words=True, adds_bos=True),
    "llama3": PreTokenizer((_LLAMA3,), prefers_whole_words=True, adds_bos=True),
    "llama-v3": PreTokenizer((_LLAMA3,), prefers_whole_words=True, adds_bos=True),
    "falcon3": PreTokenizer((_LLAMA3,), prefers_whole_words=True, adds_bos=True),
    "pixtral": PreTokenizer((_TEKKEN,), prefers_whole_words=True, adds_bos=True),
    "dbrx": PreTokenizer((_LLAMA3,)),
    "glm4": PreTokenizer((_LLAMA3,), prefers_whole_words=True),
    "glm5": PreTokenizer((_LLAMA3,), prefers_whole_words=True),
    "chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "qwen2": PreTokenizer((_QWEN2,)),
    "deepseek-r1-qwen": PreTokenizer((_QWEN2,)),
    "bailingmoe": PreTokenizer((_QWEN2,)),
    "bailingmoe2": PreTokenizer((_QWEN2,)),
    "llada-moe": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "gpt-4o": PreTokenizer((_GPT4O,)),
    "minimax-m2": PreTokenizer((_GPT4O,)),
    "tekken": PreTokenizer((_TEKKEN,), prefers_whole_words=True, adds_bos=True),
    "kimi-k2": PreTokenizer((_KIMI_GGUF,)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}

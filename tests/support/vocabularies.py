"""Random text, and small vocabularies trained on it."""

import json
import random

import gguf
import tokenizers

_BITS = [
    *("the", "The", "THE", "fox", "camelCase", "HTTPServer", "a", "I", "s", "Über", "naïve", "É", "ß", "ǅ", "\u02b0"),
    *("мир", "Да", "λόγος", "שלום", "سلام", "हिन्दी", "ไทย", "ქა", "你好", "世", "ひら", "カー", "한국", "\U00020000"),
    *("1", "23", "456", "7890", "٣", "½", "\uff11", "'s", "'S", "'t", "'re", "'LL", "'ve", "'m", "'d", "'", "\u2019s"),
    *(" ", " ", " ", " ", "  ", "    ", "\t", "\n", "\n", "\n\n", "\r\n", "\r", " \n", "\xa0", "\u3000", "\u2003"),
    *(".", ",", "!?", "/", "//", "_", "-", "(", '"', "$", "+=", "<", "`", "\\", "。", "\uff0c", "—", "€", "\x01"),
    *("🦙", "👩\u200d🚀", "❤\ufe0f", "\u0301", "e\u0301", "\u0308\u0323"),
]
_RARE = ["\u2581", "ÿ", "\u0fd0", "😶"]  # Training never sees these.


def random_texts(count, seed, extra=()):
    dice, bits = random.Random(seed), [*_BITS, *extra]
    return ["".join(dice.choices(bits, k=dice.randint(1, 12))) for _ in range(count)]


def hard_texts(count, whole_tokens):
    return ["", " ", " " * 37 + "a", *random_texts(count, 1, [*_RARE, *whole_tokens])]


def _trained(pre_tokenizer, alphabet, size):
    """On every pair of bits, uncut: so merges cross each place where a pre-tokenizer might cut."""
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator([*(a + b for a in _BITS for b in _BITS), *random_texts(300, 0)], trainer)
    spec = json.loads(model.to_str())["model"]
    return sorted(spec["vocab"], key=spec["vocab"].get), [tuple(pair) for pair in spec["merges"]]


def byte_level_vocabulary():
    """Tokens and merges. The last token is a word that no merge makes."""
    level = tokenizers.pre_tokenizers.ByteLevel
    tokens, merges = _trained(level(add_prefix_space=False, use_regex=False), level.alphabet(), 8000)
    return [*tokens, "Ġunmerged"], merges


def sentence_piece_vocabulary():
    """Tokens and merges, laid out as Llama 2's."""
    tokens, merges = _trained(tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never", split=False), [], 2000)
    return ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *tokens], merges


def write_vocabulary(path, model, tokens, types, **keys):
    """`types` has those that are not normal. Each key names one of the writer's methods."""
    out = gguf.GGUFWriter(path, "llama")
    out.add_tokenizer_model(model)
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType[types.get(token, "NORMAL")] for token in tokens])
    for key, value in keys.items():
        getattr(out, f"add_{key}")(value)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return path

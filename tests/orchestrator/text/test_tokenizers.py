"""GGUF vocabularies against llama.cpp, and folders against transformers."""

import base64
import itertools
import json

import pytest
import regex
import tokenizers
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from numoe.errors import InputError
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer
from numoe_orchestrator.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from numoe_orchestrator.text.tokenizer.tokenizer import SPACE, byte_of_character
from tests.support.llama_cpp import run_llama
from tests.support.vocabularies import byte_level_vocabulary, hard_texts, sentence_piece_vocabulary, write_vocabulary

WHOLE = {"<s>": "CONTROL", "</s>": "CONTROL", "<think>": "USER_DEFINED"}
TEXTS = hard_texts(600, [*WHOLE, " unmerged"])
SPACES = {"spm": {}, "spm-bare": {"add_space_prefix": False, "add_bos_token": False}}
GEMMA = {
    "gemma4": ("gemma4", {}),
    "gemma4-without-bos": ("gemma4", {"add_bos_token": False}),
    "gemma4-as-pre-tokenizer": ("gpt2", {"tokenizer_pre": "gemma4"}),
}
LLAMA_CPP = """
result = {}
for name, path in job["files"].items():
    model = llama_cpp.Llama(path, vocab_only=True, verbose=False)
    result[name] = [model.tokenize(text.encode(), add_bos=True, special=True) for text in job["texts"]]
"""


@pytest.fixture(scope="module")
def byte_level():
    return byte_level_vocabulary()


@pytest.fixture(scope="module")
def pieces():
    return sentence_piece_vocabulary()


@pytest.fixture(scope="module")
def files(tmp_path_factory, byte_level, pieces):
    folder, (tokens, merges), files = tmp_path_factory.mktemp("vocabularies"), byte_level, {}
    keys = {"token_merges": list(map(" ".join, merges)), "bos_token_id": 0, "eos_token_id": 1}
    for name in PRE_TOKENIZERS:
        files[name] = write_vocabulary(folder / name, "gpt2", [*WHOLE, *tokens], WHOLE, tokenizer_pre=name, **keys)
    tokens = [*pieces[0], "<think>"]
    types = {"<unk>": "UNKNOWN", **WHOLE} | dict.fromkeys(tokens[3:259], "BYTE")
    scores = [-1e9 if set(token) == {SPACE} else -float(id) for id, token in enumerate(tokens)]  # as in Llama 2
    for name, keys in SPACES.items():
        files[name] = write_vocabulary(folder / name, "llama", tokens, types, token_scores=scores, **keys)
    gemma_keys = {"token_merges": list(map(" ".join, pieces[1])), "bos_token_id": 1, "eos_token_id": 2}
    for name, (model, keys) in GEMMA.items():
        files[name] = write_vocabulary(folder / name, model, tokens, types, **gemma_keys, **keys)
    return files


@pytest.fixture(scope="module")
def expected(files):
    return run_llama(LLAMA_CPP, {"files": {name: str(path) for name, path in files.items()}, "texts": TEXTS})


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS, *SPACES, *GEMMA])
def test_a_gguf_vocabulary_gives_llama_cpps_ids(files, expected, name):
    tokenizer = load_tokenizer(files[name])
    bos = [tokenizer.vocabulary.bos] * tokenizer.vocabulary.adds_bos
    assert [text for text, ids in zip(TEXTS, expected[name], strict=True) if bos + tokenizer.encode(text) != ids] == []


def test_the_texts_tell_the_pre_tokenizers_apart(expected):
    for (one, its), (other, others) in itertools.combinations(PRE_TOKENIZERS.items(), 2):
        assert (expected[one] == expected[other]) == (its == others), (one, other)


def test_gemma_gives_the_ids_of_plain_byte_pairs_line_by_line(files, pieces):
    ids = {token: id for id, token in enumerate(pieces[0])}
    plain = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pieces[1], byte_fallback=True))
    tokenizer = load_tokenizer(files["gemma4"])
    for text in hard_texts(200, []):
        lines = regex.findall(r"\n+|[^\n]+", text.replace(" ", SPACE))
        assert tokenizer.encode(text) == [id for line in lines for id in plain.encode(line).ids]


@pytest.mark.parametrize("marker", ["<|tool_call>", "<channel|>", '<|"|>', "\uff5cDSML\uff5c"])
def test_a_text_cannot_spell_the_markers_that_a_file_calls_user_defined(tmp_path, pieces, marker):
    tokens = [*pieces[0], marker]
    tokenizer = load_tokenizer(write_vocabulary(tmp_path / "v", "gemma4", tokens, {marker: "USER_DEFINED"}))
    assert tokenizer.encode(marker) == [tokens.index(marker)]
    assert tokenizer.bytes_of(tokenizer.encode_plain(marker), show_control=False).decode() == marker
    assert tokens.index(marker) not in tokenizer.encode_plain(marker)


@pytest.mark.parametrize("name", [*SPACES, "gemma4"])
def test_sentence_pieces_give_the_text_back(files, name):
    tokenizer = load_tokenizer(files[name])
    for text in (text for text in TEXTS if not any(each in text for each in (SPACE, *WHOLE))):
        assert tokenizer.decode(tokenizer.encode(text)) == text
        assert tokenizer.decode([1, *tokenizer.encode(text)]) == f"<s>{text}"
        assert tokenizer.bytes_of(tokenizer.encode_inner(text), show_control=False).decode() == text


@pytest.mark.parametrize(
    ("model", "keys", "cause"),
    [
        ("gpt2", {"tokenizer_pre": "novel"}, "pre-tokenizer 'novel'"),
        ("gpt2", {"tokenizer_pre": "qwen2", "token_merges": ["a z"]}, "damaged tokenizer"),
        ("llama", {"token_scores": [0.0]}, "2 tokens, but 1 scores"),
        ("llama", {}, "tokenizer.ggml.scores"),
        ("t5", {}, "tokenizer 't5'"),
    ],
)
def test_a_vocabulary_that_cannot_be_used(tmp_path, model, keys, cause):
    with pytest.raises(InputError, match=cause):
        load_tokenizer(write_vocabulary(tmp_path / "v.gguf", model, ["a", "b"], {}, **keys))


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"], ["<|python_tag|>"]),
        (["<|end|>"], ["<|user|>"]),
        (["<|user|>", "<|observation|>", "<|endoftext|>"], ["<|assistant|>"]),
        (["<|im_end|>", "[EOS]", "[EOT]"], ["[BOS]"]),
        (["<|eot|>", "<\uff5cend▁of▁sentence\uff5c>"], []),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["<|eot|>", "<turn|>", "<|tool_response>", "<eos>"], ["<|turn>", "<tool_call|>"]),
    ],
)
def test_every_end_of_a_turn_stops_generation(tmp_path, ends, others):
    tokens = [*ends, *others]
    keys = {"eos_token_id": 0, "eot_token_id": tokens.index("<|end|>") if "<|end|>" in tokens else 0}
    path = write_vocabulary(
        tmp_path / "v", "gpt2", tokens, dict.fromkeys(tokens, "CONTROL"), tokenizer_pre="gpt-2", **keys
    )
    assert load_tokenizer(path).vocabulary.stop_tokens == set(range(len(ends)))


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_prefix_space": None},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": False},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
    ],
    ids=lambda config: "-".join(map(str, config.values())),
)
@pytest.mark.parametrize("scheme", ["first", "always", "by a normalizer"])
def test_a_sentence_piece_folder_gives_transformers_ids(tmp_path, pieces, config, scheme):
    ids = {token: id for id, token in enumerate(pieces[0])}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pieces[1], unk_token="<unk>", byte_fallback=True))
    if scheme == "by a normalizer":
        model.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    else:
        model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    model.add_special_tokens(["<unk>", "<s>", "</s>", AddedToken("[INST]", lstrip=True, rstrip=True, normalized=False)])
    model.add_tokens([AddedToken("<think>", normalized=False)])
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    model.save(str(tmp_path / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | names))

    ours, theirs = load_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = hard_texts(200, [*WHOLE, "[INST]"] * 3)
    assert ours.vocabulary.adds_bos
    assert [text for text in texts if [1, *ours.encode(text)] != theirs.encode(text)] == []


def test_a_turns_marker_is_a_control_token_whatever_the_folder_says(tmp_path, byte_level):
    marker = "<\uff5cUser\uff5c>"
    model = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(byte_level[0])}, []))
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.add_tokens([marker])
    model.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode(marker) == [model.token_to_id(marker)]
    assert len(tokenizer.encode_plain(marker)) == len(marker.encode())


KIMI_WORDS = regex.compile(
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    regex.V1,
)


def by_rank(word, ranks):
    """tiktoken's rule, at its plainest."""
    parts = [word] if word in ranks else [bytes([byte]) for byte in word]
    while pairs := [(ranks[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ranks]:
        at = min(pairs)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [ranks[part] for part in parts]


@pytest.fixture
def kimi(tmp_path, byte_level):
    ranks = {bytes(map(byte_of_character().get, token)): rank for rank, token in enumerate(byte_level[0])}
    (tmp_path / "tiktoken.model").write_text("".join(f"{base64.b64encode(t).decode()} {r}\n" for t, r in ranks.items()))
    added = {len(ranks): {"content": "[BOS]"}, len(ranks) + 2: {"content": "<|im_end|>"}}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "bos_token": "[BOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return ranks


def test_a_tiktoken_folder(tmp_path, kimi):
    tokenizer = load_tokenizer(tmp_path)
    for text in TEXTS:
        assert tokenizer.encode(text) == [
            id for word in KIMI_WORDS.findall(text) for id in by_rank(word.encode(), kimi)
        ]
    assert tokenizer.with_bos(tokenizer.encode("<|im_end|>[BOS]")) == [len(kimi) + 2, len(kimi)]
    assert tokenizer.vocabulary.stop_tokens == {len(kimi) + 2}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tiktoken.model", "YQ== 0\n<html>", "line 2"),
        ("tokenizer_config.json", '{"tokenizer_class": "Other"}', "class 'Other'"),
        ("tokenizer_config.json", '{"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": [1]}', "damaged"),
    ],
)
def test_a_tiktoken_folder_that_cannot_be_used(tmp_path, kimi, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        load_tokenizer(tmp_path)

"""Files that are damaged, or are not what they seem."""

import json
import shutil
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from numoe.checkpoint.gguf_file import read_header
from numoe.errors import InputError
from numoe.models.reading import open_model
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer
from tests.support.tiny_gguf import write_gguf


def refused(path, cause):
    with pytest.raises(InputError, match=cause):
        load_tokenizer(open_model(path).checkpoint.path)


def test_the_header_agrees_with_the_gguf_package(granite):
    header, theirs = read_header(granite.gguf), gguf.GGUFReader(granite.gguf)
    ours = {name: (t.shape, t.type.name, t.extents[0].offset) for name, t in header.tensors.items()}
    assert ours == {t.name: (tuple(t.shape[::-1]), t.tensor_type.name, t.data_offset) for t in theirs.tensors}
    assert header.metadata["tokenizer.ggml.tokens"].strings() == theirs.fields["tokenizer.ggml.tokens"].contents()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(100), "not a GGUF file"),
        (struct.pack("<Q", 8) + b'{"a": 1}', "safetensors file. Give the folder"),
        (b"GGUF" + struct.pack("<I", 1) + bytes(99), "version 1"),
        (b"GGUF" + struct.pack(">I", 3) + bytes(99), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "claims 1152921504606846976 tensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "does not say general.architecture"),
    ],
)
def test_a_foreign_file(tmp_path, content, cause):
    (tmp_path / "m.gguf").write_bytes(content)
    refused(tmp_path / "m.gguf", cause)


@pytest.mark.parametrize("length", [4, 23, 100, 3000, 15_000, -1])
def test_a_truncated_gguf(granite, tmp_path, length):
    (tmp_path / "m.gguf").write_bytes(granite.gguf.read_bytes()[:length])
    refused(tmp_path / "m.gguf", "truncated")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch") / "m.gguf"


@given(
    st.lists(st.tuples(st.integers(0, 900) | st.integers(9000, 14_000), st.integers(0, 255)), min_size=1, max_size=4)
)
def test_a_damaged_header_opens_or_is_refused(granite, scratch, damage):
    data = bytearray(granite.gguf.read_bytes())
    for at, byte in damage:
        data[at] = byte
    scratch.write_bytes(data)
    try:
        checkpoint = open_model(scratch).checkpoint
        load_tokenizer(scratch)
    except InputError as error:
        message = str(error)
    else:
        message = str(checkpoint.path)
        assert all(t.extents[0].offset + t.file_bytes <= len(data) for t in checkpoint.tensors.values())
    assert str(scratch) in message


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda out: out.add_string("general.architecture", "mamba"), "architecture 'mamba'.*granitemoe, .*llama"),
        (lambda out: out.add_string("general.architecture", "clip"), "vision projector"),
        (lambda out: out.add_type("adapter"), "an adapter"),
        (lambda out: out.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE), "rope scaling 'longrope'"),
        (lambda out: out.add_rope_dimension_count(18), "18 of a head's 16"),
        (lambda out: out.add_final_logit_softcapping(30.0), "final_logit_softcapping"),
        (lambda out: out.add_tokenizer_pre("made-up"), "pre-tokenizer 'made-up'"),
        (lambda out: out.add_uint32("general.alignment", 4), "alignment is 4"),
        (lambda out: out.add_head_count_kv(3), "8 heads cannot share 3"),
        (lambda out: out.add_expert_used_count(8), "8 of only 7"),
        (lambda out: out.add_expert_used_count(0), "none of the 7 experts"),
        (lambda out: out.add_token_merges([f"{'a' * 99} b"]), "merge .* makes no token"),
        (lambda out: out.add_block_count(1 << 30), "layers is 1073741824"),
        (lambda out: out.add_string("granitemoe.block_count", "3"), "should be a whole number"),
        (lambda out: out.add_uint16("split.count", 3), "one of 3 splits"),
    ],
)
def test_gguf_metadata_that_cannot_run(granite, tmp_path, edit, cause):
    refused(write_gguf(tmp_path / "m.gguf", granite.reference, granite.family, edit_keys=edit), cause)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop("blk.1.attn_v.weight"), "lacks the tensor blk.1.attn_v.weight"),
        (lambda t: t.update({"blk.0.attn_q.bias": np.ones(128, np.float32)}), "blk.0.attn_q.bias"),
        (lambda t: t.update({"output_norm.weight": np.ones(64, np.float32)}), r"shape \(64,\)"),
    ],
)
def test_gguf_tensors_that_do_not_fit(granite, tmp_path, edit, cause):
    refused(write_gguf(tmp_path / "m.gguf", granite.reference, granite.family, edit_tensors=edit), cause)


def test_splits_that_have_swapped_names(granite, tmp_path):
    write_gguf(tmp_path / "m.gguf", granite.reference, granite.family, split_max_tensors=12)
    first, second, third = sorted(tmp_path.iterdir())
    second.rename(spare := tmp_path / "spare"), third.rename(second), spare.rename(third)
    refused(first, "00002-of-00003.gguf is another split")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"blk.1.attn_v", b"blk.0.attn_v", "'blk.0.attn_v.weight' twice"),
        (b"granitemoe.logit_scale", b"granitemoe.block_count", "'granitemoe.block_count' twice"),
        (b"token_type\x09\0\0\0\x05", b"token_type\x09\0\0\0\x09", "list of lists"),
    ],
)
def test_a_header_that_says_something_twice_or_nests(granite, tmp_path, old, new, cause):
    (tmp_path / "m.gguf").write_bytes(granite.gguf.read_bytes().replace(old, new))
    refused(tmp_path / "m.gguf", cause)


def test_a_missing_split(granite, tmp_path):
    write_gguf(tmp_path / "m.gguf", granite.reference, granite.family, split_max_tensors=12)
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    refused(tmp_path / "m-00001-of-00003.gguf", "m-00003-of-00003.gguf is missing")


@pytest.fixture
def folder(granite, tmp_path):
    return shutil.copytree(granite.safetensors, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "rope scaling 'dynamic'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": True}, "hidden_size should be a whole number"),
        ({"hidden_size": 10**400}, "hidden_size does not fit in 64 bits"),
        ({"head_dim": 0, "partial_rotary_factor": 2}, "head_size is 0"),
        ({"hidden_act": "\ud800"}, "half of a surrogate pair"),
        ({"intermediate_size": 64}, "the configuration needs"),
    ],
)
def test_a_config_that_cannot_run(folder, changes, cause):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    refused(folder, cause)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: data[:100], "truncated"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"'), "is 'I32'"),
        ("config.json", lambda data: data[:-10], "not valid JSON"),
        ("tokenizer.json", lambda _: b"<html>", "HTML page"),
    ],
)
def test_a_damaged_file_in_a_folder(folder, name, damage, cause):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    refused(folder, cause)


@pytest.mark.parametrize(
    ("part", "changes", "cause"),
    [
        ("model", {"continuing_subword_prefix": "#" * 99}, "damaged tokenizer"),
        ("post_processor", {"single": [{"SpecialToken": {"id": "none", "type_id": 0}}]}, "damaged tokenizer"),
        ("normalizer", {"type": "Prepend", "prepend": ""}, "damaged tokenizer"),
        ("model", {"unk_token": "none", "vocab": {"a": 0}, "merges": []}, "unk_token, 'none', is not in"),
    ],
)
def test_a_tokenizer_that_its_library_cannot_cope_with(folder, part, changes, cause):
    spec = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(spec | {part: (spec[part] or {}) | changes}))
    refused(folder, cause)


def test_a_wrong_length_does_not_read_a_large_file_into_memory(tmp_path):
    with open(tmp_path / "m.gguf", "wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQIIQQ", 3, 0, 1, 0, 9, 8, 1, 1 << 28))
        file.truncate(1 << 29)
    refused(tmp_path / "m.gguf", "header claims more than 128 MiB")


def test_a_short_header_cannot_claim_millions_of_matrices(folder):
    entry = {"dtype": "F32", "shape": [4096, 2, 1], "data_offsets": [0, 32768]}
    header = json.dumps({str(number): entry for number in range(9999)}).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(32768))
    refused(folder, "claims more than .* matrices")
    entries = b"".join(struct.pack("<QII3QIQ", 4, number, 3, 1, 2, 4096, 0, 0) for number in range(9999))
    (folder / "m.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 9999, 0) + entries + bytes(40_000))
    refused(folder / "m.gguf", "claims more than .* matrices")


@pytest.mark.parametrize(
    ("name", "cause"), [("a\0", "not a possible name"), ("a" * 300, "too long")], ids=["NUL", "long"]
)
def test_a_name_that_no_file_can_have(tmp_path, name, cause):
    refused(tmp_path / name, cause)


def test_an_index_may_not_leave_its_folder(folder):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    refused(folder, "outside its folder")


def test_a_folder_of_gguf_files_suggests_one(granite):
    refused(granite.gguf.parent, "such as granitemoe.gguf")


def test_json_saved_on_windows_reads_the_same(granite, folder):
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert replace(open_model(folder), checkpoint=None) == replace(open_model(granite.safetensors), checkpoint=None)
    assert load_tokenizer(folder).encode("the fox") == load_tokenizer(granite.safetensors).encode("the fox")

"""The model that answers is the one that was loaded, whole, and understood."""

import os
import shutil
import stat

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from numoe import Client, InputError, NumoeError, rpc
from numoe.models.reading import open_model
from numoe.security import Security
from tests.support.faults import ADMIN, deployment, kill_worker, remote_workers
from tests.support.processes import http_get, numoe_json, refusal, serving, wait_until
from tests.support.scripted import write_scripted
from tests.support.tiny_models import random_tokens


def said(server):
    return server.client.generate("Hi", temperature=0).text


@pytest.fixture
def files(tmp_path):
    """The model, and another of the same size that would give its pieces in the other order."""
    model = write_scripted(tmp_path / "model.gguf")
    other = shutil.copy(model, tmp_path / "other.gguf")
    output = open_model(model).checkpoint.tensors["output.weight"]
    weights = np.memmap(other, np.float32, offset=output.extents[0].offset, shape=output.shape)
    weights[-3:] = weights[-3:][::-1].copy()
    weights.flush()
    return model, other


@pytest.mark.parametrize("flags", [(), ("--no-repack",)], ids=["packed", "mapped"])
def test_a_replaced_file_is_never_loaded(files, flags):
    model, other = files
    with serving("-m", model, *flags, machine=ADMIN) as server, Client(server.grpc, token="root") as admin:
        os.replace(other, model)
        with pytest.raises(InputError, match="has changed"):
            admin.apply()
        assert said(server) == "Good day"
        if not flags:
            kill_worker(server)
            assert said(server) == "Good day"
        kill_worker(server, with_holders=not flags)
        assert server.process.wait(30) == 1
    assert "model.gguf has changed" in server.log.splitlines()[-1]


def test_a_mapped_file_that_is_written_to_gives_no_more_answers(files):
    model, other = files
    with serving("-m", model, "--no-repack") as server:
        assert said(server) == "Good day"
        with open(model, "r+b") as file:
            file.write(other.read_bytes())
        with pytest.raises(NumoeError, match="has changed"):
            said(server)


def test_health_says_when_the_workers_cannot_come_back(files, tmp_path):
    def is_serving():
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1

    model, _ = files
    with serving("-m", model) as server, Security().channel(server.grpc, options=rpc.CHANNEL_OPTIONS) as channel:
        away = model.rename(tmp_path / "away")
        kill_worker(server, with_holders=True)
        wait_until(lambda: http_get(server.http, "/health") == (503, '{"status": "down"}'), seconds=10)
        assert (http_get(server.http, "/live")[0], is_serving()) == (200, False)
        away.rename(model)
        assert said(server) == "Good day"
        assert (http_get(server.http, "/health")[0], is_serving()) == (200, True)


def damage(path, checkpoint):
    """It changes bytes in the middle of a tensor, and leaves the file's time as it was."""
    tensor, status = checkpoint.tensors["blk.1.ffn_down_exps.weight"], path.stat()
    with open(path, "r+b") as file:
        file.seek(tensor.extents[-1].offset + 5000)
        file.write(b"\x40" * 4000)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_remote_workers_cache_is_mended(granite, tmp_path):
    def run():
        with serving("-f", file) as server:
            scores = server.client.score(random_tokens(40))
        return scores, "Sent" in server.log

    model = shutil.copy(granite.gguf, tmp_path / "model.gguf")
    with remote_workers(tmp_path, 1) as (worker,):
        file = deployment(tmp_path, model, [{"address": worker.address}])
        right, _ = run()
        (copy,) = tmp_path.glob("cache0/*/model.gguf")
        damage(copy, open_model(model).checkpoint)
        assert run() == (right, True)
        assert run() == (right, False)
        damage(model, open_model(model).checkpoint)  # A bad download, which is then mended.
        assert run()[0] != right
        shutil.copy(granite.gguf, model)
        assert run() == (right, True)
    cached = [tmp_path / "cache0", *tmp_path.glob("cache0/**/*")]
    assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in cached)


def test_a_remote_workers_own_damaged_copy_is_refused(granite, tmp_path):
    (models := tmp_path / "models").mkdir()
    damage(shutil.copy(granite.gguf, models / granite.gguf.name), open_model(granite.gguf).checkpoint)
    with remote_workers(tmp_path, 1, "--models", models) as (worker,):
        assert "is damaged" in refusal(
            "run", "-p", "a", "-f", deployment(tmp_path, granite.gguf, [{"address": worker.address}])
        )


def test_the_cache_keeps_to_its_size_and_removes_only_its_own(tiny, tmp_path):
    def words(model):
        return "run", "-p", "a", "-n", 1, "-f", deployment(tmp_path, model, [{"address": worker.address}])

    models = [tiny[family].gguf for family in ("granitemoe", "qwen3moe")]
    limit = max(model.stat().st_size for model in models) + (1 << 17)
    (others := tmp_path / "cache0" / "notes").mkdir(parents=True)
    with remote_workers(tmp_path, 1, "--cache-size", limit) as (worker,):
        for model in models:
            assert numoe_json(*words(model))["token_ids"]
            assert [path.name for path in tmp_path.glob("cache0/*/*.gguf")] == [model.name]
    with remote_workers(tmp_path, 1, "--cache-size", "1MiB") as (worker,):
        assert "--cache-size" in refusal(*words(models[0]))
    assert others.exists()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda out: out.add_string("prism.hadamard.transform", "walsh"), "prism.hadamard.transform"),
        (lambda out: out.add_uint32("fork.block_size", 128), "fork.block_size"),
        (lambda out: out.add_float32("llama.embedding_scale", 12), "llama.embedding_scale"),
        (lambda out: out.add_float32("llama.final_logit_softcapping", 30), "final_logit_softcapping"),
        (lambda out: out.add_array("llama.swiglu_clamp_exp", [7.0]), "swiglu_clamp_exp"),
        (lambda out: out.add_bool("llama.attention.causal", False), "attention.causal"),
        (lambda out: out.add_uint32("llama.attention.sliding_window", 64), "sliding_window"),
        (
            lambda out: out.add_tensor("blk.0.post_attention_norm.weight", np.ones(64, np.float32)),
            "post_attention_norm",
        ),
        (lambda out: out.add_tensor("blk.00.attn_norm.weight", np.ones(64, np.float32)), "two tensors"),
    ],
)
def test_a_file_that_is_not_fully_understood_is_refused(tmp_path, edit, cause):
    with pytest.raises(InputError, match=cause):
        open_model(write_scripted(tmp_path / "m.gguf", edit_keys=edit))


def test_notes_and_keys_that_change_nothing_are_no_obstacle(tmp_path):
    def edit(out):
        out.add_string("somebody.quantized_by", "somebody")
        out.add_uint32("quantize.imatrix.chunks_count", 300)
        out.add_uint32("llama.vocab_size", 261)
        out.add_uint32("llama.attention.sliding_window", 8192)
        out.add_bool("llama.attention.causal", True)
        out.add_float32("llama.attn_logit_softcapping", 0)

    assert open_model(write_scripted(tmp_path / "m.gguf", edit_keys=edit)).layers == 1

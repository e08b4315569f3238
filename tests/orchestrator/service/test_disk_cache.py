"""The prefix cache on disk. Replies from it are compared with transformers'."""

import asyncio
import os
import resource
import shutil
import stat

import pytest

from numoe_orchestrator.engine.kv_cache.folder import EntryFolder, entry_name
from tests.numoe.models.test_models import EXACT, ROUNDED, without_a_choice
from tests.orchestrator.engine.test_batching import ENDLESS, distance
from tests.support.faults import EXACTLY, deployment, remote_workers
from tests.support.gpus import machine_with
from tests.support.processes import ANY_PORTS, refusal, serving, wait_until
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_models import random_tokens
from tests.support.tiny_tokenizer import make_tokenizer

PROMPT = random_tokens(210)


def cached(server, model=None, allowed=EXACT, **options):
    reply = server.client.generate(token_ids=PROMPT, max_tokens=8, seed=1, **ENDLESS, **options)
    assert model is None or distance(model, PROMPT, reply) < allowed
    return reply.usage.cached_tokens


@pytest.mark.parametrize(
    "family", ["qwen35moe", *(pytest.param(each, marks=pytest.mark.slow) for each in ("granitemoe", "deepseek-v2"))]
)
def test_it_survives_a_crash_and_a_new_placement(family, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model := without_a_choice(family), family)
    flags = (*EXACTLY, "--cache-dir", folder := tmp_path / "new" / "cache")
    with serving("-m", path, "--cpu-workers", 2, "--split", "width", *flags) as server:
        assert cached(server, model) == 0
        wait_until(lambda: len(list(folder.glob("*.kv"))) == 6 + (family == "qwen35moe"))
        server.process.kill()
    assert not any(each.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for each in (folder, *folder.iterdir()))

    with remote_workers(tmp_path, 1) as (worker,):
        hosts = ("-f", deployment(tmp_path, path, [{}, {"address": worker.address}]))
        with serving(*hosts, *flags) as server:
            assert [cached(server, model), cached(server, model, cache_salt="other")] == [192, 0]
    with serving("-m", path, *flags) as server:
        assert cached(server, model, cache_salt="other") == 192


def test_a_model_with_a_window_in_every_layer_is_kept_too(tmp_path):
    """No worker has a cache of full pages then."""
    model = without_a_choice("mixtral", sliding_window=40)
    model.save_pretrained(path := tmp_path / "model")
    make_tokenizer().save_pretrained(path)
    flags = ("-m", path, "--quantize", "none", "-c", 8192, "-ub", 64, *EXACTLY, "--cache-dir", tmp_path / "cache")
    for expected in (0, 192):
        with serving(*flags) as server:
            assert cached(server, model) == expected


@pytest.mark.parametrize(("family", "kind"), [("qwen35moe", "webgpu"), ("granitemoe", "cuda")])
@pytest.mark.slow
def test_a_gpus_caches_are_kept_too(family, kind, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model := without_a_choice(family), family)
    flags = ("-m", path, "-c", 256, "--gpu", kind, "-ngl", 2, "--cpu-moe", *EXACTLY, "--cache-dir", tmp_path / "cache")
    for expected in (0, 192):
        with serving(*flags, machine=machine_with(kind)) as server:
            assert cached(server, model, ROUNDED if kind == "cuda" else EXACT) == expected


@pytest.mark.slow
def test_another_model_or_setting_finds_nothing(granite, tmp_path):
    def cached_with(*flags):
        with serving("-m", path, "--slot-save-path", tmp_path / "cache", *flags) as server:
            return cached(server)

    path = shutil.copy(granite.gguf, tmp_path / "m.gguf")
    settings = [(), ("--rope-freq-base", 500), ("-ctk", "q8_0"), ("-ctv", "q8_0"), EXACTLY, ()]
    assert [cached_with(*flags) for flags in settings] == [0, 0, 0, 0, 0, 192]
    os.utime(path)
    assert cached_with() == 0


def test_damage_costs_a_recomputation_and_one_warning(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model := without_a_choice("granitemoe"), "granitemoe")
    flags = ("-m", path, *EXACTLY, "--cache-dir", folder := tmp_path / "cache")
    with serving(*flags) as server:
        cached(server)
        cached(server, cache_salt="other")
    newest_first = sorted(folder.iterdir(), key=lambda file: -file.stat().st_mtime_ns)
    with open(newest_first[2], "r+b") as file:
        file.seek(1000)
        file.write(b"\x01\x02\x03")
    shutil.copy(newest_first[0], newest_first[6 + 4])  # It is whole, but is another entry.

    for expected, warnings in (([64, 128], 1), ([192, 192], 0)):
        with serving(*flags) as server:
            assert [cached(server, model, cache_salt="other"), cached(server, model)] == expected
        assert server.log.count("damaged") == warnings


def test_a_full_disk_costs_one_warning(granite, tmp_path):
    with serving("-m", granite.gguf, "--cache-dir", tmp_path) as server:
        resource.prlimit(server.client.status().workers[0].pid, resource.RLIMIT_FSIZE, (1000, 1000))
        assert [cached(server), cached(server, cache_salt="other"), cached(server)] == [0, 0, 192]
    assert (server.log.count("File too large"), list(tmp_path.iterdir())) == (1, [])


def test_the_folder_evicts_by_last_use_and_only_its_own(tmp_path):
    async def add(folder, *numbers):
        for number in numbers:
            async with folder.new_files(1, 10) as (file,):
                file.write_bytes(bytes(10))
                await folder.add({names[number]: file}, 10)

    async def use():
        folder = EntryFolder(tmp_path, limit=40)
        await add(folder, 0, 1, 2, 3)
        folder.mark_used(names[:2])
        await add(folder, 4)
        await folder.store_use(names[:2])

    names = [entry_name(bytes(16), bytes([number] * 20)) for number in range(5)]
    (tmp_path / "notes.kv").write_bytes(bytes(99))
    (tmp_path / f"{'0' * 32}.kv-unfinished").touch()
    asyncio.run(use())
    assert {file.name for file in tmp_path.iterdir()} == {"notes.kv", *names} - {names[2]}
    EntryFolder(tmp_path, limit=10)
    assert {file.name for file in tmp_path.iterdir()} == {"notes.kv", names[0]}


def test_bad_settings(granite):
    assert "Cannot use" in refusal("serve", "-m", granite.gguf, *ANY_PORTS, "--cache-dir", granite.gguf)
    assert "Give that too" in refusal("serve", "-m", granite.gguf, *ANY_PORTS, "--cache-disk", "1GiB")

"""AMX without the hardware: the shipped library under amxsim, and the stand-in build on its tile unit."""

import json

import pytest

from tests.support import builds
from tests.support.processes import numoe, numoe_json, refusal, serving
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_models import make_model, random_tokens


@pytest.fixture(
    params=[builds.amxsim, pytest.param(builds.stand_in, marks=pytest.mark.slow)], ids=lambda machine: machine.__name__
)
def machine(request):
    return request.param()


def test_doctor_says_that_amx_is_active(machine):
    report = numoe_json("doctor", machine=machine)
    assert (report["isa"], report["amx"]["active"]) == ("amx", True)
    assert report["tuning"]["tile_rows"].keys() == {"Q4_0", "Q4_K", "Q6_K"}


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"AMXSIM_DENY": "22"}, "Linux 5.16"),
        ({"AMXSIM_DENY": "28"}, "signal stack"),
        ({"AMXSIM_DENY": "1"}, "refused permission"),
        ({"AMXSIM_NO_PALETTE": "1"}, "no tile palette"),
    ],
)
def test_it_falls_back_and_says_why(machine, granite, env, reason):
    machine = machine.with_env(**env)
    report = numoe_json("doctor", machine=machine)
    assert (report["isa"], report["amx"]["active"]) == ("avx512-vnni", False)
    assert reason in report["amx"]["reason"]
    result = numoe("run", "-m", granite.gguf, "-p", "a", "-n", 2, machine=machine)
    assert result.returncode == 0
    assert reason in result.stderr
    assert reason in refusal("run", "-m", granite.gguf, "-p", "a", "--isa", "amx", machine=machine)


def test_a_worker_uses_tiles_only_if_it_times_them_faster(machine, granite):
    """Which unit wins depends on the simulator. The worker must act on what it says it found."""
    with serving("-m", granite.safetensors, "--quantize", "q4_0", machine=machine) as server:
        server.client.score(random_tokens(101))
        tile_rows = dict(server.client.status().workers[0].tuning.tile_rows)
        on_tiles = server.metric("numoe_kernel_macs_total", isa="amx")
        assert server.metric("numoe_kernel_macs_total", isa="avx512-vnni") > 0
    config = granite.reference.config
    token_pairs = 1 + 100 * 101 // 2  # The service's own first step, at start-up, has one token.
    attention = config.num_hidden_layers * 2 * config.hidden_size * token_pairs  # Attention always runs on tiles.
    output_layer = 100 * config.hidden_size * config.vocab_size  # So does Q8_0, for several rows.
    assert "Q4_0" in tile_rows
    assert (on_tiles > attention + output_layer) == any(tile_rows.values())
    assert (0 in tile_rows.values()) == ("timed AMX slower" in server.log)


@pytest.mark.parametrize("workers", [1, 2])
def test_tiles_do_the_work_and_are_kept_busy(machine, tmp_path, workers):
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 512, "num_hidden_layers": 2}
    path = write_gguf(tmp_path / "m.gguf", make_model("granitemoe", **sizes), "granitemoe", "Q4_0")
    machine = machine.with_env(AMXSIM_COUNTS=str(tmp_path / "counts"))
    with serving("-m", path, "--isa", "amx", "--cpu-workers", workers, machine=machine) as server:
        server.client.generate(token_ids=random_tokens(512), max_tokens=1)
        on_tiles = server.metric("numoe_kernel_macs_total", isa="amx")
        in_all = server.metric("numoe_kernel_macs_total")
    lines = [json.loads(line) for line in (tmp_path / "counts").read_text().splitlines()]
    counts = {name: sum(line[name] for line in lines) for name in lines[0]}
    assert len(lines) == 2 * workers  # A worker's holder has tried the tiles too.
    assert 0.6 <= on_tiles / counts["macs"] <= 1
    assert on_tiles / in_all >= 0.9
    dots = counts["int8_dots"] + counts["bf16_dots"]
    assert dots / counts["loads"] >= 0.9
    # Sums leave the tiles after each run, which is four dot products deep.
    assert counts["stores"] / dots <= 1 / 3
    assert counts["configs"] / dots <= 1 / 1000
    # Attention, which is in BF16, has a product with the keys and one with the values for each pair of tokens.
    attention = sizes["num_hidden_layers"] * 2 * sizes["hidden_size"] * 512 * 513 // 2
    assert (on_tiles - attention) / (in_all - attention) >= 0.9
    assert counts["int8_dots"] * 16 * 16 * 64 >= on_tiles - attention

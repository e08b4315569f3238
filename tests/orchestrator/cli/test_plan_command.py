"""`numoe plan`, the example files, and expert profiles, as a user meets them."""

import json
import math
import shutil

import jsonschema
import pytest
import yaml

from benchmarks.shape_files import write_shape
from benchmarks.shapes import SHAPES
from numoe.errors import InputError
from numoe.limits import MAX_STEP_ROWS
from numoe.models.reading import open_model
from numoe.plan_proto import plan_to_proto
from numoe_orchestrator.config.deployment import load_deployment
from numoe_orchestrator.config.deployment_writer import schema_text
from numoe_orchestrator.config.expert_profile import load_profile
from numoe_orchestrator.config.hardware_file import load_hardware
from numoe_orchestrator.planner import make_plan
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from tests.support import builds, plans
from tests.support.builds import ROOT
from tests.support.plans import GIB, QWEN3
from tests.support.processes import numoe, numoe_json, refusal, serving
from tests.support.tiny_gguf import write_gguf
from tests.support.tiny_models import make_model, random_tokens

NO_COPIES = ("--expert-cache", 0)  # A cache would hold some weights twice.
SERVER = ROOT / "deploy/hardware/two-xeons-two-gpus.yaml"
SCHEMA = ROOT / "deploy/deployment.schema.json"


@pytest.mark.parametrize("file", sorted((ROOT / "deploy").glob("*.yaml")), ids=lambda file: file.name)
def test_the_examples_fit_the_schema_and_plan(file):
    jsonschema.validate(yaml.safe_load(file.read_text()), json.loads(SCHEMA.read_text()))
    result = make_plan(load_deployment(file), ProfiledModel(QWEN3), load_hardware(SERVER))
    assert all(usage.buffers.total() for usage in result.usage)


def test_the_schema_is_current_and_catches_mistakes():
    assert SCHEMA.read_text() == schema_text(), "run `make schema`"
    validator = jsonschema.Draft202012Validator(json.loads(schema_text()))
    assert validator.is_valid({"model": "m", "placement": {"cpu-moe": 3, "no_host": "auto"}})
    for placement in ({"cpu_mo": 1}, {"split": "rows"}, {"gpu_layers": True}, {"rules": [{"layers": 1}]}):
        assert not validator.is_valid({"model": "m", "placement": placement})


def test_a_hardware_file(tmp_path):
    text = "Nodes:\r\n- {cores: 2, memory: 8 GB, bandwidth: 1.5gb/s, ISA: AMX}\r\n- {cores: 0, memory: 2G}\r\n"
    (tmp_path / "h.yaml").write_text(text, encoding="utf-8-sig")
    (node,) = load_hardware(tmp_path / "h.yaml").nodes
    assert (node.memory, node.bandwidth, node.isa, node.spill_memory) == (8e9, 1.5e9, "amx", 2 * GIB)
    for bad, cause in (("8 GB", "line 2: .*'8' is not an amount like 30GiB"), ("cores: 2", "line 2")):
        (tmp_path / "h.yaml").write_text(text.replace(bad, bad.split()[0]))
        with pytest.raises(InputError, match=cause):
            load_hardware(tmp_path / "h.yaml")


def test_deepseek_v3_on_two_sockets_and_one_gpu(tmp_path):
    write_shape(tmp_path / "v3.gguf", "deepseek3", 61, lambda *_: None, has_weights=False)
    nodes, gpu = [{"cores": 32, "memory": "256GiB", "isa": "amx"}] * 2, {"kind": "cuda", "memory": "24GiB"}
    (tmp_path / "h.yaml").write_text(json.dumps({"nodes": nodes, "gpus": [gpu]}))
    plan = numoe_json("plan", "-m", tmp_path / "v3.gguf", "--hardware", tmp_path / "h.yaml", "-c", 32768, *NO_COPIES)
    assert {(*layer["attention"], *layer["dense"]) for layer in plan["layers"]} == {("gpu0", "gpu0")}
    assert [layer["experts"] for layer in plan["layers"][2:4]] == [[], ["cpu0", "cpu1"]]
    assert sum(worker["weights"] for worker in plan["workers"]) == pytest.approx(671e9 * 18 / 32, rel=0.01)
    assert plan["workers"][2]["context"] == 61 * 32768 * 576 * 2


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("gemma4", 25),
        ("qwen4", 177),
        ("nemotron", 32),
        ("deepseek4", 284),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in {
                "qwen35dense": 27,
                "minimax": 229,
                "deepseek32": 672,
                "glm5": 744,
                "glm5next": 313,
                "mimo2": 309,
                "step35": 197,
                "ling2": 103,
                "qwen3vl": 30.5,
                "clover": 35,
            }.items()
        ),
    ],
)
def test_whole_models_on_the_example_server(tmp_path, shape, billions):
    write_shape(tmp_path / "m.gguf", shape, SHAPES[shape].layers, lambda *_: None, has_weights=False)
    tensors = open_model(tmp_path / "m.gguf").checkpoint.tensors
    assert sum(math.prod(tensor.shape) for tensor in tensors.values()) == pytest.approx(billions * 1e9, rel=0.02)
    command = ("plan", "-m", tmp_path / "m.gguf", "--hardware", SERVER, *NO_COPIES)
    if billions > 600:
        assert "GiB too little. --no-repack" in refusal(*command)
        return
    plan = numoe_json(*command)
    held = sum(tensor.held_bytes for name, tensor in tensors.items() if name != "per_layer_token_embd.weight")
    assert sum(worker["weights"] for worker in plan["workers"]) == pytest.approx(held, rel=0.04)
    assert any(worker["weights"] for worker in plan["workers"] if worker["kind"] == "cuda")


def test_plan_for_another_machine_and_write_its_settings(granite, tmp_path):
    flags = ("-ngl", 3, "--n-cpu-moe", 2, "--no-host", "-ts", "1,0", "-c", 1000, "-ot", "blk.0.ffn_up_exps=CUDA1")
    plan = numoe_json("plan", "-m", granite.gguf, "--hardware", SERVER, *flags, "--write", tmp_path / "d.yaml")
    assert [layer["attention"] for layer in plan["layers"]] == [["cpu0", "cpu1"], ["gpu0"], ["gpu0"]]
    assert [layer["experts"] for layer in plan["layers"]] == [["cpu0", "cpu1", "gpu1"], ["cpu0", "cpu1"], ["gpu0"]]
    assert [worker["kind"] for worker in plan["workers"]] == ["cpu", "cpu", "cuda", "cuda"]
    assert all(w["weights"] == sum(w["buffers"].values()) > 0 for w in plan["workers"])
    assert min(plan["estimate"].values()) > 0
    assert numoe_json("plan", "-f", tmp_path / "d.yaml", "--hardware", SERVER) == plan
    jsonschema.validate(yaml.safe_load((tmp_path / "d.yaml").read_text()), json.loads(SCHEMA.read_text()))
    assert "exists already" in refusal("plan", "-m", granite.gguf, "--write", tmp_path / "d.yaml")


def test_the_map(granite):
    draft = ("-md", granite.gguf, "-ngld", 0, "--cpu-moe-draft")
    output = numoe("plan", "-m", granite.gguf, "--hardware", SERVER, "--cpu-moe", "--host-buffers", *draft).stdout
    for words in (
        "experts 5",
        "attention, streamed experts",
        "host",
        "device",
        "draft",
        "Estimate, from assumed rates",
    ):
        assert words in output


@pytest.mark.parametrize(
    "flags", [(), ("--cpu-workers", 2), ("--cpu-workers", 3, "--split", "layers"), ("-nr",)], ids=str
)
@pytest.mark.slow
def test_planned_memory_is_what_the_workers_use(tmp_path_factory, flags):
    path = tmp_path_factory.getbasetemp() / "larger.gguf"
    if not path.exists():
        sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 512}
        write_gguf(path, make_model("granitemoe", **sizes), "granitemoe", "Q4_0")
    flags = ("-m", path, "-c", 1024, *flags)
    plan = numoe_json("plan", *flags)
    with serving(*flags) as server:
        server.client.generate(token_ids=random_tokens(1023), max_tokens=1)
        workers = server.client.status().workers
    # In a team, the peer's two buffers of partial results are resident in both workers. The plan counts them once.
    from_peer = 2 * 4 * 1023 * 1024 if len(workers) == 2 else 0
    for planned, worker in zip(plan["workers"], workers, strict=True):
        assert {name: worker.memory[name] for name in planned["buffers"]} == pytest.approx(planned["buffers"], rel=0.03)
        assert worker.memory["context"] == planned["context"]
        assert worker.resident_bytes - from_peer == pytest.approx(
            planned["weights"] + planned["context"] + planned["compute"], rel=0.1
        )
        assert sum(worker.resident_by_node.values()) in (0, pytest.approx(worker.resident_bytes, rel=0.05))


def test_a_profile_is_saved_and_used(granite, tmp_path):
    path, model = tmp_path / "profile.json", open_model(granite.gguf)
    numoe_json("run", "-m", granite.gguf, "-p", "a", "-n", 1, "--save-profile", path)
    with serving("-m", granite.gguf, "--cpu-workers", 2, "--split", "layers", "--expert-profile", path) as server:
        server.client.score(random_tokens(100))
        numoe_json("status", "--grpc", server.grpc, "--save-profile", path)
        assert server.metric("numoe_expert_tokens_total", layer="2", expert="4") == load_profile(path, model)[2][4]
    counts = load_profile(path, model)
    assert [sum(layer) for layer in counts] == [100 * granite.reference.config.num_experts_per_tok] * 3
    path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    assert load_profile(path, model) == counts


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1, "counts": [[1, 2]]}', "another model. This one has 3 blocks of 7 experts"),
        ('{"version": 2, "counts": 0}', "needs a later numoe"),
        ('{"version": 1, "counts": [[-1]]}', "not an expert profile: expert 0 of block 0 has -1"),
        ('{"version": 1, "counts": [[1200.0, "7"]]}', 'expert 1 of block 0 has "7"'),
        ('{"version": "1", "counts": []}', '"version" is "1"'),
        ('{"version": 1,\0 "counts": []}', "NUL characters"),
        ('{"version": 1,\n"counts": [[1', "line 2: this is not valid JSON"),
    ],
)
def test_a_bad_profile(granite, tmp_path, text, cause):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_profile(tmp_path / "p.json", open_model(granite.gguf))


def test_saving_a_profile_replaces_nothing_else(granite):
    assert "is not an expert profile" in refusal("run", "-m", granite.gguf, "-p", "a", "--save-profile", granite.gguf)


@pytest.mark.skipif(not shutil.which("numactl"), reason="numactl is not installed")
def test_under_numactl(granite):
    line = "-t 64 -b 1024 -c 1024 -n 64 --numa numactl -p Hello -no-cnv --n-gpu-layers 10 --no-host --gpu none"
    result = numoe("run", "-m", granite.gguf, *line.split(), machine=builds.Machine(("numactl", "-N", "0", "-m", "0")))
    assert result.returncode == 0, result.stderr
    assert "no GPU" in result.stderr
    assert "0: 100%" in result.stdout


def test_offload_rows_that_no_step_reaches_still_fit_a_message():
    plan = plans.planned(plans.machine(gpus=[24]), cpu_moe=True, no_host=False, offload_rows=1 << 40).plan
    assert plan_to_proto(plan).models[0].offload_rows > MAX_STEP_ROWS

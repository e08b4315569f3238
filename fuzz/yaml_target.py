"""Deployment and hardware files, and planning with them. The first byte says which, and how to read the others."""

import json
from copy import deepcopy
from dataclasses import replace

import yaml

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.using import GIB, SCRATCH, SERVER, checked_plan, is_new
from numoe.models.reading import open_model
from numoe.plan import WorkerPlan
from numoe_orchestrator.config.deployment import Deployment, load_deployment
from numoe_orchestrator.config.hardware_file import load_hardware
from numoe_orchestrator.hardware.machine import Hardware, Host
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_orchestrator.planner.workers import remote_workers

MAX_BYTES = 1024
_DEPLOYMENTS = [
    "model: &m {source: m, context: 64, step_rows: 8, cache_type_k: q8_0, states: 2}\ndraft: {model: {<<: *m}}",
    "model: m\nworkers: [{name: a, cpus: 0-2, memory: 1GiB}, {numa_node: 1}, {kind: cuda, device: 1, memory: 900MB}]\n"
    "placement: {threads: 4, split: auto, rules: [{layers: 0-1, experts: [0, 2], workers: [a, CUDA0]}]}",
    "model: m\nplacement: {gpu_layers: 3, cpu_moe: 1, no_host: false, offload_rows: 8, tensor_split: [3, 1, 0]}",
    "model: m\nplacement: {override_tensor: ['up_exps=CPU', 'blk\\.[01]\\.=CUDA0'], repack: false, isa: avx2}",
    "model: m\nworkers: [{name: a}, {address: 'b:1', blocks: 1}, {ray: 2, memory: 1G}]\nserve: {http: ':1'}",
    "model: m\nworkers: [{address: 'b:1'}, {address: 'c:1', blocks: 2}]",
    *(path.read_text() for path in sorted(edits.ROOT.glob("deploy/*.yaml"))),
]
_MACHINES = [
    "nodes: [{cores: 2, memory: 1G, bandwidth: 1MB/s}, {cores: 0, memory: 1M}]\ngpus: [{kind: webgpu, memory: 1M}]",
    *(path.read_text() for path in sorted(edits.ROOT.glob("deploy/hardware/*.yaml"))),
]
_TREES = [yaml.safe_load(text) for text in (*_DEPLOYMENTS, *_MACHINES)]

# After one of these first bytes, an input is the text of the file itself.
_AS_DEPLOYMENT = b"\xfe"
_AS_MACHINE = b"\xff"

_WORDS = [
    *edits.words_in("orchestrator/*/config/deployment*.py", "orchestrator/*/config/choices.py"),
    *("CPU", "CUDA0", "CUDA1", "a", "cpu0", "gpu0", "1MiB", "999999TiB", "1MB/s", "9999TB/s", "0-1", "7-9", ".=CPU"),
]
_SUBJECTS = [
    ProfiledModel(open_model(tiny_models() / f"{name}.gguf")) for name in ("qwen3next", "deepseek-v3", "llama")
]


def seeds() -> list[bytes]:
    deployments = [_AS_DEPLOYMENT + text.encode() for text in _DEPLOYMENTS]
    machines = [_AS_MACHINE + text.encode() for text in _MACHINES]
    return edits.unedited(_TREES) + deployments + machines


def try_input(data: bytes) -> None:
    text, is_machine = _file_from(data)
    path = SCRATCH / "file.yaml"
    path.write_bytes(text)
    if is_machine:
        deployment = Deployment.model_validate({"model": "m"})
        hardware = load_hardware(path)
    else:
        deployment = load_deployment(path)
        hardware = _with_hosts(deployment)
    subject = sum(data) % len(_SUBJECTS)
    if is_new(repr(deployment), hardware, subject):
        checked_plan(deployment, _SUBJECTS[subject], hardware)


def _file_from(data: bytes) -> tuple[bytes, bool]:
    """Returns the file's text, and whether it is a hardware file."""
    if data.startswith((_AS_DEPLOYMENT, _AS_MACHINE)):
        return data[1:], data.startswith(_AS_MACHINE)
    seed, rngs = edits.seed_and_edits(data[: edits.MAX_BYTES], _TREES)
    tree = deepcopy(seed)
    for rng in rngs:
        edits.edit_tree(tree, rng, _WORDS)
    return json.dumps(tree).encode(), "nodes" in seed


def _with_hosts(deployment: Deployment) -> Hardware:
    """Pretends that every remote worker has answered. Nothing is contacted."""
    hosts = []
    for index, worker in enumerate(remote_workers(deployment)):
        plan = WorkerPlan(worker.name, (0,), 1, False, address=f"host{index}:1")
        hosts.append(Host(plan, GIB, 1e10, 1e11, 1e9, 1e-3))
    return replace(SERVER, hosts=tuple(hosts))

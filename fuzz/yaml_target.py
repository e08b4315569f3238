"""Deployment and hardware files, and planning with them. The first byte says which, and how to read the others."""

import json
from copy import deepcopy
from dataclasses import replace
from typing import Any

import yaml

from fuzz import edits
from fuzz.models import tiny_models
from fuzz.using import GIB, SCRATCH, SERVER, checked_plan, is_new
from numoe.checkpoint import open_checkpoint
from numoe.plan import WorkerPlan
from numoe_orchestrator.config.deployment import Deployment, load_deployment
from numoe_orchestrator.config.hardware_file import load_hardware
from numoe_orchestrator.hardware.machine import Hardware, Host
from numoe_orchestrator.planner import Subject
from numoe_orchestrator.planner.workers import remote_workers

MOST_BYTES = 1024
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
_AS_DEPLOYMENT, _AS_MACHINE = b"\xfe", b"\xff"  # The other bytes are the text itself.
_WORDS = [
    *edits.words_in("orchestrator/*/deployment.py", "orchestrator/*/choices.py"),
    *("CPU", "CUDA0", "CUDA1", "a", "cpu0", "gpu0", "1MiB", "999999TiB", "1MB/s", "9999TB/s", "0-1", "7-9", ".=CPU"),
]
_SUBJECTS = [Subject(open_checkpoint(tiny_models() / f"{name}.gguf")) for name in ("qwen3next", "deepseek-v3", "llama")]


def seeds() -> list[bytes]:
    texts = [*(_AS_DEPLOYMENT + t.encode() for t in _DEPLOYMENTS), *(_AS_MACHINE + t.encode() for t in _MACHINES)]
    return [*edits.unedited(_TREES), *texts]


def try_input(data: bytes) -> None:
    path, text, is_machine = SCRATCH / "file.yaml", data[1:], data[:1] == _AS_MACHINE
    if data[:1] not in (_AS_DEPLOYMENT, _AS_MACHINE):
        seed, rolls = edits.split(data[: edits.MOST_BYTES], _TREES)
        tree: Any = deepcopy(seed)
        for dice in rolls:
            edits.edit_tree(tree, dice, _WORDS)
        text, is_machine = json.dumps(tree).encode(), "nodes" in seed
    path.write_bytes(text)
    if is_machine:
        deployment, hardware = Deployment.model_validate({"model": "m"}), load_hardware(path)
    else:
        deployment = load_deployment(path)
        hardware = _with_hosts(deployment)
    subject = sum(data) % len(_SUBJECTS)
    if is_new(repr(deployment), hardware, subject):
        checked_plan(deployment, _SUBJECTS[subject], hardware)


def _with_hosts(deployment: Deployment) -> Hardware:
    """Every remote worker answers. Nothing is contacted."""
    listed = enumerate(remote_workers(deployment))
    workers = (WorkerPlan(worker.name, (0,), 1, False, address=f"host{n}:1") for n, worker in listed)
    return replace(SERVER, hosts=tuple(Host(worker, GIB, 1e10, 1e11, 1e9, 1e-3) for worker in workers))

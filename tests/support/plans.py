"""Models and machines that exist only as descriptions."""

from pathlib import Path

from numoe.checkpoint import Checkpoint, Config, Extent, Tensor
from numoe.checkpoint.config import Rope, Routing
from numoe.checkpoint.families import find
from numoe.checkpoint.shapes import expected_shapes
from numoe.checkpoint.weight_types import F32, NATIVE
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.hardware.machine import Gpu, Hardware, Node
from numoe_orchestrator.planner import Subject, make_plan

MIB, GIB = 1 << 20, 1 << 30
TYPES = {kind.name: kind for kind in NATIVE.values()}


def header(kind="Q4_0", tied=False, family="qwen3moe", **changes):
    """Qwen3-30B-A3B's, unless it is changed."""
    sizes = {"layers": 48, "hidden": 2048, "heads": 32, "kv_heads": 4, "head_size": 128, "experts": 128, "top_k": 8}
    sizes |= {"expert_width": 768, "vocabulary": 151936, "context_length": 40960} | changes
    sizes |= {"routing": Routing(sizes.pop("top_k")), "rope": Rope((1.0,) * 16)}
    config, tensors = Config(family, **{"norm_epsilon": 1e-6, "attention_scale": 1.0} | sizes), {}
    for name, shape in (
        expected_shapes(config, find(family, "")) | {"output.weight": (config.vocabulary, config.hidden)}
    ).items():
        own = (
            F32
            if len(shape) == 1 or "gate_inp" in name
            else TYPES[kind if shape[-1] % 256 == 0 or kind == "F16" else "Q4_0"]
        )
        tensors[name] = Tensor(shape, own, own, (Extent(Path("m.gguf"), 0),))
    if tied:
        del tensors["output.weight"]
    return Checkpoint(Path("m.gguf"), config, tensors)


QWEN3 = header()


def machine(nodes=((16, 128),), gpus=(), **options):
    """Nodes are cores and GiB, and GPUs are GiB."""
    first, made = 0, []
    for number, (cores, memory) in enumerate(nodes):
        made.append(Node(number, tuple((cpu,) for cpu in range(first, first + cores)), int(memory * GIB)))
        first += cores
    cards = tuple(Gpu("cuda", device, int(memory * GIB)) for device, memory in enumerate(gpus))
    return Hardware(tuple(made), sum(node.memory for node in made), gpus=cards, **options)


def planned(hardware, checkpoint=QWEN3, context=4096, workers=(), counts=None, **placement):
    deployment = Deployment(model={"source": "m", "context": context}, workers=workers, placement=placement)
    return make_plan(deployment, Subject(checkpoint, counts), hardware)


def holders(result, kind, layer):
    shards = result.plan.models[0].shards_of(kind, layer)
    return [result.plan.workers[shard.worker].name for shard in shards if not shard.streamed]


def layers_on(result, worker, kind):
    return [n for n in range(result.plan.models[0].stages[-1].end) if worker in holders(result, kind, n)]


def weights_of(result):
    return {worker.name: usage.buffers.total() for worker, usage in zip(result.plan.workers, result.usage, strict=True)}

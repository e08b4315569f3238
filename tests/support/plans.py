"""Models and machines that exist only as descriptions."""

from dataclasses import replace
from pathlib import Path

from numoe.checkpoint.tensor import Checkpoint, Extent, Tensor
from numoe.checkpoint.weight_types import NATIVE
from numoe.graph.parameters import RecurrentHeads, Rope, Routing
from numoe.models.model import LanguageModel
from numoe.models.sublayers.attention import GroupedQueryAttention, HeadNorms
from numoe.models.sublayers.base import RmsNorm
from numoe.models.sublayers.feed_forward import DenseFeedForward, MixtureOfExperts, RoutedExperts, Router
from numoe.models.sublayers.latent_attention import LatentAttention
from numoe.models.sublayers.recurrent import GatedDeltaNet
from numoe.models.sublayers.residual import PreNorm
from numoe.models.sublayers.vocabulary import OutputLayer, OutputProjection, TokenEmbedding
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.hardware.machine import Gpu, Hardware, Node
from numoe_orchestrator.planner import make_plan
from numoe_orchestrator.planner.profiled_model import ProfiledModel

MIB, GIB = 1 << 20, 1 << 30
PATH = Path("m.gguf")
TYPES = {kind.name: kind for kind in NATIVE.values()}


def header(
    kind="Q4_0",
    tied=False,
    layers=48,
    hidden=2048,
    heads=32,
    kv_heads=4,
    head_size=128,
    experts=128,
    top_k=8,
    expert_width=768,
    vocabulary=151936,
    context_length=40960,
    shared_width=0,
    dense=(),
    dense_width=0,
    recurrent=(),
    has_latent=False,
):
    """Returns Qwen3-30B-A3B, unless it is changed. `dense` and `recurrent` name blocks."""
    rope = Rope((1.0,) * 16)

    def norm(stem):
        return RmsNorm(stem, hidden, 1e-6)

    def attention(layer):
        if layer in recurrent:
            return GatedDeltaNet(hidden, RecurrentHeads(4, 8, 128, 128, 4, is_tiled=True), 1e-6)
        if has_latent:
            return LatentAttention(hidden, heads, head_size, 128, 512, rope, 1.0, 1e-6, query_rank=256)
        return GroupedQueryAttention(hidden, heads, kv_heads, head_size, rope, 1.0, norms=HeadNorms(1e-6))

    def feed_forward(layer):
        if layer in dense:
            return PreNorm(norm("ffn_norm"), DenseFeedForward(hidden, dense_width))
        shared = (
            DenseFeedForward(hidden, shared_width, True, has_sigmoid_gate=bool(recurrent)) if shared_width else None
        )
        router = Router(hidden, experts, Routing(top_k))
        return PreNorm(norm("ffn_norm"), MixtureOfExperts(router, shared, RoutedExperts(hidden, experts, expert_width)))

    blocks = tuple((PreNorm(norm("attn_norm"), attention(layer)), feed_forward(layer)) for layer in range(layers))
    output = OutputLayer(norm("output_norm"), OutputProjection(hidden, vocabulary, tied))
    model = LanguageModel(
        "made-up", Checkpoint(PATH, {}), context_length, TokenEmbedding(hidden, vocabulary), blocks, output
    )
    tensors = {name: _tensor(name, shape, kind) for name, shape in model.shapes().items()}
    return replace(model, checkpoint=Checkpoint(PATH, tensors))


def _tensor(name, shape, kind):
    if len(shape) == 1 or "gate_inp" in name or "conv1d" in name:
        kind = "F32"
    elif shape[-1] % 256 and kind != "F16":
        kind = "Q4_0"
    return Tensor(shape, TYPES[kind], TYPES[kind], (Extent(PATH, 0),))


QWEN3 = header()


def machine(nodes=((16, 128),), gpus=(), **options):
    """Nodes are cores and GiB, and GPUs are GiB."""
    first, made = 0, []
    for number, (cores, memory) in enumerate(nodes):
        made.append(Node(number, tuple((cpu,) for cpu in range(first, first + cores)), int(memory * GIB)))
        first += cores
    cards = tuple(Gpu("cuda", device, int(memory * GIB)) for device, memory in enumerate(gpus))
    return Hardware(tuple(made), sum(node.memory for node in made), gpus=cards, **options)


def planned(hardware, model=QWEN3, context=4096, workers=(), counts=None, **placement):
    deployment = Deployment(model={"source": "m", "context": context}, workers=workers, placement=placement)
    return make_plan(deployment, ProfiledModel(model, counts), hardware)


def holders(result, kind, layer):
    shards = result.plan.models[0].shards_of(kind, layer)
    return [result.plan.workers[shard.worker].name for shard in shards if not shard.streamed]


def layers_on(result, worker, kind):
    return [n for n in range(result.plan.models[0].stages[-1].end) if worker in holders(result, kind, n)]


def weights_of(result):
    return {worker.name: usage.buffers.total() for worker, usage in zip(result.plan.workers, result.usage, strict=True)}

"""What DeepSeek-V4 and GLM-5.3-Flash share: residual streams that Sinkhorn's method mixes, and a limited SwiGLU."""

from pathlib import Path

from numoe.checkpoint import recipes
from numoe.checkpoint.tensor import Tensor
from numoe.errors import InputError
from numoe.graph.parameters import Activation, ActivationKind
from numoe.graph.weights import Tensors
from numoe.models.bounds import bounded
from numoe.models.families.family import Family, limited, rms_norm, take
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.sublayers.base import Branch, Sublayer
from numoe.models.sublayers.streams import MixedStreams, Streams, StreamWeigher
from numoe.models.sublayers.vocabulary import TokenEmbedding

MIXER_NAMES = {
    name: f"hc_{stem}_{part}.weight"
    for stem in ("attn", "ffn")
    for part in ("fn", "base", "scale")
    for name in (f"hc_{stem}_{part}", f"{stem}_hc.{part}")
}


class HyperConnected(Family):
    def arrange_mixers(self, settings: Hyperparameters, tensors: dict[str, Tensor]) -> None:
        count = streams_of(settings).streams
        for stem in ("hc_attn", "hc_ffn"):
            fold_scales(tensors, stem, (count, count, count * count), settings.where)

    def embedding(self, settings: Hyperparameters, tensors: Tensors) -> TokenEmbedding:
        return TokenEmbedding(settings.hidden, settings.vocabulary, streams=streams_of(settings).streams)

    def sublayer(self, settings: Hyperparameters, stem: str, branch: Branch) -> Sublayer:
        count = streams_of(settings).streams
        iterations = settings.get("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters", int)
        return MixedStreams(weigher(settings, f"hc_{stem}", count * (count + 2), f"{stem}_norm"), branch, iterations)

    def activation(self, settings: Hyperparameters, layer: int, is_routed: bool) -> Activation:
        limit = settings.of_block(settings.key("swiglu_clamp_exp", "swiglu_limit"), layer, float, 0.0)
        shared_limit = settings.of_block(settings.key("swiglu_clamp_shexp", "swiglu_limit"), layer, float, limit)
        return limited(ActivationKind.LIMITED_SWIGLU, limit if is_routed else shared_limit)


def streams_of(settings: Hyperparameters) -> Streams:
    count = bounded("streams", settings.get("hyper_connection.count", "hc_mult", int), settings.where)
    return Streams(count, settings.hidden, settings.norm_epsilon)


def weigher(settings: Hyperparameters, stem: str, gate_count: int, norm_stem: str) -> StreamWeigher:
    floor = settings.get("hyper_connection.epsilon", "hc_eps", float)
    return StreamWeigher(stem, streams_of(settings), gate_count, floor, rms_norm(norm_stem, settings))


def fold_scales(tensors: dict[str, Tensor], stem: str, gate_counts: tuple[int, ...], where: Path) -> None:
    """Each kind of gate has a scale, which goes into its columns of the matrix."""
    matrix = tensors.get(f"{stem}_fn.weight")
    if matrix is None or matrix.shape[:-1] != (sum(gate_counts),):
        return
    scales = take(tensors, f"{stem}_scale.weight", (len(gate_counts),))
    if scales is None:
        raise InputError(f"{where} lacks the {len(gate_counts)} scales of {stem}. Download or convert the model again.")
    tensors[f"{stem}_fn.weight"] = recipes.scaled_columns(matrix, scales, gate_counts)

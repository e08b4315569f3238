"""Makes a predictor from the first of a checkpoint's blocks for multi-token prediction."""

from dataclasses import replace

from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.errors import InputError
from numoe.models.bounds import bounded
from numoe.models.families.family import BlockTensors, Family
from numoe.models.hyperparameters import Hyperparameters
from numoe.models.model import LanguageModel
from numoe.models.reading.assembly import assemble_block, check_tensors, in_block, sorted_by_layer
from numoe.models.sublayers.prediction import HIDDEN_STATES, JoinStates, StatesLookup
from numoe.models.sublayers.streams import Streams
from numoe.models.sublayers.vocabulary import TokenEmbedding

# A predictor's block may have these tensors, in place of the model's own embeddings and output layer.
_OWN_ENDS = {
    "nextn.embed_tokens.weight": "token_embd.weight",
    "nextn.shared_head_head.weight": "output.weight",
    "nextn.shared_head_norm.weight": "output_norm.weight",
    **{
        f"nextn.hc_head_{part}.weight": f"output_hc_{part}.weight"
        for part in ("norm", "down", "up", "fn", "base", "scale")
    },
}


def has_only_a_predictor(settings: Hyperparameters, stored: Checkpoint) -> bool:
    has_first_block = any(name.startswith("blk.0.") for name in stored.tensors)
    return _has_predictor(settings, stored) and not has_first_block


def with_predictor(
    model: LanguageModel, family: Family, settings: Hyperparameters, stored: Checkpoint
) -> LanguageModel:
    """The model answers as well without a predictor, so a predictor that cannot run is no error."""
    if not _has_predictor(settings, stored):
        return model
    try:
        return replace(model, predictor=assemble_predictor(family, settings, stored))
    except InputError as error:
        return replace(model, predictor_obstacle=str(error))


def assemble_predictor(family: Family, settings: Hyperparameters, stored: Checkpoint) -> LanguageModel:
    ends, by_layer = sorted_by_layer(family, stored)
    own = by_layer[settings.layers]
    ends |= {name: own.pop(own_name) for own_name, name in _OWN_ENDS.items() if own_name in own}
    family.arrange_ends(settings, ends)
    block = assemble_block(family, settings, settings.layers, own, stored.path)

    parts = (part for sublayer in block for part in sublayer.walk())
    one_stream = Streams(1, settings.hidden, settings.norm_epsilon)
    streams = next((part for part in parts if isinstance(part, Streams)), one_stream)
    lookups = (StatesLookup(HIDDEN_STATES, streams),)
    predictor = LanguageModel(
        family.name,
        Checkpoint(stored.path, in_block(0, own)),
        bounded("context_length", settings.context_length, settings.where),
        TokenEmbedding(settings.hidden, settings.vocabulary, streams=streams.streams, lookups=lookups),
        blocks=((JoinStates(streams, _norm_size(own, streams)), *block),),
        output=family.output(settings, is_tied="output.weight" not in ends),
    ).keeping_states()

    needed: dict[str, Tensor] = {name: ends[name] for name in predictor.shapes() if name in ends}
    predictor = replace(predictor, checkpoint=Checkpoint(stored.path, needed | in_block(0, own)))
    check_tensors(predictor)
    return predictor


def _has_predictor(settings: Hyperparameters, stored: Checkpoint) -> bool:
    return f"blk.{settings.layers}.nextn.enorm.weight" in stored.tensors


def _norm_size(own: BlockTensors, streams: Streams) -> int:
    norm = own.get("nextn.hnorm.weight")
    return streams.width if norm and norm.shape == (streams.width,) else streams.hidden

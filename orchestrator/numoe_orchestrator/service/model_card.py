"""What can be said of a model from its files, without loading it."""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from numoe.checkpoint.byte_ranges import files_of
from numoe.models.reading import open_model
from numoe_orchestrator.config.deployment import MAX_MODELS
from numoe_orchestrator.service.planning import encoder_path
from numoe_orchestrator.service.setup import Catalog, Offer, pooling_of
from numoe_orchestrator.text.chat.chat import Chat
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer


@dataclass(frozen=True)
class ModelCard:
    architecture: str
    is_gguf: bool
    file_bytes: int
    modified: float
    digest: str  # This changes with the files, but is no hash of their contents.
    parameters: int
    weight_type: str  # Most of the weights have this type.
    context_length: int
    width: int
    blocks: int
    experts: int


@dataclass(frozen=True)
class Abilities:
    chat_template: str
    pooling: str | None
    is_made_to_pool: bool
    takes_tools: bool
    can_reason: bool
    reads_images: bool


def card_of(catalog: Catalog, offer: Offer) -> ModelCard:
    path = catalog.locate(offer.deployment.model.source)
    return _read_card(path, _version_of(path))


def abilities_of(catalog: Catalog, offer: Offer) -> Abilities:
    """This reads the tokenizer, which can take a second."""
    settings = offer.deployment.model
    path = catalog.locate(settings.source)
    chat = Chat(load_tokenizer(path, changes=settings.changes))
    chat.close()
    vocabulary = chat.tokenizer.vocabulary
    template = vocabulary.chat_template or ""
    takes_tools = "tools" in (vocabulary.tool_template or template) or chat.format.describes_tools
    pooling = pooling_of(offer.deployment, vocabulary, catalog.always_embeds)
    reads_images = encoder_path(settings, open_model(path)) is not None
    return Abilities(template, pooling, vocabulary.pooling is not None, takes_tools, chat.can_reason, reads_images)


def _version_of(path: Path) -> tuple[tuple[int, int], ...]:
    """Returns each file's size, and its time in nanoseconds."""
    return tuple((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files_of(path)))


@lru_cache(MAX_MODELS)
def _read_card(path: Path, version: tuple[tuple[int, int], ...]) -> ModelCard:
    model = open_model(path)
    weights_by_type: Counter[str] = Counter()
    for tensor in model.checkpoint.tensors.values():
        weights_by_type[tensor.type.name] += math.prod(tensor.shape)
    return ModelCard(
        architecture=model.architecture,
        is_gguf=not path.is_dir(),
        file_bytes=sum(size for size, _ in version),
        modified=max(time for _, time in version) / 1e9,
        digest=hashlib.sha256(repr((path.name, version)).encode()).hexdigest(),
        parameters=weights_by_type.total(),
        weight_type=weights_by_type.most_common(1)[0][0],
        context_length=model.context_length,
        width=model.embedding.hidden,
        blocks=model.layers,
        experts=model.experts,
    )

"""Everything that is decided before a service starts any process."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from numoe.models.model import LanguageModel
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.engine.kv_cache.folder import EntryFolder
from numoe_orchestrator.engine.speculative.advisor import DraftLengths
from numoe_orchestrator.requests.defaults import Defaults
from numoe_orchestrator.service.arrangement import Placer
from numoe_orchestrator.text.tokenizer.tokenizer import Vocabulary


@dataclass(frozen=True)
class Setup:
    name: str
    has_alias: bool  # The name then stays when the model changes.
    model: LanguageModel
    deployment: Deployment
    place: Placer
    connect_seconds: float  # Remote workers have this long to start listening.
    max_running: int
    max_waiting: int
    request_seconds: float | None  # A request may take this long.
    draft_lengths: DraftLengths
    defaults: Defaults
    chat_template: str | None  # This replaces the model's own.
    takes_chats: bool  # If so, a chat template that does not work is an error at start-up.
    flag_keys: frozenset[str]  # These come from `keys_changed_by_flags`.
    prefills_assistant: bool = True  # Over HTTP, a last message of the assistant's is continued.
    shows_slots: bool = True
    cache_folder: EntryFolder | None = None  # This keeps the prefix cache across restarts.
    always_embeds: bool = False  # Even a model that has no pooling of its own makes embeddings.


@dataclass(frozen=True)
class Offer:
    """A model that requests may name. `Setup` explains the fields."""

    name: str
    has_alias: bool
    deployment: Deployment
    flag_keys: frozenset[str]


@dataclass(frozen=True)
class Catalog:
    """The models of a process."""

    offers: tuple[Offer, ...]
    default: Setup | None  # This is for the first offer. It is loaded at start-up, and takes requests that name none.
    setup_for: Callable[[Offer], Setup]
    locate: Callable[[str], Path]  # This knows every offer's files, and so downloads nothing.
    deployment: Deployment  # This lists all the models.
    max_loaded: int
    idle_seconds: float | None  # A model leaves after it has been idle for this long.
    max_waiting: int  # This many requests may wait for models to load.
    has_llama_metrics: bool
    always_embeds: bool


def name_of(source: str) -> str:
    """Returns the name of a model that has no alias."""
    return Path(source).absolute().name if os.path.exists(source) else source.rstrip(":")


def pooling_of(deployment: Deployment, vocabulary: Vocabulary, always_embeds: bool) -> str | None:
    """Returns None for a model that neither embeds nor reranks."""
    fallback = "last" if always_embeds else None
    return deployment.model.pooling or vocabulary.pooling or fallback

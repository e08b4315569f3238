"""Everything that is decided before a service starts any process."""

import os
from dataclasses import dataclass
from pathlib import Path

from numoe.models.model import LanguageModel
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.engine.kv_cache.folder import EntryFolder
from numoe_orchestrator.engine.speculative.advisor import DraftLengths
from numoe_orchestrator.requests.defaults import Defaults
from numoe_orchestrator.service.arrangement import Placer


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
    has_llama_metrics: bool = False
    cache_folder: EntryFolder | None = None  # This keeps the prefix cache across restarts.


def name_of(source: str) -> str:
    """Returns the name of a model that has no alias."""
    return Path(source).absolute().name if os.path.exists(source) else source.rstrip(":")

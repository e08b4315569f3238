"""OLMoE: one RMS norm over all of a row's queries, and one over its keys."""

from dataclasses import replace

from numoe.checkpoint.config import Config
from numoe.checkpoint.families.family import HEAD_NORMS, Family, FolderKeys
from numoe.checkpoint.settings import Settings


class Olmoe(Family):
    def gguf_config(self, c: Config, keys: Settings) -> Config:
        return replace(c, norms_across_heads=True)

    def folder_config(self, c: Config, keys: FolderKeys) -> Config:
        return replace(c, norms_across_heads=True)


FAMILY = Olmoe("olmoe", ("olmoe",), needs=HEAD_NORMS, normalises_routes=False)

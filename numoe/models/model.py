"""A language model: its embeddings, its blocks of sublayers, and its output layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from numoe.checkpoint.tensor import Checkpoint
from numoe.graph.builder import GraphBuilder
from numoe.graph.rows import Rows, RowsShape
from numoe.models.sublayers.base import RESIDUAL, Division, Layer, LayerTensors, Module, RunModules, Shapes, Sublayer
from numoe.models.sublayers.vocabulary import OutputLayer, TokenEmbedding
from numoe.plan import EMBEDDINGS, EXPERTS, Shard

Block = tuple[Sublayer, ...]


@dataclass(frozen=True)
class LanguageModel:
    """Its layers are the blocks, counted from 0, and then the output layer."""

    architecture: str  # This is GGUF's name for the family.
    checkpoint: Checkpoint
    context_length: int
    embedding: TokenEmbedding
    blocks: tuple[Block, ...]
    output: OutputLayer

    @property
    def layers(self) -> int:
        """The number of blocks, which is also the output layer's number."""
        return len(self.blocks)

    @property
    def vocabulary(self) -> int:
        return self.embedding.vocabulary

    @cached_property
    def routed_layers(self) -> list[int]:
        return [layer for kind, layer in self.all_modules if kind == EXPERTS]

    @cached_property
    def experts(self) -> int:
        """The number of experts that a router chooses from, which is 0 in a dense model."""
        return max((self.division(EXPERTS, layer).experts for layer in self.routed_layers), default=0)

    @cached_property
    def is_recurrent(self) -> bool:
        return any(module.cache == "states" for module in self.all_modules.values())

    @cached_property
    def all_modules(self) -> dict[tuple[str, int], Module]:
        """Every module by its kind and its layer, in the order in which they run."""
        modules: dict[tuple[str, int], Module] = {(EMBEDDINGS, 0): self.embedding}
        for layer in range(self.layers + 1):
            for module in self.modules_of(layer):
                modules[module.kind, layer] = module
        return modules

    def sublayers_of(self, layer: int) -> Block:
        return self.blocks[layer] if layer < self.layers else (self.output,)

    def modules_of(self, layer: int) -> Iterator[Module]:
        for sublayer in self.sublayers_of(layer):
            yield from sublayer.modules

    def module(self, kind: str, layer: int) -> Module:
        return self.all_modules[kind, layer]

    def division(self, kind: str, layer: int) -> Division:
        return self.module(kind, layer).division(self._tensors_of(layer, kind))

    def whole_shard(self, kind: str, layer: int, worker: int = 0) -> Shard:
        division = self.division(kind, layer)
        return Shard(worker, layer, kind, (range(division.size),) * division.experts)

    def residual_shape(self, layer: int) -> RowsShape:
        """Returns the shape of the residual stream as it enters a layer."""
        return RowsShape(self.embedding.hidden, only_outputs=layer >= self.layers)

    # Tensors go by their full names in these methods.

    def shapes(self) -> Shapes:
        """Returns every tensor that the model needs."""
        shapes = {}
        for layer in range(self.layers + 1):
            shapes.update(self.stage_shapes(layer))
        for (kind, layer), module in self.all_modules.items():
            shapes.update(self.module_shapes(kind, layer))
            shapes.update(module.global_shapes())
        return shapes

    def stage_shapes(self, layer: int) -> Shapes:
        """Returns the tensors of a layer that its stage holds, such as norms and routers."""
        shapes = {}
        for sublayer in self.sublayers_of(layer):
            shapes.update(sublayer.shapes())
        return self._tensors_of(layer).with_full_names(shapes)

    def module_shapes(self, kind: str, layer: int) -> Shapes:
        return self._tensors_of(layer, kind).with_full_names(self.module(kind, layer).shapes())

    # These methods build the forward pass.

    def build_embedding(self, graph: GraphBuilder, run_modules: RunModules) -> Rows:
        return graph.sum(run_modules(0, [self.embedding], []))

    def build_layers(self, graph: GraphBuilder, layers: range, residual: Rows, run_modules: RunModules) -> Rows | None:
        """Returns the residual stream after these layers, or None after the output layer."""
        values = {RESIDUAL: residual}
        for number in layers:
            layer = Layer(number, graph, self._tensors_of(number), run_modules, {RESIDUAL: values[RESIDUAL]})
            self._build_layer(layer)
            values = layer.values
        return values.get(RESIDUAL)

    def build_shard(self, graph: GraphBuilder, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        module = self.module(shard.kind, shard.layer)
        return module.build(graph, self._tensors_of(shard.layer, shard.kind), shard, inputs)

    def _build_layer(self, layer: Layer) -> None:
        sublayers = self.sublayers_of(layer.number)
        if layer.number != self.layers - 1:
            for sublayer in sublayers:
                sublayer.build(layer)
            return
        # Once the model's last cache is filled, only the rows that need logits matter.
        end = max((index + 1 for index, sublayer in enumerate(sublayers) if sublayer.has_cache), default=0)
        for sublayer in sublayers[:end]:
            sublayer.build(layer)
        for name, rows in layer.values.items():
            layer.values[name] = layer.graph.keep_outputs(rows)
        for sublayer in sublayers[end:]:
            sublayer.build(layer)

    def _tensors_of(self, layer: int, kind: str = "") -> LayerTensors:
        is_in_block = layer < self.layers and kind != EMBEDDINGS
        return LayerTensors(self.checkpoint.tensors, f"blk.{layer}." if is_in_block else "")

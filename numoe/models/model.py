"""A language model: its embeddings, its blocks of sublayers, and its output layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from numoe.checkpoint.tensor import Checkpoint, Tensor
from numoe.graph.builder import GraphBuilder
from numoe.graph.rows import Rows, RowsShape
from numoe.limits import MAX_CANVAS, MAX_OUTPUTS
from numoe.models.sublayers.attention import GroupedQueryAttention
from numoe.models.sublayers.base import (
    RESIDUAL,
    Division,
    Layer,
    LayerTensors,
    Module,
    Part,
    RmsNorm,
    RunModules,
    Shapes,
    Sublayer,
)
from numoe.models.sublayers.prediction import HIDDEN_STATES, KeepStates
from numoe.models.sublayers.streams import Streams
from numoe.models.sublayers.vocabulary import OutputLayer, TokenEmbedding
from numoe.plan import EMBEDDINGS, EXPERTS, Shard

Block = tuple[Sublayer, ...]

CLASSIFIER = "cls.output.weight"  # A reranker has this among its skipped tensors, since no worker needs it.


@dataclass(frozen=True)
class Diffusion:
    """A diffusion model writes a canvas of tokens at once, and improves it step by step."""

    canvas_tokens: int
    # If there is a mask token, the open places hold it, and every step runs the whole text. Otherwise they hold random
    # tokens, the prompt is cached, and each step is conditioned on what the step before has guessed.
    mask_token: int | None = None


@dataclass(frozen=True)
class LanguageModel:
    """Its layers are the blocks, counted from 0, and then the output layer."""

    architecture: str  # This is GGUF's name for the family.
    checkpoint: Checkpoint
    context_length: int
    embedding: TokenEmbedding
    blocks: tuple[Block, ...]
    output: OutputLayer
    predictor: "LanguageModel | None" = None  # This is the checkpoint's block for multi-token prediction.
    predictor_obstacle: str = ""  # If the checkpoint has such a block that cannot run, this says why.
    rope_sections: tuple[int, ...] = ()  # So many of the rope's pairs turn by a picture's position, row and column.
    diffusion: Diffusion | None = None  # Without this, it writes one token after another.

    @property
    def is_predictor(self) -> bool:
        return any(lookup.name == HIDDEN_STATES for lookup in self.embedding.lookups)

    def is_predicted_by(self, predictor: "LanguageModel") -> bool:
        def sizes(model: LanguageModel) -> tuple[object, ...]:
            return model.architecture, model.vocabulary, model.embedding.hidden, model.embedding.streams

        return predictor.is_predictor and sizes(predictor) == sizes(self)

    def keeping_states(self) -> "LanguageModel":
        """Returns the model as it runs beside a predictor."""
        norms = [part for part in self.output.walk() if isinstance(part, RmsNorm | Streams)]
        streams = Streams(self.embedding.streams, self.embedding.hidden, norms[0].epsilon)
        last_block = (*self.blocks[-1], KeepStates(streams, is_for_every_row=not self.is_predictor))
        return replace(self, blocks=(*self.blocks[:-1], last_block))

    @property
    def layers(self) -> int:
        """The number of blocks, which is also the output layer's number."""
        return len(self.blocks)

    @property
    def most_outputs(self) -> int:
        """A step may have this many rows that need logits."""
        return MAX_CANVAS if self.diffusion else MAX_OUTPUTS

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
    def expert_tensors(self) -> list[Tensor]:
        """The matrices of the routed experts, without their biases."""
        tensors = []
        for layer in self.routed_layers:
            shapes = self.module_shapes(EXPERTS, layer)
            tensors += [self.checkpoint.tensors[name] for name, shape in shapes.items() if len(shape) == 3]
        return tensors

    @property
    def can_read_experts(self) -> bool:
        """Says whether the kernels can pack its experts straight from their files, and so during a step."""
        return bool(self.expert_tensors) and not any(tensor.needs_numpy for tensor in self.expert_tensors)

    @cached_property
    def is_recurrent(self) -> bool:
        return any(part.cache() == "states" for part in self.all_parts())

    @cached_property
    def longest_window(self) -> int:
        """The longest sliding window among the layers that have a KV cache, or 0."""
        return max((part.window for part in self.all_parts() if isinstance(part, GroupedQueryAttention)), default=0)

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
        return (part for part in self.parts_of(layer) if isinstance(part, Module))

    def parts_of(self, layer: int) -> Iterator[Part]:
        for sublayer in self.sublayers_of(layer):
            yield from sublayer.walk()

    def all_parts(self) -> Iterator[Part]:
        yield from self.embedding.walk()
        for layer in range(self.layers + 1):
            yield from self.parts_of(layer)

    @cached_property
    def carried(self) -> list[dict[str, int]]:
        """For each layer, this has the widths of the values that enter it, with the residual stream first."""
        residual = {RESIDUAL: self.embedding.streams * self.embedding.hidden}
        needed: dict[str, int] = {}
        backwards = []
        for layer in reversed(range(self.layers + 1)):
            for part in reversed(list(self.parts_of(layer))):
                for name in part.gives():
                    needed.pop(name, None)
                needed.update(part.takes())
            backwards.append(residual | needed)
        return backwards[::-1]

    def module(self, kind: str, layer: int) -> Module:
        return self.all_modules[kind, layer]

    def division(self, kind: str, layer: int) -> Division:
        return self.module(kind, layer).division(self._tensors_of(layer, kind))

    def whole_shard(self, kind: str, layer: int, worker: int = 0) -> Shard:
        division = self.division(kind, layer)
        return Shard(worker, layer, kind, (range(division.size),) * division.experts)

    def residual_shape(self, layer: int) -> RowsShape:
        """Returns the shape of the rows that enter a stage at this layer. They have the carried values side by side."""
        return RowsShape(sum(self.carried[layer].values()), self.most_outputs if layer >= self.layers else 0)

    # Tensors go by their full names in these methods.

    def shapes(self) -> Shapes:
        """Returns every tensor that the model needs."""
        shapes = {}
        for layer in range(self.layers + 1):
            shapes.update(self.stage_shapes(layer) | self.global_shapes(layer))
        for kind, layer in self.all_modules:
            shapes.update(self.module_shapes(kind, layer))
        return shapes

    def stage_shapes(self, layer: int) -> Shapes:
        """Returns the tensors of a layer that its stage holds, such as norms and routers."""
        shapes = {}
        for part in self.parts_of(layer):
            shapes.update(part.stage_shapes())
        return self._tensors_of(layer).with_full_names(shapes)

    def global_shapes(self, layer: int) -> Shapes:
        """Returns the tensors outside a layer that its stage or its modules need."""
        return {name: shape for part in self.parts_of(layer) for name, shape in part.global_shapes().items()}

    def module_shapes(self, kind: str, layer: int) -> Shapes:
        shapes = self._tensors_of(layer, kind).with_full_names(self.module(kind, layer).shapes())
        if kind == EMBEDDINGS:
            for lookup in self.embedding.lookups:
                shapes.update(lookup.global_shapes())
        return shapes

    # These methods build the forward pass.

    def build_embedding(self, graph: GraphBuilder, run_modules: RunModules) -> Rows:
        result = graph.sum(run_modules(0, [self.embedding], []))
        return self._joined(graph, self.embedding.values_in(graph, result), layer=0)

    def build_layers(self, graph: GraphBuilder, layers: range, residual: Rows, run_modules: RunModules) -> Rows | None:
        """Returns the rows that go on after these layers, or None after the output layer."""
        if not layers:
            return residual
        widths = self.carried[layers.start]
        values = dict(zip(widths, graph.split(residual, list(widths.values())), strict=True))
        for number in layers:
            values = {name: values[name] for name in self.carried[number]}
            self._build_layer(Layer(number, graph, self._tensors_of(number), run_modules, values))
        return self._joined(graph, values, layers.stop) if layers.stop <= self.layers else None

    def build_shard(self, graph: GraphBuilder, shard: Shard, inputs: Sequence[Rows]) -> Rows:
        module = self.module(shard.kind, shard.layer)
        return module.build(graph, self._tensors_of(shard.layer, shard.kind), shard, inputs)

    def _joined(self, graph: GraphBuilder, values: dict[str, Rows], layer: int) -> Rows:
        return graph.join([values[name] for name in self.carried[layer]])

    def _build_layer(self, layer: Layer) -> None:
        sublayers = self.sublayers_of(layer.number)
        if layer.number != self.layers - 1:
            for sublayer in sublayers:
                sublayer.build(layer)
            return
        # Once the model's last cache is filled, only the rows that need logits matter.
        end = _end_of_caches(sublayers)
        for sublayer in sublayers[:end]:
            sublayer.build(layer)
        for name, rows in layer.values.items():
            layer.values[name] = layer.graph.keep_outputs(rows, self.most_outputs)
        for sublayer in sublayers[end:]:
            sublayer.build(layer)

    def _tensors_of(self, layer: int, kind: str = "") -> LayerTensors:
        is_in_block = layer < self.layers and kind != EMBEDDINGS
        return LayerTensors(self.checkpoint.tensors, f"blk.{layer}." if is_in_block else "")


def _end_of_caches(block: Block) -> int:
    """Returns the index after the block's last sublayer that has a cache, or 0 if none has."""
    end = 0
    for index, sublayer in enumerate(block):
        if any(part.cache() for part in sublayer.walk()):
            end = index + 1
    return end

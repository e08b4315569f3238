"""A model with the costs of its graphs, and how often its experts are used."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from numoe.graph.builder import Graph
from numoe.graph.costs import GraphCosts, costs_of
from numoe.graph.operations import Route, Send
from numoe.graph.rows import RowsShape
from numoe.models.model import LanguageModel
from numoe.partition import call_graph, whole_graph
from numoe.plan import EMBEDDINGS, EXPERTS, Shard, ShardCall
from numoe_orchestrator.config.expert_profile import Profile


class ModuleGroup(NamedTuple):
    """Modules that run side by side on the same inputs."""

    kinds: tuple[str, ...]
    inputs: tuple[RowsShape, ...]

    @property
    def only_outputs(self) -> bool:
        return any(shape.only_outputs for shape in self.inputs)


class StageWork(NamedTuple):
    """What a stage does in one layer."""

    costs: GraphCosts  # These leave the modules out.
    groups: tuple[ModuleGroup, ...]  # These run one after another.
    top_k: int  # This is 0 in a layer that has no router.


@dataclass(frozen=True)
class ProfiledModel:
    """Planning tries many placements. So costs are kept, and layers that are alike share theirs."""

    model: LanguageModel
    profile: Profile | None = None
    _stage_work: dict[int, StageWork] = field(default_factory=dict, init=False, compare=False)
    _shard_costs: dict[object, GraphCosts] = field(default_factory=dict, init=False, compare=False)
    _whole_costs: dict[object, GraphCosts] = field(default_factory=dict, init=False, compare=False)

    def stage_work(self, layer: int) -> StageWork:
        layer = self._first_alike[layer]
        if layer not in self._stage_work:
            graph = whole_graph(self.model, range(layer, layer + 1), calls_out=True)
            top_k = max((op.routing.top_k for op in graph.operations if isinstance(op, Route)), default=0)
            self._stage_work[layer] = StageWork(self._costs_of(graph), _module_groups(graph), top_k)
        return self._stage_work[layer]

    def shard_costs(self, shard: Shard) -> GraphCosts:
        key = (shard.kind, self._first_alike[shard.layer], shard.slices, shard.context)
        if key not in self._shard_costs:
            call = ShardCall(shard.worker, (shard,))
            self._shard_costs[key] = self._costs_of(call_graph(self.model, call, self.inputs_of(shard)))
        return self._shard_costs[key]

    def module_costs(self, kind: str, layer: int) -> GraphCosts:
        """Returns the costs of a module that is not divided."""
        key = (kind, self._first_alike[layer])
        if key not in self._whole_costs:
            self._whole_costs[key] = self.shard_costs(self.model.whole_shard(kind, layer))
        return self._whole_costs[key]

    def inputs_of(self, shard: Shard) -> tuple[RowsShape, ...]:
        if shard.kind == EMBEDDINGS:
            return ()
        return next(group.inputs for group in self.stage_work(shard.layer).groups if shard.kind in group.kinds)

    def unrouted_costs(self, layer: int) -> list[GraphCosts]:
        """Returns the costs of everything in a layer but its routed experts."""
        kinds = [module.kind for module in self.model.modules_of(layer) if module.kind != EXPERTS]
        return [self.stage_work(layer).costs, *(self.module_costs(kind, layer) for kind in kinds)]

    def unrouted_bytes(self, layer: int) -> int:
        return sum(costs.weight_bytes for costs in self.unrouted_costs(layer))

    def routed_bytes(self, layer: int) -> int:
        if (EXPERTS, layer) not in self.model.all_modules:
            return 0
        return self.module_costs(EXPERTS, layer).weight_bytes

    def chance(self, layer: int, expert: int) -> float:
        return self.chances[layer][expert] if layer in self.chances else 0

    @cached_property
    def all_costs(self) -> list[GraphCosts]:
        """The costs of every graph that differs from the others, where no module is divided."""
        layers = set(self._first_alike)
        stages = [self.stage_work(layer).costs for layer in layers]
        return stages + [self.module_costs(kind, layer) for kind, layer in self.model.all_modules if layer in layers]

    @cached_property
    def chances(self) -> dict[int, tuple[float, ...]]:
        """For each routed layer and each expert, this has the chance that a row is sent to it."""
        chances = {}
        for layer in self.model.routed_layers:
            top_k = self.stage_work(layer).top_k
            counts = self.profile[layer] if self.profile else ()
            total = sum(counts)
            if total:
                chances[layer] = tuple(min(1, top_k * count / total) for count in counts)
            else:
                chances[layer] = (top_k / self.model.experts,) * self.model.experts
        return chances

    @cached_property
    def _first_alike(self) -> list[int]:
        """For each layer, this has the first layer with the same sublayers and the same types of weights."""
        model = self.model
        firsts: dict[object, int] = {}
        alike = []
        for layer in range(model.layers + 1):
            names = list(model.stage_shapes(layer))
            for module in model.modules_of(layer):
                names += model.module_shapes(module.kind, layer)
            tensors = [model.checkpoint.tensors[name] for name in names]
            types = tuple((tensor.held_as, tensor.is_mappable) for tensor in tensors)
            is_last_block = layer == model.layers - 1  # It drops the rows that need no logits.
            alike.append(firsts.setdefault((model.sublayers_of(layer), types, is_last_block), layer))
        return alike

    def _costs_of(self, graph: Graph) -> GraphCosts:
        return costs_of(graph, self.model.checkpoint.tensors)


def _module_groups(graph: Graph) -> tuple[ModuleGroup, ...]:
    groups = []
    for operation in graph.operations:
        match operation:
            case Send(callees=(ShardCall(shards=shards),), inputs=inputs):
                groups.append(ModuleGroup(tuple(shard.kind for shard in shards), tuple(rows.shape for rows in inputs)))
    return tuple(groups)

"""Cuts a model's forward pass into the graphs that each worker runs, as a plan says.

A stage's graph runs its layers, and it meets the workers that have shards of them in one of two ways.

- It calls them. At each sublayer it sends the inputs, runs its own shards, and receives the others' partial results.
- CPU workers form a team. Each runs a replica of the stage's blocks with its own shards, so a sublayer costs just one
  exchange of partial results. All replicas add those in the same order, and so they route alike. Where they divide
  attention's context, they also exchange each head's softmax sum.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from numoe.graph import operations as ops
from numoe.graph.builder import WHOLE, Graph, GraphBuilder
from numoe.graph.rows import Rows, RowsShape
from numoe.models.model import LanguageModel
from numoe.models.sublayers.base import Module
from numoe.plan import Callee, ModelPlan, Plan, Replica, ShardCall, Stage

FindCalls = Callable[[int, Sequence[Module]], list[ShardCall]]  # It takes a layer, and modules that run side by side.


class Signature(NamedTuple):
    inputs: tuple[RowsShape, ...]
    result: RowsShape | None


class Program(NamedTuple):
    """What a worker runs when it is called."""

    callee: Callee
    graph: Graph
    streaming_graph: Graph | None = None  # A stage runs this instead for steps of `offload_rows` or more.


class Partition:
    """The graphs of one model on the host of one worker.

    Every worker of a host finds the same `signatures` in the same order, so they all lay out shared memory alike.
    """

    def __init__(self, model: LanguageModel, model_plan: ModelPlan, plan: Plan, worker: int) -> None:
        self._model = model
        self._model_plan = model_plan
        self._gpus = plan.gpu_workers
        self.worker = worker
        self.stages = [stage for stage in model_plan.stages if plan.share_host(stage.worker, worker)]
        self.signatures: dict[Callee, Signature] = {}
        self.partials: list[tuple[int, RowsShape]] = []  # Workers exchange partial results of these shapes.
        self._stage_programs = [self._program_for(stage) for stage in self.stages if not self._is_inlined(stage)]

    def programs(self) -> Iterator[Program]:
        """Yields the programs that this worker runs."""
        for program in self._stage_programs:
            if program.callee.worker == self.worker:
                yield program
        for callee, signature in self.signatures.items():
            if isinstance(callee, ShardCall) and callee.worker == self.worker:
                yield Program(callee, call_graph(self._model, callee, signature.inputs))
            elif isinstance(callee, Replica) and callee.worker == self.worker:
                builder = _StageBuilder(self._model, callee.worker, self._call_finder(streams=False), signature.inputs)
                yield Program(callee, builder.finish_replica(callee.stage, self._team_of(callee.stage)))

    def _team_of(self, stage: Stage) -> tuple[int, ...]:
        return self._model_plan.team_of(stage, self._gpus)

    def _call_finder(self, streams: bool) -> FindCalls:
        def find_calls(layer: int, modules: Sequence[Module]) -> list[ShardCall]:
            return self._model_plan.calls_for([module.kind for module in modules], layer, self._gpus, streams)

        return find_calls

    def _is_inlined(self, stage: Stage) -> bool:
        """The first stage's graph also has its worker's later stages."""
        first = self._model_plan.stages[0]
        return stage != first and stage.worker == first.worker

    def _program_for(self, stage: Stage) -> Program:
        graph = self._stage_graph(stage, streams=False)
        self.signatures[stage] = _signature_of(graph.inputs, graph.result)
        if not self._model_plan.offload_rows:
            return Program(stage, graph)
        return Program(stage, graph, self._stage_graph(stage, streams=True))

    def _stage_graph(self, stage: Stage, streams: bool) -> Graph:
        find_calls = self._call_finder(streams)
        if stage == self._model_plan.stages[0]:
            builder = _StageBuilder(self._model, stage.worker, find_calls, [])
            residual = builder.embed()
            stages = self.stages
        else:
            builder = _StageBuilder(self._model, stage.worker, find_calls, [self._model.residual_shape(stage.first)])
            residual = builder.graph.inputs[0]
            stages = [stage]
        graph = builder.finish({each: self._team_of(each) for each in stages}, residual)
        self.signatures.update(builder.signatures)
        for operation in graph.operations:
            if isinstance(operation, ops.Exchange):
                self.partials += [(worker, rows.shape) for worker, rows in operation.partials]
        return graph


class _StageBuilder:
    def __init__(self, model: LanguageModel, worker: int, find_calls: FindCalls, inputs: Sequence[RowsShape]) -> None:
        self.graph = GraphBuilder(model.checkpoint.tensors, inputs)
        self.signatures: dict[Callee, Signature] = {}  # The graph calls these shards and replicas.
        self._model = model
        self._worker = worker
        self._find_calls = find_calls

    def embed(self) -> Rows:
        return self._model.build_embedding(self.graph, self._run_modules)

    def finish(self, teams: Mapping[Stage, tuple[int, ...]], residual: Rows | None) -> Graph:
        """Takes the residual stream through the stages, each given with its team. Calls other workers' stages."""
        for stage, team in teams.items():
            assert residual
            if stage.worker != self._worker:
                residual = self._call_stage(stage, residual)
            elif team:
                residual = self._lead_team(stage, team, residual)
            else:
                residual = self._model.build_layers(self.graph, stage.layers, residual, self._run_modules)
        return _with_copies(self.graph.finish(residual))

    def finish_replica(self, stage: Stage, team: tuple[int, ...]) -> Graph:
        """Returns a replica's graph. All replicas read the same input, so each works on a copy.

        Only the stage's own worker keeps the hidden states and counts the routes.
        """
        self._build_in_team(stage, team, self.graph.splice([(self.graph.inputs[0], WHOLE)]))
        graph = self.graph.finish(None)
        kept = (op for op in graph.operations if not isinstance(op, ops.KeepStates))
        uncounted = [replace(op, counted_layer=None) if isinstance(op, ops.Route) else op for op in kept]
        return replace(graph, operations=tuple(uncounted))

    def _lead_team(self, stage: Stage, team: tuple[int, ...], residual: Rows) -> Rows | None:
        """Runs the blocks with the replicas. Only this worker samples, so it calls the output shards."""
        replicas = tuple(Replica(worker, stage) for worker in team if worker != self._worker)
        self.graph.append(ops.Send(replicas, (residual,)))
        after_blocks = self._build_in_team(stage, team, residual)
        for replica in replicas:
            self.graph.append(ops.Receive(replica, None))
            self.signatures[replica] = _signature_of([residual], None)
        output_layer = range(self._model.layers, stage.end)
        return self._model.build_layers(self.graph, output_layer, after_blocks, self._run_modules)

    def _build_in_team(self, stage: Stage, team: tuple[int, ...], residual: Rows) -> Rows:
        peers = tuple(worker for worker in team if worker != self._worker)
        numbers = itertools.count()

        def all_reduce(layer: int, modules: Sequence[Module], inputs: Sequence[Rows]) -> list[Rows]:
            calls = self._find_calls(layer, modules)
            partials = {}
            for call in calls:
                if call.worker == self._worker:
                    partials[call.worker] = _build_call(self._model, self.graph, call, inputs)
                else:
                    partials[call.worker] = self._result_of(call, inputs)
            if any(call.shards[0].context.parts > 1 for call in calls):
                self._join_contexts(calls, inputs, ops.Exchange(stage, next(numbers), peers, ()))
            self.graph.append(ops.Exchange(stage, next(numbers), peers, tuple(partials.items())))
            terms = tuple(partials.values())
            total = Rows(terms[0].shape)
            self.graph.append(ops.Sum(terms, total))
            return [total]

        blocks = stage.blocks(self._model.layers)
        after_blocks = self._model.build_layers(self.graph, blocks, residual, all_reduce)
        assert after_blocks
        return after_blocks

    def _join_contexts(self, calls: Sequence[ShardCall], inputs: Sequence[Rows], exchange: ops.Exchange) -> None:
        """Exchanges softmax sums right after the attention that was built last, and reweighs its result by them."""
        log_sums: dict[int, Rows] = {}
        for call in calls:
            operations: Sequence[ops.Operation] = self.graph.operations
            if call.worker != self._worker:  # A peer's graph is built only to learn the shape of its sums.
                operations = call_graph(self._model, call, [rows.shape for rows in inputs]).operations
            rows = _last_attention(operations).log_sums
            assert rows
            log_sums[call.worker] = rows
        exchange = replace(exchange, partials=tuple(log_sums.items()))
        if self._worker not in log_sums:
            self.graph.append(exchange)
            return

        heads = {call.worker: call.shards[0].slices for call in calls}
        of_same_heads = tuple(rows for worker, rows in log_sums.items() if heads[worker] == heads[self._worker])
        attention = _last_attention(self.graph.operations)
        self.graph.insert_after(attention, exchange, ops.Reweigh(attention.out, log_sums[self._worker], of_same_heads))

    def _call_stage(self, stage: Stage, residual: Rows) -> Rows | None:
        samples = stage.end > self._model.layers
        out = None if samples else Rows(self._model.residual_shape(stage.end))
        self.graph.append(ops.Send((stage,), (residual,)))
        self.graph.append(ops.Receive(stage, out))
        return out

    def _run_modules(self, layer: int, modules: Sequence[Module], inputs: Sequence[Rows]) -> list[Rows]:
        calls = self._find_calls(layer, modules)
        remote_calls = tuple(call for call in calls if call.worker != self._worker)
        if remote_calls:
            self.graph.append(ops.Send(remote_calls, tuple(inputs)))
        results = {}
        for call in calls:
            if call.worker == self._worker:
                results[call.worker] = _build_call(self._model, self.graph, call, inputs)
        for call in remote_calls:
            results[call.worker] = self._receive(call, inputs)
        return [results[call.worker] for call in calls]

    def _result_of(self, call: ShardCall, inputs: Sequence[Rows]) -> Rows:
        """Returns a value for what another worker makes."""
        shard = call.shards[0]
        width = self._model.module(shard.kind, shard.layer).result_width(shard)
        return Rows(RowsShape(width, max((rows.shape.most_outputs for rows in inputs), default=0)))

    def _receive(self, call: ShardCall, inputs: Sequence[Rows]) -> Rows:
        out = self._result_of(call, inputs)
        self.graph.append(ops.Receive(call, out))
        self.signatures[call] = _signature_of(inputs, out)
        return out


def call_graph(model: LanguageModel, call: ShardCall, inputs: Sequence[RowsShape]) -> Graph:
    graph = GraphBuilder(model.checkpoint.tensors, inputs)
    return graph.finish(_build_call(model, graph, call, graph.inputs))


def whole_graph(model: LanguageModel, layers: range, calls_out: bool = False) -> Graph:
    """Returns the graph of some layers, with no module divided.

    With `calls_out`, another worker has all the modules. The graph then shows what a stage does itself, and sends.
    """

    def find_calls(layer: int, modules: Sequence[Module]) -> list[ShardCall]:
        worker = 1 if calls_out else 0
        return [ShardCall(worker, tuple(model.whole_shard(module.kind, layer, worker) for module in modules))]

    builder = _StageBuilder(model, 0, find_calls, [model.residual_shape(layers.start)])
    return builder.finish({Stage(0, layers.start, layers.stop): ()}, builder.graph.inputs[0])


def _build_call(model: LanguageModel, graph: GraphBuilder, call: ShardCall, inputs: Sequence[Rows]) -> Rows:
    total = model.build_shard(graph, call.shards[0], inputs)
    for shard in call.shards[1:]:
        graph.add(total, model.build_shard(graph, shard, inputs))
    return total


def _last_attention(operations: Sequence[ops.Operation]) -> ops.Attend:
    return next(operation for operation in reversed(operations) if isinstance(operation, ops.Attend))


def _signature_of(inputs: Sequence[Rows], result: Rows | None) -> Signature:
    return Signature(tuple(rows.shape for rows in inputs), result.shape if result else None)


def _with_copies(graph: Graph) -> Graph:
    """Copies each received result that is still needed after the next send, which would overwrite it."""
    last_uses = graph.last_uses()
    next_send = len(graph.operations)
    backwards: list[ops.Operation] = []
    for index, operation in reversed(list(enumerate(graph.operations))):
        match operation:
            case ops.Receive(callee=ShardCall(), out=Rows() as out) if last_uses[out] > next_send:
                received = Rows(out.shape)
                backwards.append(ops.Splice(received, out, heads=1, size=out.width, x_at=0, out_at=0))
                backwards.append(ops.Receive(operation.callee, received))
            case ops.Send():
                next_send = index
                backwards.append(operation)
            case _:
                backwards.append(operation)
    return replace(graph, operations=tuple(reversed(backwards)))

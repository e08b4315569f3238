"""A pure function from a deployment, a checkpoint's header and the hardware to a plan."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from numoe.checkpoint import Checkpoint
from numoe.errors import InputError
from numoe.plan import PAGE_TOKENS, ModelPlan, Plan, Share, Stage, WorkerPlan, even_part, pages_for
from numoe_orchestrator.cores import CoreChoices, plan_workers
from numoe_orchestrator.deployment import Deployment
from numoe_orchestrator.hardware import Hardware

DEFAULT_STEP_ROWS = 2048
_PROCESS_BYTES = 100 << 20  # Python and its libraries, in the orchestrator and in each worker


def make_plan(
    deployment: Deployment, choices: CoreChoices, step_rows: int, checkpoint: Checkpoint, hardware: Hardware
) -> Plan:
    workers = plan_workers(deployment.workers, choices, hardware)
    stages, shares = _place(checkpoint, len(workers), deployment.placement.split)
    context = deployment.model.context
    pages = pages_for(context or checkpoint.config.context_length)
    model = ModelPlan(str(checkpoint.path.absolute()), deployment.model.quantize, pages, 0, stages, shares)
    model = replace(model, step_rows=min(step_rows, pages * PAGE_TOKENS))
    return Plan(1, workers, (_fit(model, checkpoint, workers, hardware, may_shrink=context is None),))


def _place(checkpoint: Checkpoint, workers: int, split: str) -> tuple[tuple[Stage, ...], tuple[Share, ...]]:
    c = checkpoint.config
    if split == "layers":
        stages = tuple(Stage(*part) for part in _parts(c.layers, workers))
        layers = [(stage.worker, layer) for stage in stages for layer in range(stage.first, stage.end)]
        return stages, tuple(
            share
            for worker, layer in layers
            for share in (
                Share(worker, layer, "attention", 0, c.kv_heads),
                Share(worker, layer, "experts", 0, c.experts),
            )
        )
    shares: list[Share] = []
    for layer in range(c.layers):
        shares += _attention_shares(checkpoint, layer, workers)
        if split == "experts":
            shares += [Share(worker, layer, "experts", *span) for worker, *span in _parts(c.experts, workers)]
        else:
            shares += [Share(worker, layer, "experts", 0, c.experts, worker, workers) for worker in range(workers)]
    return (Stage(0, 0, c.layers),), tuple(shares)


def _parts(total: int, workers: int) -> Iterator[tuple[int, int, int]]:
    """Worker, first and end. With too little to go round, the last workers get nothing."""
    for worker in range(min(total, workers)):
        part = even_part(total, min(total, workers), worker)
        yield worker, part.start, part.stop


def _attention_shares(checkpoint: Checkpoint, layer: int, workers: int) -> list[Share]:
    """Heads are divided only where that cuts the output projection between its blocks."""
    c, granule = checkpoint.config, checkpoint.granule(f"blk.{layer}.attn_output.weight")
    width = c.heads // c.kv_heads * c.head_size
    cuts = [head for head in range(c.kv_heads) if head * width % granule == 0] + [c.kv_heads]
    return [
        Share(worker, layer, "attention", cuts[first], cuts[end])
        for worker, first, end in _parts(len(cuts) - 1, workers)
    ]


def _needs(model: ModelPlan, checkpoint: Checkpoint, worker: int) -> tuple[int, int]:
    """About how many bytes a worker needs whatever the context, and how many more for each page."""
    c = checkpoint.config

    def held(layer: int, *names: str) -> int:
        return sum(checkpoint.tensors[f"blk.{layer}.{name}.weight"].held_bytes for name in names)

    weights, page = 0, 0
    for share in (share for share in model.shares if share.worker == worker):
        count = share.end - share.first
        if share.kind == "attention":
            weights += held(share.layer, "attn_q", "attn_k", "attn_v", "attn_output") * count // c.kv_heads
            page += count * c.head_size * PAGE_TOKENS * 2 * 2  # keys and values, as halves
        else:
            experts = held(share.layer, "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
            weights += experts * count // (c.experts * share.slices)
    for stage in (stage for stage in model.stages if stage.worker == worker):
        output = "output.weight" if "output.weight" in checkpoint.tensors else "token_embd.weight"
        ends = {"token_embd.weight"} if stage.first == 0 else set()
        ends |= {output} if stage.end == c.layers else set()
        weights += sum(checkpoint.tensors[name].held_bytes for name in ends)
        weights += sum(held(layer, "ffn_gate_inp") for layer in range(stage.first, stage.end))
    row = 4 * (4 * c.hidden + 3 * c.heads * c.head_size) + 2 * c.top_k * (c.hidden + c.expert_width)
    return _PROCESS_BYTES + weights + model.step_rows * row, page


def _fit(
    model: ModelPlan, checkpoint: Checkpoint, workers: Sequence[WorkerPlan], hardware: Hardware, may_shrink: bool
) -> ModelPlan:
    needs = [_needs(model, checkpoint, worker) for worker in range(len(workers))]
    budgets = [("this machine", hardware.memory - _PROCESS_BYTES, needs)]
    for node in hardware.nodes:
        bound = [need for need, worker in zip(needs, workers, strict=True) if worker.numa_node == node.number]
        budgets += [(f"NUMA node {node.number}", node.memory, bound)] if bound and node.memory else []
    pages = model.pages
    for place, budget, tenants in budgets:
        fixed, page = map(sum, zip(*tenants, strict=True))
        fitting = (budget - fixed) // page if page else pages if fixed <= budget else 0
        if fitting < (1 if may_shrink else pages):
            need = fixed + page * (1 if may_shrink else pages)
            fix = f"-c {fitting * PAGE_TOKENS} fits." if fitting > 0 else "Use a smaller quantisation."
            wsl = " WSL gets half the RAM unless .wslconfig says more." if hardware.is_wsl else ""
            raise InputError(
                f"The model needs {need / 2**30:.1f} GiB on {place}, which has {budget / 2**30:.1f} GiB. {fix}{wsl}"
            )
        pages = min(pages, fitting)
    return replace(model, pages=pages)

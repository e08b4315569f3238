"""A deployment together with its plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from numoe.limits import PAGE_TOKENS
from numoe.models.model import LanguageModel
from numoe_orchestrator.config.deployment import Deployment, Model
from numoe_orchestrator.config.expert_profile import Profile
from numoe_orchestrator.hardware.machine import Host
from numoe_orchestrator.hardware.this_machine import read_hardware
from numoe_orchestrator.planner import Planned

_SPARE_BYTES = 1 << 30  # This much memory must stay free while two placements are loaded.


class Placer(Protocol):
    def __call__(self, deployment: Deployment, hosts: tuple[Host, ...] = (), counts: Profile | None = None) -> Planned:
        """Plans for this machine as it was before anything was loaded."""

    def model(self, settings: Model) -> LanguageModel:
        """Fetches and opens a model."""


@dataclass(frozen=True)
class Arrangement:
    deployment: Deployment  # Its context is set.
    planned: Planned
    context: int
    counts: Profile | None  # If the experts were rebalanced, this has how often each was used.

    @property
    def model(self) -> LanguageModel:
        return self.planned.problem.model


def arrange(place: Placer, deployment: Deployment, hosts: tuple[Host, ...], counts: Profile | None) -> Arrangement:
    """Plans, and then fixes the context, so that every request that is taken will also fit a plan without some host."""
    planned = place(deployment, hosts, counts)
    context = deployment.model.context or planned.plan.models[0].pages * PAGE_TOKENS
    with_context = deployment.changed(model=deployment.model.changed(context=context))
    return Arrangement(with_context, planned, context, counts)


def fits_beside(new: Planned, old: Planned) -> bool:
    """Returns whether the new plan can be loaded while the old plan still serves."""
    for worker in (*new.plan.workers, *old.plan.workers):
        if worker.address or worker.is_gpu:
            return False  # A remote worker holds one plan at a time, and a plan fills its GPUs.

    hardware = read_hardware()
    worker_set = new.problem.workers
    needs = [usage.need(0) for usage in new.usage]
    held = sum(usage.need(old.plan.models[0].pages) for usage in old.usage)
    free = min(hardware.memory, worker_set.hardware.memory - held)  # A cgroup's limit does not shrink with use.
    if sum(needs) + _SPARE_BYTES > free:
        return False
    for node in hardware.nodes:
        node_need = sum(needs[index] for index in worker_set.on_node(node.number))
        if node.memory and node_need > node.memory:
            return False
    return True


def fit_together(new: Planned, loaded: Sequence[Planned]) -> bool:
    """Returns whether the plans have room side by side for good, even once all their contexts are full."""
    needs: Counter[tuple[str, int | None]] = Counter()  # The keys are a GPU's backend and device, or "cpu" and a node.
    for planned in (new, *loaded):
        for worker, usage in zip(planned.plan.workers, planned.usage, strict=True):
            if worker.address:
                return False  # A remote worker holds one plan at a time.
            place = worker.device if worker.is_gpu else worker.numa_node
            needs[worker.kind, place] += usage.need(planned.plan.models[0].pages)

    hardware = new.problem.workers.hardware
    if any(needs[gpu.kind, gpu.device] > gpu.memory for gpu in hardware.gpus):
        return False
    if any(node.memory and needs["cpu", node.number] > node.memory + node.spill_memory for node in hardware.nodes):
        return False
    if sum(need for (kind, _), need in needs.items() if kind == "cpu") > hardware.memory:
        return False

    # `hardware` is from start-up, and other programs may have taken memory since.
    new_usages = zip(new.plan.workers, new.usage, strict=True)
    needed_to_load = sum(usage.need(0) for worker, usage in new_usages if not worker.is_gpu)
    return needed_to_load <= read_hardware().memory

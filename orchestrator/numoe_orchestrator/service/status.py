"""Describes a plan's placement, and a cluster's workers and routing from the workers' latest reports."""

from typing import Any

from numoe.models.model import LanguageModel
from numoe.v1.control_pb2 import Placement, WorkerStatus
from numoe_orchestrator.cluster.cluster import Cluster
from numoe_orchestrator.planner import Planned
from numoe_orchestrator.planner.description import holders_by_part

PLACEMENT_KEYS = ("split", "gpu_layers", "cpu_moe", "no_host")


def placement_of(planned: Planned) -> Placement:
    settings: dict[str, Any] = {key: str(getattr(planned.settings.placement, key)).lower() for key in PLACEMENT_KEYS}
    holders = holders_by_part(planned.plan.models[0], [worker.name for worker in planned.plan.workers])
    return Placement(**(holders | settings))


def worker_statuses(cluster: Cluster, absent: list[str], is_started: bool, has_failed: bool) -> list[WorkerStatus]:
    """`absent` names the deployment's remote workers that the plan does without."""
    statuses = []
    for index in range(len(cluster.plan.workers)):
        if has_failed or index in cluster.lost:
            state = "dead"
        elif is_started and cluster.is_loaded:
            state = "ready"
        else:
            state = "loading"
        statuses.append(_worker_status(cluster, index, state))
    for name in absent:
        statuses.append(WorkerStatus(name=name, kind="cpu", state="dead"))
    return statuses


def routing_counts(cluster: Cluster, model: LanguageModel) -> list[list[int]] | None:
    """Returns the rows that each layer has sent to each expert, or None if some router has not reported yet."""
    counts = {}
    for report in cluster.reports:
        for layer, routing in report.routing.items():
            counts[layer] = list(routing.counts)
    if len(counts) < len(model.routed_layers):
        return None
    return [counts.get(layer, [0] * model.experts) for layer in range(model.layers)]


def _worker_status(cluster: Cluster, index: int, state: str) -> WorkerStatus:
    plan = cluster.plan.workers[index]
    report = cluster.reports[index]
    connection = cluster.workers.get(index)
    return WorkerStatus(
        name=plan.name,
        kind=plan.kind,
        state=state,
        pid=connection.pid if connection else 0,
        address=plan.address,
        cpus=plan.cpus,
        threads=plan.threads,
        numa_node=plan.numa_node,
        isa=report.isa,
        memory=report.memory,
        resident_bytes=report.resident_bytes,
        resident_by_node=report.resident_by_node,
        tuning=report.tuning if report.HasField("tuning") else None,
    )

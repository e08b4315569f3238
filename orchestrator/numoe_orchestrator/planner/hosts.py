"""Divides the blocks among hosts. Each takes a run of whole ones, so a token crosses each link only once."""

from numoe.errors import InputError
from numoe.plan import pages_for
from numoe_orchestrator.planner import memory
from numoe_orchestrator.planner.context import page_bytes, slot_bytes
from numoe_orchestrator.planner.problem import USEFUL_CONTEXT, Problem


def far_blocks(problem: Problem) -> dict[int, int]:
    """The worker of each block that leaves the first host. The output layer goes with the last."""
    crew, c, groups = problem.crew, problem.config, problem.subject.groups
    if not crew.far or problem.is_draft:
        return {}
    teams = [(*crew.cpus, *crew.gpus), *((worker,) for worker in crew.far)]
    fixed = [crew.listed[team[0]].blocks for team in teams]
    counts = [count or 1 for count in fixed]
    if sum(counts) > c.layers:
        raise InputError(
            f"The {len(teams)} hosts are to hold {sum(counts)} blocks or more, but the model has {c.layers}."
        )

    pages = problem.pages if problem.model.context else min(problem.pages, pages_for(USEFUL_CONTEXT))
    block = max(
        problem.subject.unrouted_bytes(n)
        + groups["experts", n].bytes
        + pages * page_bytes(problem, n)
        + problem.slots * slot_bytes(problem, n)
        for n in range(c.layers)
    )
    ends = [groups["embeddings", 0].bytes, *[0] * (len(teams) - 2), groups["output", c.layers].bytes]
    rooms = [max(1, memory.room_of(problem, team) - end) for team, end in zip(teams, ends, strict=True)]
    speeds = [sum(crew.rates[worker].bandwidth for worker in team) for team in teams]
    # What a token reads of the output layer, in blocks.
    read = problem.subject.unrouted_bytes(last := c.layers - 1) + groups["experts", last].bytes * c.top_k / (
        c.experts or 1
    )
    extras = [*[0.0] * (len(teams) - 1), ends[-1] / read]

    def burden(host: int) -> tuple[float, float]:
        """With one more block: by how much it is too full, and then how long a token takes."""
        return max(1, (counts[host] + 1) * block / rooms[host]), (counts[host] + 1 + extras[host]) / speeds[host]

    takers = [host for host, count in enumerate(fixed) if not count] or list(range(len(teams)))
    for _ in range(c.layers - sum(counts)):
        counts[min(takers, key=burden)] += 1
    owners = [team[0] for team, count in zip(teams, counts, strict=True) for _ in range(count)] + [crew.far[-1]]
    return {layer: worker for layer, worker in enumerate(owners) if layer >= counts[0]}

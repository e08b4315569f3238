"""Steps that a worker refuses, with an error that the orchestrator understands."""

import socket
from dataclasses import replace

import pytest

from numoe.errors import InputError, UnavailableError
from numoe.models.reading import open_model
from numoe.plan import ModelPlan, Plan, Stage, WorkerPlan
from numoe.platform.memory import shared_memory
from numoe.security import Security
from numoe.step import Canvas, Sampler, SequenceRows, Step
from numoe_worker.executor.runner import Runner
from numoe_worker.executor.step_checks import check_step
from numoe_worker.transport.streams import Link

ROWS = SequenceRows([1, 2], pages=[0], sampler=Sampler())


def test_a_canvas_has_no_more_outputs_than_rows():
    def check(open_rows):
        plan = ModelPlan("", "none", pages=1, step_rows=2, stages=(), shards=())
        step = Step([replace(ROWS, canvas=Canvas(open_rows, temperature=1))])
        check_step(step, plan, vocabulary=8, guess_width=32)

    check([0, 1])
    with pytest.raises(InputError, match="canvases"):
        check([0, 1, 1])


@pytest.fixture
def two_hosts(granite):
    """A plan whose first block is here. The rest are at an address where no worker answers."""
    model = open_model(granite.gguf)
    stages = (Stage(0, 0, 1), Stage(1, 1, model.layers + 1))
    shards = tuple(model.whole_shard(kind, layer, worker=min(layer, 1)) for kind, layer in model.all_modules)
    served = ModelPlan(str(granite.gguf), "none", pages=1, step_rows=2, stages=stages, shards=shards)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        here = WorkerPlan("here", cpus=(), threads=1, exclusive=False)
        there = replace(here, name="there", address=f"127.0.0.1:{silent.getsockname()[1]}")
        yield Plan(epoch=0, workers=(here, there), models=(served,))


def test_a_step_across_hosts_that_comes_after_a_halt_is_unavailable(two_hosts):
    runner = Runner()
    try:
        with shared_memory() as descriptor:
            list(runner.load_once(two_hosts, 0, descriptor))
        runner.halt()
        with pytest.raises(UnavailableError):
            list(runner.run(Step([ROWS]), is_wanted=lambda: True))
    finally:
        runner.stop()


def test_a_closed_link_is_unavailable(two_hosts):
    link = Link(two_hosts, 1, Security())
    link.close()
    assert not link.reaches_its_worker
    with pytest.raises(UnavailableError):
        link.run(Step([ROWS]), b"")

"""Whole steps on far more threads than this machine has cores."""

from dataclasses import replace

import psutil
import pytest

from numoe.limits import pages_for
from numoe.platform.memory import shared_memory
from numoe.step import Sampler, SequenceRows, StateSlots, Step
from numoe_orchestrator.config.deployment import Deployment, Model, Worker
from numoe_orchestrator.service.planning import Planning, PlanningOptions, this_machine
from numoe_worker.executor.executor import Executor
from tests.support.processes import serving
from tests.support.tiny_models import random_tokens

PROMPT = random_tokens(600)
GENERATED = 5


def reply_on(path, **threads):
    """Returns sampled tokens with their log-probabilities. The planner would give no more threads than cores."""
    model = Model(source=str(path), context=1024, step_rows=1024, quantize="q4_0")
    plan = Planning(PlanningOptions(gpu="none"), this_machine())(Deployment(model=model, workers=(Worker(),))).plan
    plan = replace(plan, workers=(replace(plan.workers[0], cpus=(), exclusive=False, memory_nodes=(), **threads),))
    with shared_memory() as descriptor:
        executor = Executor(plan, 0, descriptor)
    list(executor.load())
    rows = SequenceRows(
        PROMPT,
        pages=range(pages_for(1024)),
        state=StateSlots(settles=1024),
        sampler=Sampler(temperature=1, seed=3),
        top_logprobs=2,
    )
    results = [result for (result,) in executor.run(Step([rows], max_steps=GENERATED, epoch=plan.epoch, number=1))]
    reply = [pair for result in results for pair in zip(result.tokens, result.logprobs, strict=True)]
    assert len(reply) == GENERATED
    return reply


@pytest.mark.parametrize("family", ["qwen3moe", "deepseek-v3", "gpt-oss", "qwen3next"])
def test_any_number_of_threads_gives_the_same_bits(tiny, family):
    path = tiny[family].safetensors
    expected = reply_on(path, threads=1)
    for threads in (3, 7, 64, 200):
        assert reply_on(path, threads=threads) == expected, threads
    assert reply_on(path, threads=7, generation_threads=2, batch_threads=7) == expected
    assert reply_on(path, threads=7, generation_threads=7, batch_threads=1) == expected


def test_a_worker_keeps_to_the_cpus_that_it_is_given(granite):
    cpu = max(psutil.Process().cpu_affinity())
    for flags in (("--cpu-range", f"{cpu}-{cpu}"), ("--cpu-mask", hex(1 << cpu))):
        with serving("-m", granite.gguf, "-tb", 4, *flags) as server:
            (worker,) = server.client.status().workers
            assert (worker.threads, psutil.Process(worker.pid).cpu_affinity()) == (1, [cpu])

"""What is done with an input once it has been accepted. The code behind a parser trusts it, so this must not fail."""

import atexit
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from numoe.checkpoint.byte_ranges import fingerprint, ranges_of
from numoe.checkpoint.tensor import Checkpoint
from numoe.errors import InputError
from numoe.models.reading import open_model
from numoe.plan import Plan
from numoe.plan_proto import plan_to_proto
from numoe.platform.memory import shared_memory
from numoe.step import Sampler, SequenceRows, StateSlots, Step
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.hardware.machine import Gpu, Hardware, Node
from numoe_orchestrator.planner import make_plan
from numoe_orchestrator.planner.profiled_model import ProfiledModel
from numoe_orchestrator.text.tokenizer.loading import load_tokenizer
from numoe_worker.executor.executor import Executor
from numoe_worker.executor.plan_checks import check_model_plan, check_workers

SCRATCH = Path(tempfile.mkdtemp(prefix="numoe-fuzz-"))
atexit.register(shutil.rmtree, SCRATCH)

GIB = 1 << 30
ONE_CORE = Hardware((Node(0, ((0,),), GIB),), GIB)
_NODES = (Node(0, ((0,), (1,), (2,), (3,)), 4 * GIB), Node(1, ((4,), (5,), (6,), (7,)), 4 * GIB))
SERVER = Hardware(_NODES, 8 * GIB, gpus=(Gpu("cuda", 0, 2 * GIB), Gpu("cuda", 1, GIB), Gpu("webgpu", 0, GIB)))
MAX_RUN_WEIGHTS = 1 << 24
_tried: set[int] = set()


def is_new(*values: object) -> bool:
    """Returns False for values that were seen before. Many edits change nothing, and what follows them is slow."""
    key = hash(values)
    if key in _tried:
        return False
    _tried.add(key)
    return True


def write_sparse(path: Path, header: bytes, size: int) -> None:
    with open(path, "wb") as file:
        file.write(header)
        file.truncate(min(max(size, len(header)), 1 << 40))


def checked_plan(deployment: Deployment, profiled: ProfiledModel, hardware: Hardware) -> Plan:
    """The planner may refuse, but a worker may not refuse its plan."""
    plan = make_plan(deployment, profiled, hardware, profiled).plan
    try:
        check_workers(plan, 0)
        for model in plan.models:
            check_model_plan(model, profiled.model, plan)
    except InputError as error:
        raise AssertionError(f"A worker would refuse what the planner made: {error}") from error
    plan_to_proto(plan)
    return plan


@contextmanager
def recorded(plan: Plan, worker: int) -> Iterator[Executor]:
    with shared_memory() as descriptor:
        yield Executor(plan, worker, descriptor)


def use_checkpoint(path: Path, quantize: str) -> None:
    opened = open_model(path, quantize)
    checkpoint = opened.checkpoint
    layout = [(name, tensor.shape, tensor.type, tensor.held_as) for name, tensor in checkpoint.tensors.items()]
    if not is_new(opened.embedding, opened.blocks, opened.output, opened.context_length, *layout):
        return
    profiled = ProfiledModel(opened)
    model = {"source": str(path), "quantize": quantize}
    ranges_of(checkpoint, checkpoint.tensors)
    fingerprint(checkpoint)
    with suppress(InputError):
        checked_plan(Deployment.model_validate({"model": model}), profiled, SERVER)
    if _is_small(checkpoint):
        run_briefly(model, profiled)


def run_briefly(settings: Mapping[str, object], profiled: ProfiledModel) -> None:
    """Loads a model, with these keys of a deployment's `model` section, and runs two steps."""
    brief = Deployment.model_validate({"model": {**settings, "context": 64, "step_rows": 16}})
    rows = SequenceRows([0, 0, 0], pages=[0], sampler=Sampler(), state=StateSlots(settles=9))
    with recorded(checked_plan(brief, profiled, ONE_CORE), 0) as executor:
        list(executor.load())
        list(executor.run(Step([rows], max_steps=2, epoch=1, number=1)))


def _is_small(checkpoint: Checkpoint) -> bool:
    return sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values()) <= MAX_RUN_WEIGHTS


def use_tokenizer(path: Path) -> None:
    tokenizer = load_tokenizer(path)
    tokens = tokenizer.with_bos(tokenizer.encode("<|im_start|>the fox \u4f60\0"))
    tokenizer.decode([*tokens, 0, 1, 300, 402])
    tokenizer.spelling(tokenizer.vocabulary.eos)

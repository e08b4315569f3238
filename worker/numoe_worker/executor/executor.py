"""Loads what a plan gives to one worker, and runs steps on it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from numoe.checkpoint.stamps import check_unchanged
from numoe.errors import InputError, UnavailableError
from numoe.models.model import LanguageModel
from numoe.models.sublayers.self_conditioning import SelfConditionedEmbedding
from numoe.models.vision.reading import open_encoder
from numoe.partition import Partition
from numoe.plan import EncoderPlan, Plan
from numoe.platform.memory import resident_bytes
from numoe.step import PictureWork, Step, StepResult
from numoe.v1.control_pb2 import Tuning
from numoe_native import ffi, lib
from numoe_worker.backends.cpu.backend import CpuBackend
from numoe_worker.backends.cpu.tuning import tune
from numoe_worker.backends.cpu.weight_memory import WeightMemory
from numoe_worker.backends.gpu.device import Device, backend_named
from numoe_worker.backends.host.caches import HeldCache
from numoe_worker.backends.host.runtime import Runtime
from numoe_worker.backends.host.step import run_steps, run_without_sampling
from numoe_worker.executor.given_rows import GivenRows
from numoe_worker.executor.guesses import Guesses
from numoe_worker.executor.pictures import EncodedPictures
from numoe_worker.executor.plan_checks import check_model_plan
from numoe_worker.executor.planned_models import open_models
from numoe_worker.executor.recorded_model import RecordedModel, WorkerResources
from numoe_worker.executor.step_checks import check_step
from numoe_worker.transport.hidden_states import HiddenStates
from numoe_worker.transport.shared_memory import SharedFile, bytes_of
from numoe_worker.transport.streams import HostResult

if TYPE_CHECKING:
    from numoe_worker.executor.recorded_encoder import RecordedEncoder


class LoadProgress(NamedTuple):
    done_bytes: int
    total_bytes: int
    notices: tuple[str, ...] = ()  # These are for the user.


class Executor:
    """One thread makes this, and only that thread may call `load`, `run`, `run_stages` and `serve`.

    `weight_memory` may be an earlier executor's, which must never run again.
    """

    def __init__(self, plan: Plan, worker: int, shared_memory: int, weight_memory: WeightMemory | None = None) -> None:
        self._weight_memory = weight_memory or WeightMemory()
        self._weight_memory.start_plan()
        self.plan = plan
        self.index = worker
        self.worker = plan.workers[worker]
        # Python and its libraries take this much.
        self.process_bytes = resident_bytes() - self._weight_memory.filled_bytes
        self.runtime = Runtime(self.worker)
        self.device: Device | None = None
        if self.worker.is_gpu:
            self.device = backend_named(self.worker.kind).open_device(self.worker.device)
        self.tuning: Tuning | None = None
        self._interrupted = ffi.new("uint64_t *")  # Steps up to this number are to end.

        models = open_models(plan)
        partitions = []
        for model, model_plan in zip(models, plan.models, strict=True):
            check_model_plan(model_plan, model, plan)
            partitions.append(Partition(model, model_plan, plan, worker))
        self.shared = SharedFile(shared_memory, plan, worker, partitions)
        self._hidden_states = None
        if models[-1].is_predictor:
            width = models[-1].embedding.lookups[0].width
            self._hidden_states = HiddenStates(self.shared, max(each.pages for each in plan.models), width)
        self.encoder: RecordedEncoder | None = None
        self._given: GivenRows | None = None
        if self._has_first_stage:
            if plan.encoder:
                self.encoder = self._record_encoder(plan.encoder, models[0])
                self._given = self.encoder.pictures
            elif isinstance(models[0].embedding, SelfConditionedEmbedding):
                self._given = Guesses(models[0].embedding.hidden, plan.models[0].step_rows)

        resources = WorkerResources(
            self.worker, self.device, self.shared, self._weight_memory, self._hidden_states, self._given
        )
        self.models = [
            RecordedModel(index, models[index], model_plan, partitions[index], resources)
            for index, model_plan in enumerate(plan.models)
        ]

    @cached_property
    def held_caches(self) -> list[HeldCache]:
        """The served model's caches on this worker."""
        caches = self.models[0].backend.held_caches(self.runtime)
        if self._hidden_states and self._has_first_stage:
            caches.append(self._hidden_states.held())
        return caches

    def load(self) -> Iterator[LoadProgress]:
        self._weight_memory.free_the_rest()
        done = 0
        total = sum(recorded.backend.bytes_to_load for recorded in self.models)
        if self.encoder:
            total += self.encoder.backend.bytes_to_load
        yield LoadProgress(done, total, tuple(self.runtime.notices))
        for size in self._load_weights():
            done += size
            yield LoadProgress(done, total)
        self._weight_memory.note_filled()
        yield LoadProgress(done, total, self._tune())

    def later_hosts(self, step: Step) -> list[int]:
        """Returns the remote workers that the step goes to afterwards. This worker must have its first stage."""
        if not self._model_for(step).embeds:
            raise InputError(f"This worker does not hold the first stage of model {step.model}.")
        later = self.plan.later_hosts(step.model)
        if later:
            self._checked_model_for(step)  # The hosts will check only its single steps.
        return later

    def run(self, step: Step) -> Iterator[StepResult]:
        """Runs a step, or a multi-step, that ends on this host."""
        recorded = self._ready_model_for(step)
        for result in run_steps(self.runtime, recorded.entry, recorded.recorder.step, step, self._interrupted):
            # A write changes a file's time before its bytes. So if this passes, the result came from the old weights.
            recorded.mapped_files.check_unwritten()
            recorded.returned_states.add_to(result, step)
            yield result

    def run_stages(self, step: Step, residual: bytes) -> HostResult:
        """Runs this host's stages of a step that crosses several hosts."""
        recorded = self._ready_model_for(step)
        if step.max_steps != 1:
            raise InputError("The step's rows do not fit the plan.")
        first_stage = recorded.stages[0]
        if not recorded.embeds:
            (rows,) = recorded.transport.inputs_of(first_stage)
            _copy_into(bytes_of(rows, step.row_count), residual)
        if recorded.samples:
            return HostResult(b"", next(self.run(step)))
        run_without_sampling(self.runtime, recorded.entry, recorded.recorder.step, step)
        recorded.mapped_files.check_unwritten()
        return HostResult(bytes(bytes_of(recorded.transport.result_of(first_stage), step.row_count)), [])

    def encode(self, work: PictureWork) -> bool:
        """Works on a picture for a moment, and returns whether it is done."""
        if self.encoder is None:
            raise InputError("This worker has no image encoder.")
        return self.encoder.work_on(self.runtime, work)

    def interrupt(self, epoch: int, number: int) -> None:
        """Ends every multi-step up to this number after its current step, even one that has not arrived yet."""
        if epoch == self.plan.epoch:
            self._interrupted[0] = max(self._interrupted[0], number)

    def is_interrupted(self, number: int) -> bool:
        return bool(self._interrupted[0] >= number)

    def serve(self) -> None:
        """Answers other workers' calls until `wake`."""
        lib.nm_channel_serve(self.shared.channel, self.runtime.handle)

    def wake(self) -> None:
        lib.nm_channel_wake(self.shared.channel)

    def stop(self) -> None:
        """Cuts whatever is running short at its next operation. Nothing can run until `resume`."""
        self.runtime.stop()

    def resume(self, epoch: int) -> None:
        """Goes on under a new epoch, after `stop` or in a forked process. No worker of this host may be in a step."""
        self.plan = replace(self.plan, epoch=epoch)
        lib.nm_channel_restart(self.shared.channel, epoch)
        self.runtime.resume()

    @property
    def _has_first_stage(self) -> bool:
        return self.index == self.plan.models[0].stages[0].worker

    def _record_encoder(self, plan: EncoderPlan, model: LanguageModel) -> "RecordedEncoder":
        from numoe_worker.executor.recorded_encoder import RecordedEncoder  # It needs numpy, which is slow to import.

        encoder = open_encoder(Path(plan.path), model, plan.quantize, plan.most_rows)
        if self.worker.address or len(encoder.sizes.deepstack) != plan.deepstack:
            raise InputError("The plan has an image encoder that does not fit it.")
        step_rows = self.plan.models[0].step_rows
        pictures = EncodedPictures(encoder.row_width, step_rows, plan.stored_rows(step_rows))
        return RecordedEncoder(encoder, plan.quantize, self.worker, self._weight_memory, pictures)

    def _load_weights(self) -> Iterator[int]:
        """Yields the bytes of each batch. Refuses a checkpoint that has changed while it was read."""
        if self.encoder:
            yield from self.encoder.load(self.runtime)
            check_unchanged(self.encoder.encoder.checkpoint.stamps)
        for recorded in self.models:
            yield from recorded.backend.load(self.runtime)
            check_unchanged(recorded.model.checkpoint.stamps)

    def _tune(self) -> tuple[str, ...]:
        """Times the CPU's kernels on the loaded matrices. Returns notices for the user."""
        if self.device:
            return ()
        matrices = []
        for recorded in self.models:
            assert isinstance(recorded.backend, CpuBackend)
            matrices += recorded.backend.weights.matrices
        self.tuning = tune(self.runtime, matrices)
        slower = ", ".join(sorted(name for name, rows in self.tuning.tile_rows.items() if not rows))
        if not slower:
            return ()
        return (f"{self.worker.name} timed AMX slower than AVX-512 VNNI for {slower}, and uses the latter there.",)

    def _model_for(self, step: Step) -> RecordedModel:
        if step.epoch != self.plan.epoch:
            raise UnavailableError(f"The step is for plan {step.epoch}, but the worker holds plan {self.plan.epoch}.")
        if not 0 <= step.model < len(self.models) or self.models[step.model].entry is None:
            raise InputError(f"Steps of model {step.model} do not start at this worker.")
        return self.models[step.model]

    def _checked_model_for(self, step: Step) -> RecordedModel:
        recorded = self._model_for(step)
        model = recorded.model
        guess_width = model.embedding.hidden if model.diffusion else 0
        check_step(step, recorded.plan, model.vocabulary, guess_width)
        return recorded

    def _ready_model_for(self, step: Step) -> RecordedModel:
        """Checks the step, and gives it the values of its pictures or canvases."""
        recorded = self._checked_model_for(step)
        if self._given:
            self._given.fill_for(step)
        return recorded


def _copy_into(rows: memoryview, residual: bytes) -> None:
    if len(residual) != len(rows):
        raise InputError("The step's rows do not fit the plan.")
    rows[:] = residual

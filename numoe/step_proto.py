"""Converts steps and their results to worker.proto's messages, and back."""

from dataclasses import fields

from numoe.step import Canvas, PlacedPicture, Sampler, SequenceResult, SequenceRows, StateSlots, Step, StepResult
from numoe.v1 import worker_pb2 as pb
from numoe.v1.inference_pb2 import Sampling

_SAMPLER_FIELDS = [field.name for field in fields(Sampler)]


def step_to_proto(step: Step) -> pb.Step:
    sequences = [_rows_to_proto(rows) for rows in step.sequences]
    return pb.Step(
        sequences=sequences, model=step.model, max_steps=step.max_steps, epoch=step.epoch, number=step.number
    )


def step_from_proto(message: pb.Step) -> Step:
    sequences = [_rows_from_proto(rows) for rows in message.sequences]
    return Step(sequences, message.model, message.max_steps, message.epoch, message.number)


def result_to_proto(result: StepResult) -> pb.StepResult:
    return pb.StepResult(sequences=[pb.SequenceResult(**vars(sequence)) for sequence in result])


def result_from_proto(message: pb.StepResult) -> StepResult:
    return [
        SequenceResult(
            list(each.tokens),
            list(each.logprobs),
            list(each.top_tokens),
            list(each.top_logprobs),
            each.surprise_limit,
            each.states,
            list(each.entropies),
        )
        for each in message.sequences
    ]


def sampler_from_proto(message: Sampling) -> Sampler:
    return Sampler(**{name: getattr(message, name) for name in _SAMPLER_FIELDS})


def _sampler_to_proto(sampler: Sampler) -> Sampling:
    return Sampling(**{name: getattr(sampler, name) for name in _SAMPLER_FIELDS})


def _rows_to_proto(rows: SequenceRows) -> pb.SequenceRows:
    return pb.SequenceRows(
        tokens=rows.tokens,
        position=rows.position,
        pages=rows.pages,
        state=pb.StateSlots(**vars(rows.state)),
        targets=rows.targets,
        returned_states=rows.returned_states,
        sampler=_sampler_to_proto(rows.sampler) if rows.sampler else None,
        draft_count=rows.draft_count,
        recent=rows.recent,
        stop_tokens=rows.stop_tokens,
        mask=rows.mask,
        breakers=rows.breakers,
        surprise_limit=rows.surprise_limit,
        biases=rows.biases,
        top_logprobs=rows.top_logprobs,
        forced=rows.forced,
        window_pages=rows.window_pages,
        pictures=[pb.PlacedPicture(**vars(picture)) for picture in rows.pictures],
        rope_shift=rows.rope_shift,
        canvas=pb.Canvas(**vars(rows.canvas)) if rows.canvas else None,
        first_window_page=rows.first_window_page,
    )


def _rows_from_proto(message: pb.SequenceRows) -> SequenceRows:
    state = message.state
    return SequenceRows(
        tokens=list(message.tokens),
        position=message.position,
        pages=list(message.pages),
        state=StateSlots(state.source, state.slot, state.settled, state.settles),
        targets=list(message.targets),
        returned_states=message.returned_states,
        sampler=sampler_from_proto(message.sampler) if message.HasField("sampler") else None,
        draft_count=message.draft_count,
        recent=list(message.recent),
        stop_tokens=list(message.stop_tokens),
        mask=message.mask,
        breakers=message.breakers,
        surprise_limit=message.surprise_limit,
        biases=dict(message.biases),
        top_logprobs=message.top_logprobs if message.HasField("top_logprobs") else None,
        forced=list(message.forced),
        window_pages=list(message.window_pages),
        pictures=[_picture_from_proto(picture) for picture in message.pictures],
        rope_shift=message.rope_shift,
        canvas=_canvas_from_proto(message.canvas) if message.HasField("canvas") else None,
        first_window_page=message.first_window_page,
    )


def _picture_from_proto(message: pb.PlacedPicture) -> PlacedPicture:
    return PlacedPicture(message.handle, message.start, message.rows, message.columns, message.rope_shift)


def _canvas_from_proto(message: pb.Canvas) -> Canvas:
    return Canvas(list(message.open_rows), message.temperature, message.guesses)

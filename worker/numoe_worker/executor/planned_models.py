"""Opens a plan's models, in the form in which they run beside the plan's image encoder or predictor."""

from functools import cache
from pathlib import Path

from numoe.errors import InputError
from numoe.models.model import LanguageModel
from numoe.models.reading import open_model
from numoe.models.vision.seeing import with_pictures
from numoe.plan import EncoderPlan, Plan


def open_models(plan: Plan) -> list[LanguageModel]:
    """Returns a model for each of `plan.models`."""
    open_once = cache(open_model)  # A predictor usually lies in the served model's own checkpoint.
    models = [open_once(Path(each.path), each.quantize, each.changes) for each in plan.models]
    if plan.encoder:
        _check_encoder(plan.encoder, models[0])
        models[0] = with_pictures(models[0], plan.encoder)
    if len(models) == 2 and plan.models[1].is_predictor:
        served, draft = models
        predictor = draft.predictor or draft  # The draft's file may hold nothing but a predictor.
        if not served.is_predictor and served.is_predicted_by(predictor):
            return [served.keeping_states(), predictor]
    if any(model.is_predictor for model in models) or any(each.is_predictor for each in plan.models):
        raise InputError("The plan has a predictor that does not fit its model.")
    return models


def _check_encoder(encoder: EncoderPlan, model: LanguageModel) -> None:
    lacks_axes = encoder.has_axes and len(model.rope_sections) < 3
    if lacks_axes or model.diffusion or not 0 <= encoder.deepstack <= model.layers:
        raise InputError("The plan has an image encoder that does not fit its model.")

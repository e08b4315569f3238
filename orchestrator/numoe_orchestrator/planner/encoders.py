"""An image encoder's plan, and the memory that it takes on its worker."""

from collections import Counter

from numoe.errors import InputError
from numoe.graph.rows import FLOAT_BYTES
from numoe.models.vision.encoder import Encoder
from numoe.plan import EncoderPlan
from numoe_orchestrator.config.deployment import Model
from numoe_orchestrator.planner.usage import Usage

_ROWS_OF_HIDDEN = 10  # The residual stream, attention's values and cache, and numpy's copies are this many such rows.


def plan_of_encoder(encoder: Encoder, settings: Model) -> EncoderPlan:
    sizes = encoder.sizes
    if sizes.sees_ahead and encoder.most_rows > settings.step_rows:
        raise InputError(f"An image's {encoder.most_rows} tokens must fit one step. Raise -ub, or give --no-mmproj.")
    path = str(encoder.checkpoint.path)
    return EncoderPlan(
        path, settings.quantize, encoder.most_rows, len(sizes.deepstack), encoder.has_axes, sizes.sees_ahead
    )


def usage_of_encoder(encoder: Encoder, settings: Model) -> Usage:
    tensors = encoder.checkpoint.tensors
    feed_forward = max(tensor.columns for name, tensor in tensors.items() if "ffn_up.weight" in name)
    patch_floats = _ROWS_OF_HIDDEN * encoder.sizes.hidden + 2 * feed_forward + 3 * encoder.patch_values
    kept_rows = plan_of_encoder(encoder, settings).stored_rows(settings.step_rows) + settings.step_rows
    compute = FLOAT_BYTES * (encoder.most_patches * patch_floats + kept_rows * encoder.row_width)
    return Usage(Counter(packed=sum(tensor.held_bytes for tensor in tensors.values())), compute=compute)

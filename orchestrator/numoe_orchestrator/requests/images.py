"""Takes a request's images into its prompt, and makes its sequences' pictures."""

import hashlib
from collections.abc import Sequence

from numoe.errors import InputError
from numoe.models.vision.encoder import Encoder, Layout
from numoe.step import PlacedPicture
from numoe.v1 import inference_pb2 as pb
from numoe_orchestrator.engine.sequence import Picture
from numoe_orchestrator.text.chat.images import ImageSpelling, mark_for, without_marks
from numoe_orchestrator.text.tokenizer.tokenizer import Tokenizer

MAX_IMAGES = 64
PLACE = "\N{OBJECT REPLACEMENT CHARACTER}"  # In a message's content, this says where an image goes.
_PLACEHOLDER = "[image omitted]"


def text_around_images(message: pb.Message) -> list[str]:
    """Returns one text more than there are images. Images whose place is not marked come before all text."""
    texts = message.content.split(PLACE, len(message.images))
    return [""] * (len(message.images) + 1 - len(texts)) + texts


def with_placeholders(message: pb.Message) -> str:
    """Returns the message's content for a model that has no image encoder."""
    first, *later = text_around_images(message)
    lines = [first]
    for text in later:
        lines += [_PLACEHOLDER, text]
    return "\n".join(line for line in lines if line)


class RequestImages:
    """Reads only the images' headers at first, so that a prompt which is too long costs no decoding."""

    def __init__(self, messages: Sequence[pb.Message], encoder: Encoder, tokenizer: Tokenizer) -> None:
        from numoe_orchestrator.requests import image_files  # Pillow is slow to import.

        self._encoder = encoder
        self._files = [data for message in messages for data in message.images]
        if len(self._files) > MAX_IMAGES:
            raise InputError(f"The request has {len(self._files)} images, and the limit is {MAX_IMAGES}.")
        self._row_token = tokenizer.token_of(encoder.row_token)
        if self._row_token not in tokenizer.controls_in(encoder.row_token):
            raise InputError(f"The model's vocabulary lacks the control token {encoder.row_token}, which images need.")
        self._layouts = [encoder.layout(image_files.size_of(data, _name(n))) for n, data in enumerate(self._files)]
        self._marked_count = 0

    @property
    def spelling(self) -> ImageSpelling:
        token = self._encoder.row_token
        return ImageSpelling(token, token.join(self._encoder.around), [layout.text for layout in self._layouts])

    def marked(self, message: pb.Message) -> str:
        """Returns the content with a mark for each image. Call this for each message in turn."""
        content, *later = map(without_marks, text_around_images(message))
        for text in later:
            content += mark_for(self._marked_count) + text
            self._marked_count += 1
        return content

    def pictures(self, tokens: list[int], order: list[int], scope: bytes) -> tuple[Picture, ...]:
        """`order` has the numbers of the images in the prompt. `scope` keeps callers apart, as in the prefix cache."""
        from numoe_orchestrator.requests import image_files

        places = [position for position, token in enumerate(tokens) if token == self._row_token]
        expected = sum(self._layouts[number].text.count(self._encoder.row_token) for number in order)
        if len(places) != expected or tokens[-1] == self._row_token:
            raise InputError("The chat template has not given the images their places.")
        pictures: list[Picture] = []
        used_places = 0
        for number in order:
            layout = self._layouts[number]
            rows, columns = self._grid_of(layout)
            for pixels in image_files.pictures_of(self._files[number], _name(number), layout):
                origin = repr((scope, rows, columns, self._encoder.checkpoint.stamps)).encode()
                handle = hashlib.sha256(origin + pixels).digest()
                shift = pictures[-1].placed.rope_shift_after if pictures else 0
                placed = PlacedPicture(handle, places[used_places], rows, columns, shift)
                pictures.append(Picture(placed, pixels, self._encoder.sizes.sees_ahead))
                used_places += placed.size
        return tuple(pictures)

    def _grid_of(self, layout: Layout) -> tuple[int, int]:
        width, height = (layout.tile, layout.tile) if layout.tile else layout.sizes[-1]
        return height // self._encoder.row_side, width // self._encoder.row_side


def _name(number: int) -> str:
    return f"Image {number + 1}"

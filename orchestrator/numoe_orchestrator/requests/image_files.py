"""Decodes a request's images, and cuts them into an encoder's pictures."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, ImageOps

from numoe.errors import InputError
from numoe.models.vision.encoder import Layout, Size
from numoe_orchestrator.requests.options import MAX_IMAGE_BYTES

MAX_PIXELS = 1 << 26
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_FILTERS = {"bicubic": Image.Resampling.BICUBIC, "lanczos": Image.Resampling.LANCZOS}
_TURNED_ON_A_SIDE = (5, 6, 7, 8)  # These are EXIF's orientations.

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is lower.


def size_of(data: bytes, name: str) -> Size:
    """Returns the size as it is to be seen. `name` is for errors."""
    with _opened(data, name) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in _TURNED_ON_A_SIDE
        return Size(image.height, image.width) if is_turned else Size(*image.size)


def pictures_of(data: bytes, name: str, layout: Layout) -> list[bytes]:
    """Returns each picture's pixels."""
    with _opened(data, name) as stored:
        ImageOps.exif_transpose(stored, in_place=True)
        image = _as_rgb(stored)
    for size in layout.sizes:
        image = image.resize(size, _FILTERS[layout.filter])
    side = layout.tile
    if not side:
        return [image.tobytes()]
    corners = [(left, top) for top in range(0, image.height, side) for left in range(0, image.width, side)]
    tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
    return [picture.tobytes() for picture in (*tiles, image.resize((side, side), _FILTERS[layout.filter]))]


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Image.Image]:
    """Checks the limits before anything is decoded."""
    if not data:
        raise InputError(f"{name} has no data. Send its bytes in base64: numoe fetches no URL and opens no file.")
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB.")
    too_many_pixels = InputError(f"{name} has more than {MAX_PIXELS} pixels. Make it smaller.")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_many_pixels
            yield image
    except Image.DecompressionBombError:
        raise too_many_pixels from None
    except InputError:
        raise
    except Exception:  # Pillow's readers raise errors of many kinds for a damaged file.
        raise InputError(f"{name} is damaged, or is none of {', '.join(_FORMATS)}.") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white. A large image is not copied without need, since a copy may take 256 MiB."""
    if image.mode.startswith("I"):  # Converting would cut such greys off at 255.
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if not image.has_transparency_data:
        return _in_mode(image, "RGB")
    with_alpha = _in_mode(image, "RGBA")
    on_white = Image.new("RGB", image.size, "white")
    on_white.paste(with_alpha, mask=with_alpha)
    return on_white


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    image.load()
    return image if image.mode == mode else image.convert(mode)

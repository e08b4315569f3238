"""An image file, which is decoded and cut into pictures."""

import io

from PIL import ExifTags, Image

from numoe.models.vision.encoder import COLOURS, Layout, Size
from numoe_orchestrator.requests.image_files import pictures_of, size_of

MAX_BYTES = 2048
_TILE = 8
_LAYOUT = Layout((Size(2 * _TILE, _TILE),), "lanczos", "", _TILE)
_MODES = {
    "PNG": ("RGB", "RGBA", "P", "LA", "1", "I;16"),
    "JPEG": ("RGB", "L", "CMYK"),
    "WEBP": ("RGB", "RGBA"),
    "GIF": ("P",),
    "BMP": ("RGB", "P"),
}


def seeds() -> list[bytes]:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = []
    for image_format, modes in _MODES.items():
        for mode in modes:
            file = io.BytesIO()
            Image.linear_gradient("L").resize((9, 5)).convert(mode).save(file, image_format, exif=exif)
            files.append(file.getvalue())
    return files


def try_input(data: bytes) -> None:
    assert min(size_of(data, "The image")) > 0
    pictures = pictures_of(data, "The image", _LAYOUT)
    assert [len(picture) for picture in pictures] == [_TILE * _TILE * COLOURS] * 3

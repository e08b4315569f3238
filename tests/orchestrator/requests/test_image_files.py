"""Images as people really save them, and files that are no images."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from numoe.errors import InputError
from numoe.models.vision.encoder import Layout, Size
from numoe_orchestrator.requests.image_files import pictures_of, size_of

SIZE = Size(32, 16)
GREY = np.repeat(np.array([[40, 200]], np.uint8), 16, axis=1).repeat(16, axis=0)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(Image.fromarray(np.rot90(GREY)), "JPEG", exif=exif, quality=100)


def pixels_of(data):
    assert size_of(data, "It") == SIZE
    (picture,) = pictures_of(data, "It", Layout((SIZE,), "bicubic", ""))
    return np.frombuffer(picture, np.uint8).reshape(16, 32, 3).astype(int)


FILES = {
    "greyscale": saved(Image.fromarray(GREY)),
    "16 bits": saved(Image.fromarray(GREY.astype(np.uint16) * 257)),
    "CMYK": saved(Image.fromarray(GREY).convert("CMYK"), "JPEG", quality=100),
    "WebP": saved(Image.fromarray(GREY), "WEBP", lossless=True),
    "palette": saved(Image.fromarray(GREY), "GIF"),
    "transparent black": saved(Image.fromarray(np.dstack([0 * GREY] * 3 + [255 - GREY]))),
    "turned by EXIF": turned(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_pixels(name):
    assert np.abs(pixels_of(FILES[name]) - GREY[:, :, None]).max() <= 2


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + FILES["greyscale"][24:29]
    return FILES["greyscale"][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES["greyscale"][33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<html>", "is none of JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is none of JPEG"),
        (FILES["CMYK"][:-60], "is damaged"),
        (claiming(9000, 9000), "more than 67108864 pixels"),
        (claiming(90000, 90000), "more than 67108864 pixels"),
        (bytes((20 << 20) + 1), "limit of 20 MiB"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_by_its_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        pixels_of(data)

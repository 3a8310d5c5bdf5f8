"""Files as people send them."""

import numpy as np
import pytest
from PIL import Image
from support.images import file_of, picture

from ledgerserve.frontend.images.decode import open_picture

PHOTO = picture(48, 36)
GREY = PHOTO.convert("L")


def seen(data):
    return np.asarray(open_picture(data, 10_000)).astype(int)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def half_clear(mode):
    image = PHOTO.convert(mode)
    image.putalpha(Image.fromarray(np.tile(np.repeat(np.uint8([0, 255]), 24), (36, 1))))
    return image


def on_white(image):
    image = image.convert("RGB")
    image.paste("white", (0, 0, 24, 36))
    return image


def with_clear_index():
    image = PHOTO.quantize(64)
    image.paste(63, (0, 0, 24, 36))
    image.putpalette([*image.getpalette()[:189], *[0] * (192 - len(image.getpalette()[:189]))])
    return image


BEST = {"quality": 100, "subsampling": 0}
FILES = {
    "PNG": (file_of(PHOTO), PHOTO),
    "JPEG": (file_of(PHOTO, "JPEG", progressive=True, **BEST), PHOTO),
    "a phone's JPEG with a second picture": (file_of(PHOTO, "MPO", save_all=True, append_images=[GREY], **BEST), PHOTO),
    "WebP": (file_of(PHOTO, "WEBP", lossless=True), PHOTO),
    "an animation": (file_of(PHOTO, "GIF", save_all=True, append_images=[picture(48, 36, seed=1)]), PHOTO),
    "on its side": (file_of(PHOTO.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=turned(6), **BEST), PHOTO),
    "mirrored": (file_of(PHOTO.transpose(Image.Transpose.FLIP_LEFT_RIGHT), exif=turned(2)), PHOTO),
    "broken EXIF": (file_of(PHOTO, "JPEG", exif=b"Exif\0\0MM\0", **BEST), PHOTO),
    "grey": (file_of(GREY), GREY),
    "16-bit grey": (file_of(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "CMYK": (file_of(PHOTO.convert("CMYK"), "JPEG", **BEST), PHOTO),
    "transparent": (file_of(half_clear("RGBA")), on_white(PHOTO)),
    "transparent grey": (file_of(half_clear("LA")), on_white(GREY)),
    "a palette with a clear colour": (file_of(with_clear_index(), transparency=63), on_white(PHOTO)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_seen_as_a_viewer_shows_it(name):
    data, expected = FILES[name]
    assert np.abs(seen(data) - np.asarray(expected.convert("RGB"))).max() <= 4


@pytest.mark.parametrize("size", [(101, 100), (1000, 100)])
def test_too_many_pixels_are_refused_from_the_header_alone(size):
    with pytest.raises(ValueError, match="more than 10000 pixels"):
        seen(file_of(picture(*size))[:60])


def test_other_formats_are_not_opened():
    with pytest.raises(ValueError, match="PNG, JPEG, WebP or GIF"):
        seen(file_of(PHOTO, "TIFF"))

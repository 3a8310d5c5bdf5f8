"""The pictures of the `image` data set."""

import base64
import io
import re
from argparse import ArgumentTypeError, Namespace

import numpy as np
from PIL import Image

Bounds = tuple[tuple[int, int], tuple[int, int]]  # The least height and width, and the most.

_PRESETS = {"4k": "2160x3840", "1080p": "1080x1920", "720p": "720x1280", "360p": "360x640"}
_SIZE = r"([1-9]\d{0,3})x([1-9]\d{0,3})"


def resolution(text: str) -> Bounds:
    """An argparse `type`."""
    size = _PRESETS.get(text.lower(), text.lower())
    if found := re.fullmatch(f"random:{_SIZE}-{_SIZE}", size if ":" in size else f"random:{size}-{size}"):
        least_height, least_width, height, width = map(int, found.groups())
        if least_height <= height and least_width <= width:
            return (least_height, least_width), (height, width)
    raise ArgumentTypeError(f"{text!r} is not {', '.join(_PRESETS)}, HEIGHTxWIDTH, or like random:256x256-512x512")


def make_images(args: Namespace, sizes: np.random.Generator, pixels: np.random.Generator) -> tuple[str, ...]:
    """One request's, as data URLs."""
    count = sizes.integers(1, args.image_count, endpoint=True) if args.random_image_count else args.image_count
    urls = []
    for _ in range(count):
        least, most = args.image_resolution
        shape, file = (*np.ravel(sizes.integers(least, most, endpoint=True)), 3), io.BytesIO()
        blank = args.image_content == "blank"
        values = np.full(shape, 255, np.uint8) if blank else pixels.integers(256, size=shape, dtype=np.uint8)
        Image.fromarray(values).save(file, args.image_format)
        urls.append(f"data:image/{args.image_format};base64,{base64.b64encode(file.getvalue()).decode()}")
    return tuple(urls)

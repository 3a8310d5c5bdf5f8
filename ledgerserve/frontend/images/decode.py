"""Decodes pictures, and has transformers resize and cut them. Runs as a process of its own.

So the front end never holds torch, which transformers would import, and no decoder can hold up or end the server.
"""

import contextlib
import importlib
import io
import json
import struct
import sys
import warnings
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
LOW_DETAIL_SIDE = 512


def open_picture(data: bytes, most_pixels: int) -> Image.Image:
    """As a person sees it: upright, in RGB, and on white. Of an animation, the first frame."""
    Image.MAX_IMAGE_PIXELS = most_pixels
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            picture: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
            picture.load()
            with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):  # Viewers ignore broken EXIF.
                ImageOps.exif_transpose(picture, in_place=True)
    except UnidentifiedImageError:
        raise ValueError("it is not a sound PNG, JPEG, WebP or GIF file") from None
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise ValueError(f"it has more than {most_pixels} pixels") from None
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey.
        levels = np.asarray(picture)
        shown = np.where(levels == picture.info.get("transparency"), np.uint8(255), (levels >> 8).astype(np.uint8))
        picture = Image.fromarray(shown)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def tiles_of(
    processor: Any, picture: Image.Image, options: dict[str, Any]
) -> tuple[list[int], list[NDArray[np.uint8]]]:
    """The rows and columns that it was cut into, if any, and each tile as [3, height, width]."""
    result = processor([picture], do_rescale=False, do_normalize=False, **options)
    values = result["pixel_values"]
    if "image_grid_thw" in result:  # It has cut the picture into patches already.
        (_, rows, columns), merge, size = result["image_grid_thw"][0], processor.merge_size, processor.patch_size
        patches = np.asarray(values, np.uint8).reshape(rows // merge, columns // merge, merge, merge, 3, size, size)
        return [0, 0], [patches.transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * size, columns * size)]
    if "rows" in result:
        return [int(result[key][0][0]) for key in ("rows", "cols")], [np.asarray(one, np.uint8) for one in values[0]]
    return [0, 0], [np.asarray(values[0], np.uint8)]


def serve(connection: Connection, preparation: dict[str, Any], token_pixels: int, most_pixels: int) -> None:
    sys.modules["torch"] = sys.modules["torchvision"] = None  # type: ignore[assignment]
    module, _, name = preparation["processor"].rpartition(".")
    processor = getattr(importlib.import_module(f"transformers.models.{module}"), name)(**preparation["settings"])
    while True:
        low_detail, data = json.loads(connection.recv_bytes()), connection.recv_bytes()
        try:
            picture = open_picture(data, most_pixels)
            if low_detail:
                picture.thumbnail((LOW_DETAIL_SIDE, LOW_DETAIL_SIDE))
            grid, tiles = tiles_of(
                processor, picture, preparation["options"] | (preparation["low_detail"] if low_detail else {})
            )
        except Exception as error:  # noqa: BLE001  Pillow's decoders raise all kinds for a damaged file.
            connection.send_bytes(json.dumps({"fault": str(error)[:200] or type(error).__name__}).encode())
            continue
        shapes = [[side // token_pixels for side in tile.shape[1:]] for tile in tiles]
        connection.send_bytes(json.dumps({"grid": grid, "shapes": shapes}).encode())
        for tile, (rows, columns) in zip(tiles, shapes, strict=True):
            connection.send_bytes(tile[:, : rows * token_pixels, : columns * token_pixels].tobytes())
        del data, picture, tiles


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # The server has gone.
        serve(Connection(sys.stdin.fileno()), *json.loads(sys.argv[1]))

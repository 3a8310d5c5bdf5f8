"""Turns files into pixels, in child processes that start with the first image, and remembers the latest."""

import asyncio
import hashlib
import json
import os
import struct
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

import msgspec

from ledgerserve.architectures.vision.spec import VisionSpec
from ledgerserve.frontend import limits
from ledgerserve.frontend.images.marks import ImageSource
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.inputs import Image

_REMEMBERED_BYTES = 128 * 2**20  # A conversation sends all its images again with each turn.
_DECODERS = min(max((os.cpu_count() or 1) // 4, 1), 4)


class Picture(NamedTuple):
    grid: tuple[int, int]  # The rows and columns of its tiles. With 0 and 0, it is only shown whole.
    tiles: list[Image]  # All at position 0.

    @property
    def size(self) -> int:
        return sum(len(tile.pixels) for tile in self.tiles)


class _Reply(msgspec.Struct):
    fault: str = ""
    grid: tuple[int, int] = (0, 0)
    shapes: list[tuple[int, int]] = []


class _Child:
    """Runs decode.py."""

    def __init__(self, spec: VisionSpec) -> None:
        self._connection, theirs = Pipe()
        given = msgspec.json.encode([spec.preparation, spec.token_pixels, limits.MAX_IMAGE_PIXELS]).decode()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("decode.py")), given],
                stdin=theirs.fileno(),
                env=os.environ | {"TRANSFORMERS_VERBOSITY": "error"},  # It would miss torch.
                start_new_session=True,
            )
        self.end = weakref.finalize(self, _end, self.process)

    def ask(self, data: bytes, low_detail: bool) -> tuple[_Reply, list[bytes]]:
        """Raises EOFError or OSError if the child ends, or is ended for taking too long."""
        alarm = threading.Timer(limits.MAX_IMAGE_DECODE_S, self.process.kill)
        alarm.start()
        try:
            self._connection.send_bytes(json.dumps(low_detail).encode())
            self._connection.send_bytes(data)
            reply = msgspec.json.decode(self._connection.recv_bytes(), type=_Reply)
            return reply, [self._connection.recv_bytes() for _ in reply.shapes]
        finally:
            alarm.cancel()


def _end(process: "subprocess.Popen[bytes]") -> int:
    process.kill()
    return process.wait()


class Pictures:
    def __init__(self, spec: VisionSpec) -> None:
        self._spec, self._children = spec, threading.local()
        self._threads = ThreadPoolExecutor(_DECODERS, thread_name_prefix="images")
        self._remembered: OrderedDict[tuple[bytes, bool], Picture] = OrderedDict()
        self._remembered_bytes = 0

    def close(self) -> None:
        """Each child ends with its thread."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def decode(self, data: bytes, source: ImageSource) -> Picture:
        key = (await asyncio.to_thread(hashlib.sha256, data)).digest(), source.low_detail
        if (picture := self._remembered.get(key)) is None:
            try:
                async with asyncio.timeout(2 * limits.MAX_IMAGE_DECODE_S):
                    picture = await asyncio.get_running_loop().run_in_executor(
                        self._threads, self._decode, data, source
                    )
            except TimeoutError:
                raise UnavailableError("The server is busy with other images. Try again shortly.") from None
        self._remembered_bytes += 0 if key in self._remembered else picture.size
        self._remembered[key] = picture
        self._remembered.move_to_end(key)
        while self._remembered_bytes > _REMEMBERED_BYTES:
            self._remembered_bytes -= self._remembered.popitem(last=False)[1].size
        return picture

    def _decode(self, data: bytes, source: ImageSource) -> Picture:
        child: _Child | None = getattr(self._children, "own", None)
        if child is None or child.process.poll() is not None:
            child = self._children.own = _Child(self._spec)
        try:
            reply, pixels = child.ask(data, source.low_detail)
        except (EOFError, OSError):
            raise UnavailableError(
                f"The decoder of images ended with the status {child.end()} while it read `{source.param}`. It has "
                f"{limits.MAX_IMAGE_DECODE_S} s for one. Try again, or send a smaller file."
            ) from None
        if reply.fault:
            message = f"`{source.param}` cannot be used as an image: {reply.fault.rstrip('.')}."
            remedy = f"Save it again as PNG or JPEG, with at most {limits.MAX_IMAGE_PIXELS // 10**6} megapixels."
            raise RequestError(f"{message} {remedy}", source.param)
        preparation = self._spec.preparation
        whole = hashlib.sha256(msgspec.json.encode([preparation.scale, preparation.shift, reply.shapes]))
        for tile in pixels:
            whole.update(tile)
        digests = (hashlib.sha256(whole.digest() + struct.pack("<I", at)).digest() for at in range(len(pixels)))
        tiles = zip(reply.shapes, digests, pixels, strict=True)
        return Picture(reply.grid, [Image(0, *shape, digest, own) for shape, digest, own in tiles])

"""Turns a body that is compressed, or in another charset, into plain UTF-8."""

import codecs
import zlib
from collections.abc import Callable, Iterator
from email.message import Message
from functools import partial

from starlette.datastructures import Headers

from ledgerserve.frontend.json_shape import blocks
from ledgerserve.protocol.errors import RequestError

# Gives a body anew in small pieces, so that each can be counted before the next is made.
Recoding = Callable[[bytes], Iterator[bytes]]

_CHARSETS = ("iso-8859-1", "latin1", "windows-1252", "utf-16", "utf-16le", "utf-16be")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_PIECE_BYTES = 2**18


def recodings(headers: Headers) -> list[Recoding]:
    """To be applied in order. Labels are often wrong, so each leaves alone what is plain already."""
    coding, charset, steps = headers.get("content-encoding", "").lower(), _charset(headers), list[Recoding]()
    if coding not in ("", "identity"):
        steps.append(partial(_decompress, coding))
    if charset in _CHARSETS:
        steps.append(partial(_transcode, charset))
    return steps


def _decompress(coding: str, body: bytes) -> Iterator[bytes]:
    if body[:_PIECE_BYTES].removeprefix(codecs.BOM_UTF8).lstrip()[:1] in (b"{", b""):
        yield from blocks(body)
        return
    if coding not in ("gzip", "x-gzip", "deflate"):
        message = f"The Content-Encoding {coding[:40]} is not supported. Send gzip, deflate or a plain body."
        raise RequestError(message, status=415)
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        for block in blocks(body):
            yield stream.decompress(block, _PIECE_BYTES)
            while not stream.eof and (piece := stream.decompress(stream.unconsumed_tail, _PIECE_BYTES)):
                yield piece
            if stream.unused_data:
                break
    except zlib.error as error:
        raise RequestError(f"The body is not valid {coding}: {error}. Check its Content-Encoding.") from error
    if not stream.eof or stream.unused_data:
        raise RequestError(f"The {coding} body is cut short, or more follows its end. Send one whole stream.")


def _transcode(charset: str, body: bytes) -> Iterator[bytes]:
    if _is_utf8_text(body):
        yield from blocks(body)
        return
    if charset == "utf-16" and not body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        charset = "utf-16le"  # As `bytes.decode` takes it. In pieces, Python would demand the mark.
    try:
        yield from (text.encode() for text in codecs.iterdecode(blocks(body), charset))
    except UnicodeError as error:
        raise RequestError(f"The body is not in {charset}, as its Content-Type says. Send UTF-8.") from error


def _charset(headers: Headers) -> str:
    if ";" not in (content_type := headers.get("content-type", "")):
        return ""
    parsed = Message()
    parsed["content-type"] = content_type[:200]
    return parsed.get_content_charset("")


def _is_utf8_text(body: bytes) -> bool:
    try:
        return all("\0" not in text for text in codecs.iterdecode(blocks(body), "utf-8"))
    except UnicodeDecodeError:
        return False

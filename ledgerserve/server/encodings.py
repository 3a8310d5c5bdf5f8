"""Turns a body that is compressed, or in another charset, into plain UTF-8."""

import codecs
import zlib
from email.message import Message

from starlette.datastructures import Headers

from ledgerserve.frontend.limits import MAX_BODY_BYTES
from ledgerserve.protocol.errors import RequestError

_CHARSETS = ("iso-8859-1", "latin1", "windows-1252", "utf-16", "utf-16le", "utf-16be")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def is_encoded(headers: Headers) -> bool:
    return "content-encoding" in headers or _charset(headers) in _CHARSETS


def plain_body(headers: Headers, body: bytes) -> bytes:
    """Labels are often wrong, so what is plain already stays. A result over the limit may be cut, but is still over."""
    coding = headers.get("content-encoding", "").lower()
    if coding not in ("", "identity") and body.removeprefix(codecs.BOM_UTF8).lstrip()[:1] not in (b"{", b""):
        body = _decompress(body, coding)
    if len(body) > MAX_BODY_BYTES:
        return body
    if (charset := _charset(headers)) in _CHARSETS and not _is_utf8_text(body):
        try:
            body = body.decode(charset).encode()
        except UnicodeError as error:
            raise RequestError(f"The body is not in {charset}, as its Content-Type says. Send UTF-8.") from error
    return body


def _decompress(body: bytes, coding: str) -> bytes:
    if coding not in ("gzip", "x-gzip", "deflate"):
        message = f"The Content-Encoding {coding[:40]} is not supported. Send gzip, deflate or a plain body."
        raise RequestError(message, status=415)
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = stream.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise RequestError(f"The body is not valid {coding}: {error}. Check its Content-Encoding.") from error
    if len(plain) <= MAX_BODY_BYTES and (not stream.eof or stream.unused_data):
        raise RequestError(f"The {coding} body is cut short, or more follows its end. Send one whole stream.")
    return plain


def _charset(headers: Headers) -> str:
    if ";" not in (content_type := headers.get("content-type", "")):
        return ""
    parsed = Message()
    parsed["content-type"] = content_type[:200]
    return parsed.get_content_charset("")


def _is_utf8_text(body: bytes) -> bool:
    try:
        return "\0" not in body.decode()
    except UnicodeDecodeError:
        return False

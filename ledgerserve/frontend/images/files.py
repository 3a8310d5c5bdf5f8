"""An image's file, from the request itself or from a host that --allowed-media-domains lists."""

import asyncio
import binascii
import ipaddress
import socket
import string
from urllib.parse import quote, unquote_to_bytes

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from ledgerserve.config.hosts import media_hosts, plain_host
from ledgerserve.config.settings import Config
from ledgerserve.frontend import limits
from ledgerserve.frontend.images.marks import ImageSource
from ledgerserve.frontend.quota import current_account
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.version import VERSION

_BARE_BASE64 = "iVBOR", "/9j/", "UklGR", "R0lGOD"  # How PNG, JPEG, WebP and GIF files begin.
_REDIRECTS = 301, 302, 303, 307, 308
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SEND_DATA = "Send the image as a data URL, as in data:image/png;base64,..."


async def read_file(source: ImageSource, config: Config) -> bytes:
    head = source.url[:8].lower()
    if head.startswith("data:") or source.url.startswith(_BARE_BASE64):
        return await asyncio.to_thread(_inline, source)
    if not head.startswith(("http://", "https://")):
        message = f"`{source.param}` is neither a data URL nor an HTTP one, and local files are never read."
        raise RequestError(f"{message} {_SEND_DATA}", source.param)
    try:
        async with asyncio.timeout(limits.MAX_IMAGE_FETCH_S):
            return await _fetch(source, config)
    except TimeoutError:
        raise _unfetched(source, f"it did not come within {limits.MAX_IMAGE_FETCH_S} s") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise _unfetched(source, str(error)[:200] or type(error).__name__) from None


def _inline(source: ImageSource) -> bytes:
    head, _, data = (";base64", "", source.url) if source.url.startswith(_BARE_BASE64) else source.url.partition(",")
    raw = unquote_to_bytes(data) if "%" in data else data.encode()
    if not head.lower().endswith(";base64"):
        return raw
    raw = raw.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(raw + b"=" * (-len(raw) % 4), strict_mode=True)
    except binascii.Error as error:
        raise RequestError(
            f"`{source.param}` is not valid base64: {error}. Encode the file again.", source.param
        ) from None


class _Resolver(aiohttp.ThreadedResolver):
    """A listed name may lead into the private network, but not to a cloud's metadata."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        for address in (ipaddress.ip_address(one["host"]) for one in found):
            if (getattr(address, "ipv4_mapped", None) or address).is_link_local:
                raise ValueError(f"{host} has a link-local address")
        return found


async def _fetch(source: ImageSource, config: Config) -> bytes:
    url, allowed = _as_written(source.url), media_hosts(config.allowed_media_domains)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(resolver=_Resolver()),
        headers={"Accept-Encoding": "identity", "User-Agent": f"ledgerserve/{VERSION}"},
        auto_decompress=False,
    ) as session:
        for hop in range(limits.MAX_IMAGE_REDIRECTS + 1):
            if url.scheme not in ("http", "https") or plain_host(url.raw_host or "") not in allowed:
                place = f"{url.scheme[:20]}://{(url.raw_host or '')[:200]}"
                raise RequestError(
                    f"`{source.param}` {'redirects to' if hop else 'is at'} {place}, which the server's "
                    f"--allowed-media-domains does not list. {_SEND_DATA}",
                    source.param,
                )
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await _body(source, response, config.media_url_max_file_size_mb)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise _unfetched(source, f"its host answered with the status {response.status}")
                url = url.join(_as_written(response.headers["Location"]))
    raise _unfetched(source, f"it is redirected more than {limits.MAX_IMAGE_REDIRECTS} times")


def _as_written(url: str) -> URL:
    """By itself, yarl would undo escapes such as %2F, which a signed URL's signature covers."""
    return URL(quote(url, safe=string.punctuation), encoded=True) if url.isascii() else URL(url)


async def _body(source: ImageSource, response: aiohttp.ClientResponse, most_mib: int) -> bytes:
    share, data = current_account().images, bytearray()
    try:
        while max(response.content_length or 0, len(data)) <= most_mib << 20:
            if not (chunk := await response.content.readany()):
                return bytes(data)
            share.reserve(len(chunk))
            data += chunk
    finally:
        share.add(-len(data))
    raise _unfetched(source, f"it is larger than --media-url-max-file-size-mb {most_mib}")


def _unfetched(source: ImageSource, why: str) -> RequestError:
    return RequestError(f"`{source.param}` cannot be fetched: {why}. {_SEND_DATA}", source.param)

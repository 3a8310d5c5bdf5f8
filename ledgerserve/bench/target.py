"""The untimed calls to the server: waiting for it, asking what it serves, emptying its cache, and profiling it."""

import asyncio
from time import monotonic
from typing import Any

import aiohttp
import msgspec

from ledgerserve.bench.dialects import error_message
from ledgerserve.protocol.errors import ConfigError

_TIMEOUT_S, _PROFILE_TIMEOUT_S = 10, 600


class Target:
    def __init__(self, session: aiohttp.ClientSession, base_url: str) -> None:
        self._session, self.base_url = session, base_url

    async def models(self, wait_s: float) -> list[dict[str, Any]]:
        """What /v1/models lists, once the server is up. Empty if it has no such route."""
        deadline = monotonic() + wait_s
        while True:
            status, body = await self._call("GET", "/v1/models")
            if status in (401, 403):
                remedy = "Put its key in OPENAI_API_KEY or, with a sglang back end, in LEDGERSERVE_API_KEY."
                raise ConfigError(f"{self.base_url} answered HTTP {status}. {remedy}")
            if status is not None and status < 500:
                listed = _json_object(body).get("data") if status == 200 else None
                return [m for m in listed if isinstance(m, dict) and "id" in m] if isinstance(listed, list) else []
            if monotonic() >= deadline:
                raise ConfigError(
                    f"No server was ready at {self.base_url} within {wait_s:g} s ({_describe(status, body)}). "
                    "Start one, correct --base-url or --port, or raise --ready-check-timeout-sec."
                )
            await asyncio.sleep(0.25)

    async def info(self, name: str) -> dict[str, Any]:
        """`server_info` or `model_info`. Empty for a server that is not of SGLang's kind."""
        for route in (f"/{name}", f"/get_{name}"):
            status, body = await self._call("GET", route)
            if status == 200:
                return _json_object(body)
        return {}

    async def flush_cache(self, route: str, wait_s: float, headers: dict[str, str]) -> None:
        status, body = await self._call("POST", f"{route}?timeout={wait_s:g}", wait_s + _TIMEOUT_S, headers)
        if status != 200:
            raise ConfigError(f"POST {route} failed ({_describe(status, body)}). Leave out --flush-cache.")

    def at(self, base_url: str) -> "Target":
        return Target(self._session, base_url.rstrip("/"))

    async def profile(self, route: str, fields: dict[str, Any], headers: dict[str, str]) -> str:
        """Gives the server's answer."""
        status, body = await self._call("POST", route, _PROFILE_TIMEOUT_S, headers, fields)
        if status != 200:
            raise ConfigError(f"POST {self.base_url}{route} failed ({_describe(status, body)}). Leave out --profile.")
        return error_message(body)

    async def _call(
        self,
        method: str,
        route: str,
        timeout_s: float = _TIMEOUT_S,
        headers: dict[str, str] | None = None,
        fields: object = None,
    ) -> tuple[int | None, bytes]:
        """The status and body; or None and the reason why no reply came."""
        timeout = aiohttp.ClientTimeout(total=timeout_s)
        try:
            async with self._session.request(
                method, self.base_url + route, timeout=timeout, headers=headers, json=fields
            ) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            return None, (str(error) or "no answer").encode(errors="replace")


def _describe(status: int | None, body: bytes) -> str:
    return f"HTTP {status}: {error_message(body)}" if status else error_message(body)


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except ValueError:
        return {}

"""`ledgerserve chat`: a conversation in the terminal, with a model loaded here or on a running server."""

import asyncio
import contextlib
import dataclasses
import importlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import aiohttp

from ledgerserve.commands.flags import Parser, add_model, add_settings, config_from_flags
from ledgerserve.config.secrets import read_secret
from ledgerserve.config.settings import API, OPERATIONS, Config, flag_of
from ledgerserve.protocol.errors import ConfigError, LedgerserveError, UnavailableError

DEFAULT_URL = f"http://{Config.host}:{Config.port}"
_SETTINGS = [f.name for f in dataclasses.fields(Config) if f.metadata["group"] not in (API, OPERATIONS)]
_SETTINGS += ["api_key", "api_key_file", "chat_template", "default_chat_template_kwargs", "reasoning_parser"]
# A model can write anything, and a terminal would obey its escape codes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CHOOSE = "Give one of them. To choose among a server's models, use --served-model-name."
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=10, sock_read=600)


def main(argv: list[str], prog: str) -> int:
    parser = Parser(prog, "Talk to a model in the terminal.", usage="%(prog)s [MODEL | --url URL] [flags]")
    add_model(parser)
    about_url = "a running server, in place of MODEL; --served-model-name picks one of its models"
    parser.add_argument("--url", help=f"{about_url} (default: {DEFAULT_URL})")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest answer (default: what fits)")
    add_settings(parser, _SETTINGS)
    given = parser.parse(argv)
    with _server(given) as (url, key):
        _converse(url, key, given)
    return 0


@contextlib.contextmanager
def _server(given: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Its URL and its key."""
    if not (given["model"] or given["config"] or "model_path" in given):
        for name in given.keys() & set(_SETTINGS) - {"api_key", "api_key_file", "served_model_name"}:
            raise ConfigError(
                f"{flag_of(name)} cannot change a server that is already running. Name a MODEL, or drop it."
            )
        url = given["url"] or DEFAULT_URL
        yield (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"), read_secret("api_key", given)
        return
    if given["url"]:
        raise ConfigError("MODEL loads a model here, and --url names a running server. " + _CHOOSE)
    config = dataclasses.replace(config_from_flags(given), host="127.0.0.1", port=0, api_key=None, ssl_certfile=None)
    from ledgerserve.runtime.background import Background
    from ledgerserve.runtime.http import listening

    with contextlib.closing(Background(lambda: listening(config))) as background:
        yield background.value.url, None


def _converse(url: str, key: str | None, given: dict[str, Any]) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` line editing and a history.
        print("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D leaves.")
    opening = [{"role": "system", "content": given["system"]}] if given["system"] else []
    messages = list(opening)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    body = {"stream": True, "temperature": given["temperature"], "max_tokens": given["max_tokens"]}
    body["model"] = given.get("served_model_name")
    for line in _lines(interactive):
        if line == "/clear":
            messages = list(opening)
            continue
        asked, pieces = [*messages, {"role": "user", "content": line}], list[str]()
        try:
            with contextlib.suppress(KeyboardInterrupt) if interactive else contextlib.nullcontext():
                asyncio.run(_answer(url, headers, body | {"messages": asked}, pieces))
        except LedgerserveError as error:
            if not interactive:
                raise
            print(f"error: {error}", file=sys.stderr)
        else:
            messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
            print(flush=True)


def _lines(interactive: bool) -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").removeprefix("\ufeff").strip():
                yield line


async def _answer(url: str, headers: dict[str, str], body: dict[str, Any], pieces: list[str]) -> None:
    """Prints the answer as it comes. `pieces` keeps what came, even if this is interrupted."""
    try:
        async with (
            aiohttp.ClientSession(headers=headers, timeout=_TIMEOUT) as session,
            session.post(f"{url}/v1/chat/completions", json=body) as reply,
        ):
            if reply.status != 200:
                raise _refusal(await reply.text())
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    pieces.append(_show(line[6:].decode()))
    except (aiohttp.ClientError, TimeoutError) as error:
        remedy = "Check --url, start a server with `ledgerserve serve MODEL`, or name a MODEL here."
        raise UnavailableError(f"No answer from {url}: {error}. {remedy}") from error


def _show(data: str) -> str:
    chunk = json.loads(data)
    if "error" in chunk:
        raise _refusal(data)
    delta = chunk["choices"][0]["delta"] if chunk["choices"] else {}
    content: str = delta.get("content") or ""
    if reasoning := delta.get("reasoning_content"):
        print(_CONTROL.sub("", reasoning), end="", file=sys.stderr, flush=True)
    print(_CONTROL.sub("", content), end="", flush=True)
    return content


def _refusal(text: str) -> LedgerserveError:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        text = str(json.loads(text)["error"]["message"])
    return LedgerserveError(_CONTROL.sub("", text[:1000]))

"""`ledgerserve chat`: a conversation in the terminal, with a model loaded here or on a running server."""

import asyncio
import contextlib
import dataclasses
import importlib
import os
import sys
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from ledgerserve.commands.chat_client import Answer, ChatClient
from ledgerserve.commands.flags import Parser, add_model, add_settings, config_from_flags
from ledgerserve.config.secrets import read_secret
from ledgerserve.config.settings import API, OPERATIONS, Config, flag_of
from ledgerserve.protocol.errors import ConfigError, LedgerserveError

DEFAULT_URL = f"http://{Config.host}:{Config.port}"
_SETTINGS = [f.name for f in dataclasses.fields(Config) if f.metadata["group"] not in (API, OPERATIONS)]
_SETTINGS += ["api_key", "api_key_file", "chat_template", "default_chat_template_kwargs", "reasoning_parser"]
_CHOOSE = "Give one of them. To choose among a server's models, use --served-model-name."
_QUOTES = '"""'
_HELP = f"""\
  {_QUOTES}      Begins a message of several lines, and ends it
  /clear   Forgets the conversation
  /help    Shows this
  /bye     Leaves, as Ctrl-D does
  Ctrl-C   Stops an answer"""


def main(argv: list[str], prog: str) -> int:
    parser = Parser(prog, "Talk to a model in the terminal.", usage="%(prog)s [MODEL | --url URL] [PROMPT] [flags]")
    parser.intermixed = True
    about_url = "a running server, in place of MODEL; --served-model-name picks one of its models"
    parser.add_argument("--url", help=f"{about_url} (default: {DEFAULT_URL})")
    parser.add_argument("-p", "--prompt", metavar="TEXT", help="the same as PROMPT")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest answer (default: what fits)")
    add_model(parser)
    parser.add_argument("words", nargs="*", metavar="PROMPT", help="answer this and any piped text, then leave")
    add_settings(parser, _SETTINGS)
    given = parser.parse(argv)
    prompt = _take_prompt(given)
    with _server(given) as (url, key):
        sampling = {"temperature": given["temperature"], "max_tokens": given["max_tokens"]}
        client = ChatClient(url, key, sampling | {"model": given.get("served_model_name")})
        _converse(client, given["system"], prompt)
    return 0


def _take_prompt(given: dict[str, Any]) -> str | None:
    """The first word is no MODEL if the model is named in another way, or if it reads as a sentence."""
    words, first = given["words"], given["model"]
    is_named = given["url"] or (given.get("model_path", first) != first)
    if first is not None and given["prompt"] is None and (is_named or (" " in first and not os.path.exists(first))):
        words, given["model"] = [first, *words], None
    if words and given["prompt"] is not None:
        raise ConfigError("PROMPT and --prompt both give the prompt. Give one of them.")
    if not words and given["prompt"] is None:
        return None
    piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    if not (prompt := "\n\n".join(filter(None, (given["prompt"] or " ".join(words), piped.strip("\r\n"))))).strip():
        raise ConfigError("The prompt is empty. Give some text, or leave it out to hold a conversation.")
    return prompt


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


def _converse(client: ChatClient, system: str | None, prompt: str | None) -> None:
    interactive = prompt is None and sys.stdin.isatty()
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    for text in _typed(interactive) if prompt is None else [prompt]:
        if text == "/clear":
            messages = list(opening)
            continue
        asked, answer = [*messages, {"role": "user", "content": text}], Answer()
        try:
            with contextlib.suppress(KeyboardInterrupt) if interactive else contextlib.nullcontext():
                asyncio.run(client.ask(asked, answer))
        except LedgerserveError as error:
            if not interactive:
                raise
            print(f"error: {error}", file=sys.stderr)
        else:
            messages = [*asked, {"role": "assistant", "content": "".join(answer.pieces)}]
            print(flush=True)
            if answer.speed:
                print(answer.speed, file=sys.stderr)


def _typed(interactive: bool) -> Iterator[str]:
    """Messages, and /clear."""
    if interactive:
        with contextlib.suppress(ImportError):  # It gives `input` line editing and a history.
            importlib.import_module("readline").parse_and_bind("set enable-bracketed-paste on")
        print("Type a message, or /help.")
    for text in takewhile(lambda text: text not in ("/bye", "/exit"), _texts(interactive)):
        if text in ("/help", "/?"):
            print(_HELP)
        elif text:
            yield text


def _texts(interactive: bool) -> Iterator[str]:
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while True:
            lines.append(input(("... " if lines else "> ") * interactive).removeprefix("\ufeff").removesuffix("\r"))
            text = "\n".join(lines).strip()
            if not text.startswith(_QUOTES):
                yield text
            elif text[len(_QUOTES) :].endswith(_QUOTES):
                yield text[len(_QUOTES) : -len(_QUOTES)].strip("\n")
            else:
                continue
            lines = []
    yield "\n".join(lines).strip().removeprefix(_QUOTES).strip("\n")

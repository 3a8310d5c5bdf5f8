"""Reads a ShareGPT file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ledgerserve.bench.traces import excerpt, line_error, read_text
from ledgerserve.protocol.errors import ConfigError

_EXAMPLE = 'ShareGPT records look like {"conversations": [{"value": "a question"}, {"value": "its answer"}]}'


def read_sharegpt(path: Path) -> list[tuple[str, str]]:
    """The first two turns of each conversation that has two, from a JSON list or from JSON lines."""
    text = read_text(path)
    pairs = []
    for offset, record in _json_records(path, text):
        turns = _turns(record)
        values = [None] if turns is None else [_turn_text(turn) for turn in turns[:2]]
        texts = [value for value in values if value is not None]
        if len(texts) < len(values):
            problem = f"{excerpt(json.dumps(record, ensure_ascii=False))} is not a conversation"
            remedy = f"{_EXAMPLE}; a trace needs its --dataset-name"
            raise line_error(path, text.count("\n", 0, offset) + 1, problem, remedy)
        if len(texts) == 2:
            pairs.append((texts[0], texts[1]))
    if not pairs:
        raise ConfigError(f"{path} has no conversation of two turns or more. {_EXAMPLE}.")
    return pairs


def _turns(record: object) -> list[Any] | None:
    """Without system prompts, which would pass for the question, and make the question pass for its answer."""
    match record:
        case {"conversations": list(turns)} | {"conversation": list(turns)} | {"messages": list(turns)}:
            return [t for t in turns if not isinstance(t, dict) or t.get("from", t.get("role")) != "system"]
    return None


def _turn_text(turn: object) -> str | None:
    value = turn.get("value", turn.get("content")) if isinstance(turn, dict) else None
    # Scraped chats hold halves of surrogate pairs, which neither a tokenizer nor UTF-8 takes.
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def _json_records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Decodes one record at a time, because an error must name the line at which its record starts."""

    def skip(offset: int, characters: str) -> int:
        while offset < len(text) and text[offset] in characters:
            offset += 1
        return offset

    decoder = json.JSONDecoder()
    offset = skip(0, " \t\n")
    is_list = text.startswith("[", offset)
    offset += is_list
    while (offset := skip(offset, " \t\n,")) < len(text) or is_list:
        if is_list and text.startswith("]", offset):
            offset, is_list = offset + 1, False
            continue
        try:
            record, end = decoder.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            found = excerpt(text[error.pos : error.pos + 40]) if error.pos < len(text) else "the end of the file"
            raise line_error(path, error.lineno, f"{error.msg}, found {found}", _EXAMPLE) from None
        except (RecursionError, ValueError):
            problem = "the record is nested too deeply, or holds too long a number"
            raise line_error(path, text.count("\n", 0, offset) + 1, problem, _EXAMPLE) from None
        yield offset, record
        offset = end

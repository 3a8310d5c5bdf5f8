"""Reads request traces: Mooncake's JSON lines and Azure's CSV. The load generator and the simulator replay them."""

import codecs
import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec

from ledgerserve.protocol.errors import ConfigError

BLOCK_TOKENS = 512
MAX_TOKENS = 2**24

_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE_EXAMPLE = '{"timestamp": 0, "input_length": 600, "output_length": 20, "hash_ids": [0, 1]}'
_Length = Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]


@dataclass(frozen=True, slots=True)
class TraceRequest:
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    # One id per BLOCK_TOKENS of the prompt, the last block partial; equal ids mean equal tokens. Empty if unknown.
    blocks: tuple[int, ...] = ()


class _MooncakeRecord(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    input_length: _Length
    output_length: _Length
    hash_ids: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


def read_trace(path: Path) -> list[TraceRequest]:
    """The requests of either format in order of arrival, the first at time 0."""
    lines = read_text(path).split("\n")
    is_json = next((line for line in map(str.strip, lines) if line), "").startswith(("{", "["))
    requests = sorted(_mooncake(path, lines) if is_json else _azure(path, lines), key=lambda r: r.arrival_s)
    if not requests:
        raise ConfigError(f"{path} holds no requests. Give a trace with at least one.")
    return [replace(request, arrival_s=request.arrival_s - requests[0].arrival_s) for request in requests]


def read_text(path: Path) -> str:
    """A data file's text, whichever byte-order mark and line ends it was saved with."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"byte 0x{error.object[error.start]:02x} is not valid text"
        raise line_error(path, line, problem, "Unpack the file if it is compressed, or save it as UTF-8") from None


def line_error(path: Path, line: int, problem: str, remedy: str) -> ConfigError:
    return ConfigError(f"{path}, line {line}: {problem}. {remedy}.")


def excerpt(text: str) -> str:
    """Enough of a bad value to find it by, with control characters escaped."""
    return repr(text) if len(text) <= 100 else f"{text[:100]!r}..."


def _mooncake(path: Path, lines: list[str]) -> Iterator[TraceRequest]:
    decoder = msgspec.json.Decoder(_MooncakeRecord, strict=False)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = decoder.decode(line)
        except (msgspec.DecodeError, RecursionError) as error:
            remedy = f"A Mooncake trace has one record on each line, like {_MOONCAKE_EXAMPLE}"
            raise line_error(path, number, f"{error}, in {excerpt(line)}", remedy) from None
        blocks = -(-record.input_length // BLOCK_TOKENS)
        if len(record.hash_ids) not in (0, blocks):
            problem = f"input_length {record.input_length} needs {blocks} hash_ids, not {len(record.hash_ids)}"
            raise line_error(path, number, problem, f"Give one id for every {BLOCK_TOKENS} tokens begun, or none")
        yield TraceRequest(record.timestamp / 1000, record.input_length, record.output_length, record.hash_ids)


def _azure(path: Path, lines: list[str]) -> Iterator[TraceRequest]:
    if not any(map(str.strip, lines)):
        return
    header_line, delimiter, header = _find_header(path, lines)
    columns = [header.index(_column_key(name)) for name in _AZURE_COLUMNS]
    origin = None
    for number, line in enumerate(lines[header_line:], header_line + 1):
        try:
            cells = _cells(line, delimiter)
            if not any(cells) or line.startswith("#"):
                continue
            if len(cells) <= max(columns) or any(cells[len(header) :]):
                raise ValueError(f"{excerpt(line)} has {len(cells)} values for {len(header)} columns. Correct the row")
            moment = _moment(cells[columns[0]])
            prompt, output = (_count(_AZURE_COLUMNS[i], cells[columns[i]], delimiter) for i in (1, 2))
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}.") from None
        # Seconds since 1970 in a float would blur the microseconds.
        origin = origin or moment
        yield TraceRequest((moment - origin).total_seconds(), prompt, output)


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and column keys. Spreadsheets put titles above it."""
    wanted = set(map(_column_key, _AZURE_COLUMNS))
    for number, line in enumerate(lines[:100], 1):
        for delimiter in ",;\t|":
            if wanted <= set(header := [_column_key(cell) for cell in line.split(delimiter)]):
                return number, delimiter, header
    number, line = next((number, line) for number, line in enumerate(lines, 1) if line.strip())
    missing = [name for name in _AZURE_COLUMNS if _column_key(name) not in _column_key(line)]
    if len(missing) == 1:
        raise line_error(path, number, f"the header {excerpt(line)} has no {missing[0]}", "Add that column")
    remedy = f"Give a CSV with the columns {', '.join(_AZURE_COLUMNS)}, or JSON lines like {_MOONCAKE_EXAMPLE}"
    raise line_error(path, number, f"{excerpt(line)} starts neither an Azure nor a Mooncake trace", remedy)


def _column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error as error:
        raise ValueError(f"{error}, in {excerpt(line)}. Correct the row") from None


def _moment(cell: str) -> datetime:
    try:
        moment = datetime.fromisoformat(cell.replace("/", "-"))
    except ValueError:
        # Guessing whether 01/02/2024 is in January would silently reorder a trace.
        raise ValueError(f"TIMESTAMP is {excerpt(cell)}. Write it year first, like 2023-11-16 18:15:46.68") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _count(column: str, cell: str, delimiter: str) -> int:
    """Takes 1234, 1234.0 and 1,234; but not 1.234, nor 1,234 where the comma may be a decimal one."""
    grouping = r"[\s',]" if delimiter == "," else r"[\s']"
    match = re.fullmatch(rf"(\d{{1,9}}|\d{{1,3}}(?:{grouping}\d{{3}}){{1,2}})(?:[.,]00?)?", cell)
    if not match or not 1 <= (count := int(re.sub(r"\D", "", match[1]))) <= MAX_TOKENS:
        raise ValueError(f"{column} is {excerpt(cell)}. Write a whole number from 1 to {MAX_TOKENS}, in plain digits")
    return count

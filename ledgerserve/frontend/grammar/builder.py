"""Turns what a request asks of its output into an llguidance grammar that is known to compile."""

import asyncio
import hashlib
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from llguidance import regex_to_lark

from ledgerserve.frontend.body import check_nesting
from ledgerserve.frontend.grammar.gbnf import gbnf_to_lark
from ledgerserve.protocol.errors import RequestError, UnavailableError

MAX_GRAMMAR_BYTES = 2**20
MAX_COMPILE_S = 20
MAX_COMPILE_WAIT_S = 60  # With the time in line.
KNOWN_GRAMMARS = 4096
# Enough for pretty-printing. Unbounded, a model that likes whitespace would never close the value.
JSON_WHITESPACE = r"\x20|\n[\x20\t]{0,16}"
ANY_TEXT = "/(?s:.*)/"

Schema = dict[str, Any]

# A pool of its own, so that slow grammars never hold the threads that tokenize other requests.
_checkers = ThreadPoolExecutor(2, thread_name_prefix="grammar")
# The verdicts on recent grammars by digest, so that a grammar in steady use never waits behind new ones.
_faults: dict[bytes, str] = {}
_faults_lock = threading.Lock()


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json_schema", "regex", "ebnf"]
    source: Schema | str  # A schema may also be JSON text.
    param: str  # The field to blame.

    @classmethod
    def json_object(cls, param: str) -> Self:
        return cls("json_schema", {"type": "object"}, param)


class GrammarBuilder:
    """A Lark grammar being written, one rule a line. Each method returns an expression for use in later rules."""

    def __init__(self, param: str, token_ids: Mapping[str, int] | None = None) -> None:
        """`token_ids` has the markers that are single tokens. `param` is blamed where no narrower field is."""
        self._param, self._token_ids = param, token_ids or {}
        self._lines: list[str] = []
        self._params: list[str] = []
        self._size = 0

    def rule(self, body: str, param: str | None = None) -> str:
        return self._define(f"r{len(self._lines)}", body, param)

    def lexeme(self, body: str, param: str | None = None) -> str:
        return self._define(f"T{len(self._lines)}", body, param)

    def marker(self, marker: str) -> str:
        return f"<[{self._token_ids[marker]}]>" if marker in self._token_ids else literal(marker)

    def text(self, without: Sequence[str]) -> str:
        """Any text that spells none of these markers. Parsers read text, so a spelled marker would count as one."""
        return self.lexeme(f"{ANY_TEXT} & ~({ANY_TEXT} {either([literal(marker) for marker in without])} {ANY_TEXT})")

    def text_then(self, text: str, marker: str) -> str:
        if marker in self._token_ids:
            return f"{text} {self.marker(marker)}"
        # The lexer never backs up, so text alone would swallow the start of the marker.
        return self.lexeme(f"{text} {literal(marker)}")

    def json(self, schema: Schema, param: str) -> str:
        _refuse_unenforced(schema, param)
        # A schema's own options could turn off enforcement, or the bound on whitespace.
        schema = schema | {"x-guidance": {"whitespace_pattern": JSON_WHITESPACE}}
        schema.pop("$schema", None)  # llguidance reads every draft alike, but refuses addresses that it does not know.
        return self.rule(f"%json {json.dumps(schema, separators=(',', ':'))}", param)

    def output(self, format: OutputFormat) -> str:
        source, param = format.source, format.param
        if not isinstance(source, str):
            return self.json(source, param)
        _check_size(len(source), param)
        if format.kind == "json_schema":
            return self.json(_load_schema(source, param), param)
        if format.kind == "regex":
            return self.lexeme(f"/{regex_to_lark(source, 'dw')}/" if source else '""', param)
        root, rules = gbnf_to_lark(source, param)
        for name, body in rules.items():
            self._define(name, body, param)
        return root

    async def compile(self, start: str) -> str:
        """The finished grammar, or a `RequestError` that says what in it cannot be enforced."""
        self._define("start", start, None)
        lark = "\n".join(self._lines)
        if not (fault := await _check(lark.encode())):
            return lark
        param = self._param
        if place := re.match(r"at (\d+)\(\d+\): ", fault):
            param, fault = self._params[min(int(place[1]), len(self._params)) - 1], fault[place.end() :]
        # What follows the reason is an excerpt of our grammar, or the parser's state.
        reason = re.split(r"\n\s*\d+ \||\n<state>", fault)[0][:500].strip()
        reason = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf.", reason)  # That option is not the client's to set.
        raise RequestError(f"`{param}` cannot be enforced. Remove or simplify the part at fault: {reason}", param)

    def _define(self, name: str, body: str, param: str | None) -> str:
        self._lines.append(f"{name}: {body}")
        self._params.append(param or self._param)
        self._size += len(self._lines[-1].encode()) + 1
        _check_size(self._size, self._param)  # As it grows: a small schema can make a grammar of any size.
        return name


async def output_grammar(format: OutputFormat) -> str:
    """The grammar of an output that is `format` and nothing else."""
    grammar = GrammarBuilder(format.param)
    return await grammar.compile(await asyncio.to_thread(grammar.output, format))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def moved(schema: Any, pointer: str) -> Any:
    """`schema` with its references adjusted for a new place, `pointer`, inside another schema."""
    if isinstance(schema, list):
        return [moved(item, pointer) for item in schema]
    if not isinstance(schema, dict):
        return schema
    at_root_only = [key for key in ("$id", "$schema") if isinstance(schema.get(key), str)]
    result = {key: moved(value, pointer) for key, value in schema.items() if key not in at_root_only}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        result["$ref"] = pointer + target[1:]
    return result


def _check_size(size: int, param: str) -> None:
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"`{param}` makes a grammar of more than {MAX_GRAMMAR_BYTES} bytes. Make it smaller.", param)


def _load_schema(text: str, param: str) -> Schema:
    check_nesting(text.encode(), param)
    try:
        return msgspec.json.decode(text, type=Schema)
    except msgspec.DecodeError as error:
        raise RequestError(f"`{param}` must be a JSON Schema object: {error}.", param) from None


def _refuse_unenforced(schema: Schema, param: str) -> None:
    """Refuses what llguidance would accept, and then not hold to."""
    for key, value in _members(schema):
        # It counts a repeated key twice.
        if key == "minProperties" and isinstance(value, int | float) and value > 1:
            raise RequestError(f"`minProperties` above 1 in `{param}` cannot be enforced. Use `required`.", param)
        # It holds numbers as doubles, and would force the nearest one.
        if key in ("const", "enum") and isinstance(value, int) and abs(value) > 2**53:
            raise RequestError(f"`{param}` has {value} under `{key}`, but the limit is 2**53. Use a string.", param)


def _members(document: Any) -> Iterator[tuple[str, Any]]:
    """Every scalar, with the nearest key above it."""
    stack = [("", document)]
    while stack:
        key, value = stack.pop()
        if isinstance(value, dict):
            stack.extend(value.items())
        elif isinstance(value, list):
            stack.extend((key, item) for item in value)
        else:
            yield key, value


async def _check(lark: bytes) -> str:
    """What is wrong with the grammar, or nothing."""
    digest = hashlib.blake2b(lark).digest()
    if (fault := _recall(digest)) is not None:
        return fault
    try:
        async with asyncio.timeout(MAX_COMPILE_WAIT_S):
            return await asyncio.get_running_loop().run_in_executor(_checkers, _learn, digest, lark)
    except TimeoutError:
        raise UnavailableError("Too many new grammars are waiting to be compiled. Try again soon.") from None


def _recall(digest: bytes) -> str | None:
    with _faults_lock:
        if digest in _faults:
            _faults[digest] = _faults.pop(digest)
        return _faults.get(digest)


def _learn(digest: bytes, lark: bytes) -> str:
    if (fault := _recall(digest)) is None:  # Another request with this grammar may have been ahead in the line.
        fault = _find_fault(lark)
        with _faults_lock:
            _faults[digest] = fault
            if len(_faults) > KNOWN_GRAMMARS:
                del _faults[next(iter(_faults))]
    return fault


def _find_fault(lark: bytes) -> str:
    """Compiles in a child process: llguidance recurses without limit, and cannot be interrupted."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("check.py")), str(MAX_COMPILE_S)]
    try:
        child = subprocess.run(command, input=lark, capture_output=True, timeout=MAX_COMPILE_S)
    except subprocess.TimeoutExpired:
        # Raised, so that it is not remembered: the machine may only have been busy.
        raise RequestError(f"The grammar did not compile within {MAX_COMPILE_S} s. Make it smaller.") from None
    if child.returncode < 0:
        return "it is nested too deeply, or too large, to compile."
    if child.returncode:
        raise RuntimeError(f"The grammar checker failed: {child.stderr.decode(errors='replace')}")
    return child.stdout.decode()

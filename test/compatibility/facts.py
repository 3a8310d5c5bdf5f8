"""A fact is one line of text. A record holds those of a release, and a later version must still offer them all."""

import json
from pathlib import Path

RECORDS = Path(__file__).with_name("records")
# Programs branch on the values of these keys.
_TAGS = {"type", "object", "role", "status", "finish_reason", "stop_reason", "reason", "code", "param", "owned_by"}
_TAGS |= {"medium", "publisher", "storage_backend", "success"}
_NULL_ON_SOME_MACHINES = {"resident_bytes", "released_bytes"}
_KINDS = {bool: "a boolean", int: "a number", float: "a number", str: "a string", list: "a list", dict: "an object"}


def literal(value):
    """30.0 and 30 are one default."""
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)


def shape(path, value, key=None, *, typed=True):
    """The keys of a JSON value, with their types. A list's items are told apart by their `type`."""
    yield path
    if typed and value is not None and key not in _NULL_ON_SOME_MACHINES:
        yield f"{path} is {literal(value) if key in _TAGS and not isinstance(value, dict) else _KINDS[type(value)]}"
    if isinstance(value, list):
        for item in value:
            tag = item.get("type", "") if isinstance(item, dict) else ""
            yield from shape(f"{path}[{tag}]", item, key, typed=typed)
    elif isinstance(value, dict):
        keyed_by_tokens = key == "top_logprobs" and "logprob" not in value
        for name, item in value.items():
            name = "*" if keyed_by_tokens else name
            yield from shape(f"{path}.{name}", item, name, typed=typed)


def broken(recorded, offered):
    """What went. `X requires Y` runs the other way: it may go, but nothing that was recorded may gain one."""
    gone = [f"gone: {fact}" for fact in recorded - offered if " requires " not in fact]
    demands = [fact for fact in offered - recorded if " requires " in fact]
    return sorted(gone + [f"new: {fact}" for fact in demands if fact.partition(" requires ")[0] in recorded])


def read(path):
    return set(path.read_text(encoding="utf-8").splitlines())


def write(path, facts):
    """Never over an earlier record. `X is Y` implies `X`, which is left out."""
    implied = {fact.partition(" is ")[0] for fact in facts if " is " in fact}
    with path.open("x", encoding="utf-8") as record:
        record.writelines(f"{fact}\n" for fact in sorted(facts - implied))

"""Small random changes to valid input, so that most of it still reaches the code behind the first check."""

import copy
import json
import re

NUMBERS = [0, 1, -1, 2, 3, 20, 128, 255, 2**16, 2**31 - 1, 2**31, 2**32, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1]
NUMBERS += [0.0, -0.0, 0.5, 2.0, -2.0, 5e-324, 1e-40, 1e-7, 1e39, 1e308, -1e308]
HUGE = [2**64, -(2**64), 10**400]  # JSON has them, and msgpack does not.
WORDS = [*"\0\t\n\r \"'\\/#$%()*+,-.:<>?[]^{|}~\x7f\x85²é٣İ\u2028\ufeff\uffff😀", "", "\r\n", "{{", "%s", "../"]
WORDS += [r"\ud800", r"\udc00\ud800", r"\u0000", r"\U00110000", r"\x", r"\N{x}", "NaN", "-Infinity", "1e999", "null"]
WORDS += ["9" * 20, "9" * 5000, "{99999}", "{0}", "{2,1}"]
_PIECE = re.compile(r"\w+|\s+|.", re.DOTALL)


def text(rng, valid, words=()):
    """`words` are those that mean something to the parser."""
    pieces = _PIECE.findall(valid)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 4])):
        at = rng.randint(0, len(pieces))
        end, other = at + rng.choice([1, 1, 2, 8]), rng.randint(0, len(pieces))
        match rng.randrange(12):
            case 0:
                del pieces[at:]
            case 1 | 2:
                del pieces[at:end]
            case 3:
                pieces[at:end] = ["".join(pieces[at:end])[:40] * rng.choice([2, 3, 30, 1200])]
            case 4:
                pieces[at:at] = pieces[other : other + rng.randint(1, 20)]
            case 5:
                (left, right), depth = rng.choice(["()", "[]", "{}", ('{"a":', "}")]), rng.choice([1, 1, 70, 1200])
                pieces[at:end] = [left * depth, *pieces[at:end], right * depth]
            case _:
                pieces[at : rng.choice([at, at + 1])] = [rng.choice(rng.choice([WORDS, words or WORDS]))]
    return "".join(pieces)


def binary(rng, valid, words=()):
    data = bytearray(valid)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randint(0, len(data))
        end = at + rng.choice([0, 1, 1, 4, 8])
        noise = rng.choice([rng.randbytes(end - at), b"\xff" * (end - at), bytes(end - at), b"", *words])
        data[at : len(data) if rng.random() < 0.1 else end] = noise
    return bytes(data)


def value(rng, valid, donors=(), words=(), numbers=NUMBERS + HUGE):
    """For JSON data. `donors` are (key, value) pairs to put into its objects."""
    root = [copy.deepcopy(valid)]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        holder, key = rng.choice(places)
        old, kind = holder[key], rng.randrange(12)
        if kind == 0 and holder is not root:
            del holder[key]
        elif kind == 1:
            holder[key] = rng.choice([None, True, False, [], {}, [old], [[]], rng.choice(numbers), rng.choice(WORDS)])
        elif kind == 2:
            holder[key] = copy.deepcopy(_at(*rng.choice(places)))
        elif kind == 3 and rng.random() < 0.3:
            name = key if isinstance(key, str) else None
            for _ in range(rng.choice([2, 20, 55])):
                holder[key] = {name: holder[key]} if name else [holder[key]]
        elif kind < 7 and donors and (objects := [one for place in places if isinstance(one := _at(*place), dict)]):
            rng.choice([objects[0], rng.choice(objects)]).update([copy.deepcopy(rng.choice(donors))])
        else:
            holder[key] = _alike(rng, old, words, numbers)
    return root[0]


def json_bytes(rng, data):
    """Mostly `data` as it is. Otherwise cut, garbled, or with what JSON forbids in place of one value."""
    written = json.dumps(data, ensure_ascii=rng.random() < 0.5).encode()
    if (kind := rng.randrange(16)) == 0:
        return binary(rng, written, [b"\xed\xa0\x80", b"\xef\xbb\xbf", b"\\ud800"])
    if kind == 1 and (found := list(re.finditer(rb'(?<=: )(?:"[^"\\]*"|[\w.+-]+)', written))):
        depth, (start, end) = rng.choice([60, 130, 2000, 100_000]), rng.choice(found).span()
        odd = [b'"\\ud800"', b'{"\\udc00": 1}', b"NaN", b"-1e999", b"9" * 5000, b"[" * depth + b"]" * depth]
        return written[:start] + rng.choice(odd) + written[end:]
    return written


def members(data):
    """Every (key, value) in it, at any depth."""
    return [(key, holder[key]) for holder, key in _places([data]) if isinstance(holder, dict)]


def chunks(rng, whole):
    cuts = sorted(rng.choices(range(len(whole) + 1), k=rng.choice([1, 3, min(len(whole), 300)])))
    return [whole[start:end] for start, end in zip([0, *cuts], [*cuts, len(whole)], strict=True)]


def _alike(rng, old, words, numbers):
    """Of the same type, so that it passes validation."""
    match old:
        case bool():
            return not old
        case int() | float():
            return rng.choice([one for one in numbers if isinstance(one, int | type(old))])
        case str():
            return text(rng, old, words) if rng.random() < 0.8 else rng.choice([*words, ""])
        case bytes():
            return binary(rng, old)
        case list():
            return copy.deepcopy(rng.choices(old, k=rng.choice([0, 1, 2, len(old) + 1, 9]))) if old else old
        case dict() if old:
            renamed = rng.choice(list(old))
            return {text(rng, key, words) if key == renamed else key: item for key, item in old.items()}
    return old


def _at(holder, key):
    return holder[key]


def _places(root):
    holders = [root]
    for holder in holders:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                holders.append(holder[key])

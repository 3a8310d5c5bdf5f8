"""The fuzzer can fail: each fault is written into the real GBNF parser, and the printed seed must replay it."""

import inspect
import re

import pytest
from support.fuzzer import engine
from support.fuzzer.targets import PARSERS

from ledgerserve.frontend.grammar import gbnf

# Each is what must be raised, then the function, its old text and its new text.
FAULTS = {
    "an undeclared error": (KeyError, gbnf.gbnf_to_lark, ".union(*uses.values())", ""),
    "a hang": (engine.Hang, gbnf._split_rules, "line = ", "while token['stray']: pass\n            line = "),
    "a leak": (
        engine.Growth,
        gbnf._split_rules,
        "    return rules",
        "    ESCAPES[object()] = bytes(2**14)\n    return rules",
    ),
    "a peak": (engine.Growth, gbnf._split_rules, "body = None", "body = bytes(len(source) << 20) and None"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fuzzer_finds(monkeypatch, fault):
    finding, function, old, new = FAULTS[fault]
    source, defined = inspect.getsource(function), {}
    assert source.count(old) == 1
    exec(source.replace(old, new), vars(gbnf), defined)
    monkeypatch.setattr(function, "__code__", defined[function.__name__].__code__)
    monkeypatch.setattr(gbnf, "ESCAPES", dict(gbnf.ESCAPES))
    monkeypatch.setattr(engine, "HANG_CPU_S", 0.2 if finding is engine.Hang else engine.HANG_CPU_S)
    with pytest.raises(finding) as caught:
        engine.run(PARSERS["gbnf"], seed=0, examples=60)
    replay = re.search(r"\[(\w+)\]' --fuzz-seed=(\d+) --fuzz-examples=(\d+)", caught.value.__notes__[0])
    with pytest.raises(finding):
        engine.run(PARSERS[replay[1]], int(replay[2]), int(replay[3]))

"""What a request would allocate is measured first, kept once, and bounded in sum."""

import asyncio
import gzip
import json
import random
import time
import tracemalloc
from array import array
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest
import regex
from starlette.datastructures import Headers

from ledgerserve.frontend import limits
from ledgerserve.frontend.backlog import TURN_S, Backlog
from ledgerserve.frontend.body import decode_body
from ledgerserve.frontend.json_shape import measure
from ledgerserve.frontend.quota import Account, Quotas
from ledgerserve.frontend.stop_patterns import BYTES_PER_PART, StopPatterns
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.messages import Abort, Command, SequenceRequest, Submit
from ledgerserve.protocol.packing import unpack
from ledgerserve.protocol.sampling import Sampling, pack_biases
from ledgerserve.scheduler.request import Request
from ledgerserve.server.encodings import recodings
from ledgerserve.server.openai.completions import CompletionRequest
from ledgerserve.server.rows import Rows, json_pieces
from ledgerserve.transport.channel import messages_of

MIB = 2**20
MANY = 200_000


@contextmanager
def allocating_under(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def patterns(*texts):
    return StopPatterns(dict.fromkeys(texts, "stop_regex"))


@pytest.mark.parametrize(
    "texts",
    [
        [f"({'[ab]' * 250}){{10000}}"],
        ["(?:" * 100 + "a" + ")+" * 100],
        ["(?:" * 13 + "ab" + "){2}+" * 13],
        ["(?:[)](?#(" + ")" + "[](]" * 200 + "){9999,}?"],
        [r"(?fi)[\w\d]{9000}"],
        [f"({letter}[ab][cd][ef]){{9000}}" for letter in "abcdefghijklmnop"],
    ],
    ids=["counted", "nested", "nested counts", "false brackets", "case folding", "together"],
)
def test_patterns_that_would_be_large_are_refused_uncompiled(texts):
    with allocating_under(MIB), pytest.raises(RequestError, match=f"more than {limits.MAX_STOP_REGEX_PARTS} parts"):
        patterns(*texts).measure()


@pytest.mark.parametrize(
    "text", ["(ab){999}", "(?:" * 9 + "a" + ")+" * 9, r"(?fi)[\w\d]{9}", r"\X{300}", r"\R{300}", "(a|b|cd){300}"]
)
def test_a_pattern_takes_no_more_than_is_reserved_for_it(text):
    with allocating_under(BYTES_PER_PART * (compiled := patterns(text)).measure()):
        compiled.compile()


def test_ordinary_patterns_are_taken_and_leave_nothing_in_the_library():
    ordinary = [r"(?<=\d)\.(?!\d)", r"\w+ " * 40, r"(?i)(?:\w+\s+){50}end", r"(\((?:[^()]|(?1))*\))", "[ab]{10000}"]
    (compiled := patterns(*ordinary)).measure()
    compiled.compile()
    assert compiled.search(ordinary[0], "1.5 or 2. Then", 0, partial=False) == (8, 9)
    assert not regex._main._locale_sensitive


def test_slow_jobs_keep_their_order_and_let_other_lines_and_the_event_loop_in():
    backlog, done = Backlog(), []

    def job(name):
        time.sleep(TURN_S)
        done.append(name)

    async def run():
        for name in "a1", "a2", "a3", "b1":
            backlog.add(name[0], partial(job, name))
        for _ in range(3):
            done.append("loop")
            await asyncio.sleep(0)

    asyncio.run(run())
    assert done == ["a1", "loop", "a2", "loop", "b1", "loop", "a3"]


def test_json_is_measured_alike_wherever_its_blocks_end():
    rng = random.Random(0)
    for _ in range(20):
        texts = ["".join(rng.choices('\\\\\\"[{,', k=rng.randint(0, 20_000))) for _ in range(20)]
        assert measure(json.dumps([[text] for text in texts]).encode()) == (21 + 19 + 2 * 20, True)


@pytest.mark.parametrize("indent", [None, 1])
def test_many_ids_are_counted_unread_and_then_read_right(indent):
    ids = random.Random(0).choices(range(2**31), k=MANY)
    for prompt in (ids, [ids, [], [5]]):
        data = json.dumps({"ignored": [0.5] * MANY, "prompt": prompt, "n": 2}, indent=indent).encode()
        with allocating_under(2 * MIB):
            body = decode_body(data, CompletionRequest)
        assert (body.n, len(body.prompt)) == (2, len(prompt))
        assert [one if prompt is ids else list(one) for one in body.prompt] == prompt
    assert [len(one) for one in body.prompt] == [MANY, 0, 1]


@pytest.mark.parametrize("last", [-1, 2**31, 0.5, None, 10**100])
def test_a_bad_id_among_many_is_refused(last):
    with pytest.raises(RequestError, match="`prompt` is invalid"):
        list(decode_body(json.dumps({"prompt": [5] * MANY + [last]}).encode(), CompletionRequest).prompt)


@pytest.mark.parametrize("prompt", [[[5] * MANY, 5], [5, [5] * MANY], [5] * MANY + ["a"]])
def test_a_mixed_prompt_is_not_taken_for_ids(prompt):
    assert decode_body(json.dumps({"prompt": prompt}).encode(), CompletionRequest).prompt == prompt


@pytest.mark.parametrize(("field", "item"), [("prompt", b'"ab",'), ("stop", b'"",'), ("custom_params", b"1.5,")])
def test_a_dense_field_is_refused_undecoded(field, item):
    data = b'{"%b": [%b0]}' % (field.encode(), item * limits.MAX_JSON_VALUES)
    with allocating_under(4 * MIB), pytest.raises(RequestError, match=f"values, and most are in `{field}`"):
        decode_body(data, CompletionRequest)


def test_finding_a_bad_value_does_not_name_every_good_one():
    data = b'{"%b":' % (b"k" * 40) * 100 + b"[%bNaN]" % (b"1," * 5000) + b"}" * 100
    with allocating_under(MIB), pytest.raises(RequestError, match=r"k\[5000\]` is nan"):
        decode_body(data, CompletionRequest)


def test_a_compressed_body_comes_out_in_small_pieces():
    [decompress], plain = recodings(Headers({"content-encoding": "gzip"})), bytes(4 * MIB) + random.randbytes(MIB)
    pieces = list(decompress(gzip.compress(plain, 1)))
    assert b"".join(pieces) == plain
    assert max(map(len, pieces)) < MIB


def test_rows_and_arrays_are_written_as_lists_in_small_pieces():
    payload = {"a\0": [Rows(str, range(20)), Rows(str, [])], "b": array("i", range(MANY))}
    pieces = list(json_pieces(payload))
    assert json.loads(b"".join(pieces)) == {"a\0": [list(map(str, range(20))), []], "b": list(range(MANY))}
    assert max(map(len, pieces)) < 2**16


def test_what_choices_share_is_sent_and_queued_once():
    large = Sampling(logit_bias=pack_biases(dict.fromkeys(range(49_000), 1.0)), grammar="g" * 10**5)
    prompts = [array("i", [token]) * 300_000 for token in range(3)]
    commands = [
        Submit(
            8 * at + choice,
            SequenceRequest(tokens=tokens, max_new_tokens=1, sampling=msgspec.structs.replace(large, choice=choice)),
        )
        for at, tokens in enumerate(prompts)
        for choice in range(8)
    ]
    commands[5:5] = [Abort(2), Submit(99, SequenceRequest(tokens=array("i", [1]), max_new_tokens=1))]
    sent = [msgspec.msgpack.encode(message) for message in messages_of(commands)]
    assert len(sent) == 2 and sum(map(len, sent)) < 7 * MIB
    received = [command for data in sent for command in msgspec.msgpack.decode(data, type=list[Command])]
    unpack(command.sequence for command in received if isinstance(command, Submit))
    assert received == commands
    first, second = (Request(submit, 0, 0.0, set()) for submit in received[:2])
    assert first.tokens is second.tokens and first.sampling.logit_bias is second.sampling.logit_bias
    first.append(7)
    assert (first.tokens[-1], second.tokens) == (7, prompts[0])


@pytest.fixture
def accounts():
    quotas = Quotas(0, 0)
    return partial(Account, quotas)


def test_a_full_quota_refuses_large_requests_but_small_ones_only_when_they_fill_their_own(accounts):
    huge = accounts()
    huge.output.reserve(10 * limits.OUTPUT_QUOTA_BYTES)
    with pytest.raises(UnavailableError, match="64 MiB of output"):
        accounts().output.reserve(MIB + 1)
    accounts().input.reserve(limits.BODY_QUOTA_BYTES)
    for _ in range(limits.OUTPUT_QUOTA_BYTES // MIB):
        (small := accounts()).output.reserve(MIB)
    with pytest.raises(UnavailableError):
        accounts().output.reserve(1)
    small.close()
    small.output.add(MIB)
    accounts().output.reserve(MIB)


def test_a_granted_share_can_grow_a_little_though_a_later_one_has_overfilled_the_quota(accounts):
    (first := accounts()).output.reserve(2 * MIB)
    accounts().output.reserve(2 * limits.OUTPUT_QUOTA_BYTES)
    for _ in range(4):
        first.output.reserve(MIB // 4)
    with pytest.raises(UnavailableError):
        first.output.reserve(1)


def test_room_is_made_only_at_the_cost_of_clients_that_have_stalled(accounts, monkeypatch):
    dropped = []
    holders = [
        accounts(SimpleNamespace(stalled_s=partial(float, stalled_s), abort=partial(dropped.append, number)))
        for number, stalled_s in enumerate([9, 9, 9, 0])
    ]
    for holder in holders:
        holder.output.reserve(limits.OUTPUT_QUOTA_BYTES // 4)
    with accounts().sending(), holders[3].sending(), holders[2].sending(), holders[1].sending():
        with pytest.raises(UnavailableError):
            accounts().output.reserve(2 * MIB)
        monkeypatch.setattr(limits, "STALLED_AFTER_S", 1e-9)
        accounts().output.reserve(2 * MIB)
    assert dropped == [2]

"""Data sets, data files and flags."""

import json
from itertools import pairwise
from math import inf

import numpy as np
import pytest
from support.server import MODEL

from ledgerserve.bench.args import parse_args
from ledgerserve.bench.datasets import BenchConversation, Dataset, Records, with_poisson_arrivals
from ledgerserve.bench.sharegpt import read_sharegpt
from ledgerserve.bench.tokenizer import BenchTokenizer
from ledgerserve.protocol.errors import ConfigError

PAIRS = [("What is a café?", "A place that sells coffee."), ("Name a colour", "Dark blue")]
RECORDS = [{"id": "x", "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(scope="module")
def tokenizer():
    return BenchTokenizer.load(MODEL)


@pytest.fixture
def make(tokenizer):
    def make(flags, *more, run=0):
        args = parse_args([*flags.split(), *map(str, more)])
        return Dataset(args, Records.read(args), tokenizer, None, run).conversations

    return make


@pytest.fixture
def saved(tmp_path):
    def saved(text, encoding="utf-8"):
        (path := tmp_path / "chats.json").write_bytes(text.encode(encoding))
        return path

    return saved


def test_random_prompts_have_their_length_as_text_in_a_real_vocabulary(make, tokenizer):
    conversations = make("--num-prompts 50 --random-input-len 500 --random-output-len 7 --random-range-ratio 1")
    assert {(len(tokenizer.encode(one.prompt)), one.output_tokens) for one in conversations} == {(500, 7)}
    assert len({one.prompt for one in conversations}) == 50


@pytest.mark.parametrize(("ratio", "lengths"), [(0, {1, 2, 3, 4, 5, 6}), (0.7, {4, 5, 6})])
def test_lengths_are_drawn_from_the_ratio_up(make, ratio, lengths):
    conversations = make(f"--random-input-len 6 --random-output-len 6 --random-range-ratio {ratio} --tokenize-prompt")
    assert {len(one.prompt) for one in conversations} == {one.output_tokens for one in conversations} == lengths


def test_a_seed_fixes_the_requests(make):
    assert make("--num-prompts 5 --seed 1") == make("--num-prompts 5 --seed 1") != make("--num-prompts 5 --seed 2")


def test_random_ids_count_up_and_hold_no_special_token(make, tokenizer):
    flags = "--dataset-name random-ids --tokenize-prompt --num-prompts 1 --random-range-ratio 1"
    [one] = make(flags, "--random-input-len", len(tokenizer.ordinary_ids))
    assert sum(after != before + 1 for before, after in pairwise(one.prompt)) <= 1
    assert not set(one.prompt) & set(tokenizer.backend.get_added_tokens_decoder())


def test_shared_prefix_groups_are_shuffled_unless_ordered(make):
    flags = "--dataset-name generated-shared-prefix --gsp-num-groups 4 --gsp-prompts-per-group 4 --gsp-num-turns 3"
    ordered, shuffled = make(f"{flags} --gsp-ordered"), make(flags)
    prefixes, questions = zip(*(one.prompt.split("\n\n") for one in ordered), strict=True)
    assert [prefixes.index(prefix) for prefix in prefixes] == [0] * 4 + [4] * 4 + [8] * 4 + [12] * 4
    assert (len(prefixes[0].split()), len(questions[0].split()), len(set(questions))) == (2048, 128, 16)
    assert shuffled != ordered and set(shuffled) == set(ordered) and len(ordered[0].follow_ups) == 2


def test_arrivals_are_a_poisson_process():
    conversations = [BenchConversation("", 1)] * 20_000
    gaps = np.diff([one.arrival_s for one in with_poisson_arrivals(conversations, 4, seed=1)])
    assert (gaps.mean(), gaps.std(), np.median(gaps)) == pytest.approx((1 / 4, 1 / 4, np.log(2) / 4), rel=0.03)
    assert {one.arrival_s for one in with_poisson_arrivals(conversations[:9], inf, seed=1)} == {0}


def test_sharegpt_asks_for_as_much_as_the_recorded_answer(make, saved):
    path = saved(json.dumps([*RECORDS, {"conversations": [{"value": "Hi"}, {"value": "Too short a prompt"}]}]))
    (coffee, _), (colour, _) = PAIRS
    assert set(make("--dataset-path", path)) == {BenchConversation(coffee, 6), BenchConversation(colour, 2)}
    assert make("--sharegpt-output-len 9 --sharegpt-context-len 12 --dataset-path", path) == [
        BenchConversation(colour, 9)
    ]
    with pytest.raises(ConfigError, match="None of the 3 requests"):
        make("--sharegpt-context-len 2 --dataset-path", path)


def test_random_with_a_file_repeats_its_text_to_length(make, saved):
    flags = "--dataset-name random --num-prompts 1 --random-input-len 5 --random-range-ratio 1 --dataset-path"
    assert make(flags, saved(json.dumps(RECORDS[1:])))[0].prompt == "Name a colourName a"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        LINES.replace("\n", "\r\n\r\n"),
        json.dumps([{"conversations": []}, *RECORDS, {"conversations": [{"value": "no answer"}]}], indent=2),
        LINES.replace('"conversations"', '"conversation"').replace('"value"', '"content"'),
        LINES.replace('"conversations": [', '"messages": [{"role": "system", "content": "Be brief."}, '),
        LINES.replace('"conversations": [', '"conversations": [{"from": "system", "value": "Be brief."}, '),
    ],
    ids=["lines", "list", "other keys", "messages", "system prompt"],
)
def test_sharegpt_files_as_people_save_them(saved, text, encoding):
    assert read_sharegpt(saved(text, encoding)) == PAIRS


def test_half_a_surrogate_pair_does_not_stop_a_run(saved):
    assert read_sharegpt(saved(LINES.replace("colour", r"\ud83d")))[1][0] == "Name a ?"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("sharegpt", LINES + "\n{oops}", "line 4: Expecting property name"),
        ("sharegpt", LINES + '{"prompt": "Hi"}', """line 3: '{"prompt": "Hi"}' is not a conversation"""),
        ("sharegpt", LINES.replace('"Dark blue"', "7"), "line 2: "),
        ("sharegpt", "[\n" + LINES.replace("}\n", "},\n"), "line 4: Expecting value, found the end of the file"),
        ("sharegpt", LINES + "[" * 100_000, "line 3: the record is nested too deeply"),
        ("sharegpt", "[]", "has no conversation"),
        ("mooncake", '\n{"timestamp": 0}', "line 2: Object missing required field `input_length`"),
        ("azure", "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01,x,1", "line 2: ContextTokens is 'x'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_line_before_any_request(bench, foreign, saved, name, text, message):
    run = bench(foreign.url, f"--dataset-name {name} --dataset-path", saved(text))
    assert run.status == 2 and message in run.err and "Connecting" not in run.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset-name sharegpt", "Give --dataset-path"),
        ("--dataset-name random-ids --dataset-path x", "reads no file"),
        ("--backend vllm-chat --tokenize-prompt", "not token ids"),
        ("--disable-stream --goodput tpot:5", "needs the times of a stream"),
        ("--plot sweep.png", "Name the file sweep.svg"),
        ("--output-file absent/results.jsonl", "a folder that exists"),
        ("--base-url ftp://127.0.0.1", "is not a server's address"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        parse_args(flags.split())


@pytest.mark.parametrize(
    "flags",
    ["--num-prompts 0", "--request-rate nan", "--sweep 1,x", "--goodput itl:5", "--header x", "--extra-request-body 1"],
)
def test_a_bad_value_names_its_flag(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_args(flags.split())
    assert f"argument {flags.split()[0]}: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "url"),
    [("", "127.0.0.1:30000"), ("--backend vllm", "127.0.0.1:8000"), ("--host ::1 --port 9", "[::1]:9")],
)
def test_the_address_follows_the_back_end(flags, url):
    assert parse_args(flags.split()).base_url == f"http://{url}"


def test_a_broken_tokenizer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ConfigError, match=r"Cannot read .*tokenizer\.json.*--tokenizer"):
        BenchTokenizer.load(str(tmp_path))

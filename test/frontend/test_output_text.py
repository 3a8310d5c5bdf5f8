"""The text that comes out: stops, characters, limits and framing, alike on every route, streamed or not."""

import random
import re

import pytest
from support.checkpoints import EOS, VOCAB_SIZE
from support.dialects import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    ROUTES,
    ask,
    backtracking,
    body_for,
    events_of,
    every_route,
    openai_routes,
    post,
    refusal,
    streamed_or_not,
)

from ledgerserve.frontend.stop_patterns import StopPatterns
from ledgerserve.frontend.stops import Stops, StopScanner

PLAIN = "one two STOP three STAR four"
ODD = "a😀中文 é\u0301\u2028\u2029\x85\x00\r\n\ndata: [DONE]\ufeff\ufffd👩‍👩‍👧z"


def saying(text):
    """The fields that make any model write `text`. The tiny one spells it nearly byte by byte."""
    return {"regex": "".join(f"\\x{{{ord(char):x}}}" for char in text), "max_tokens": 200}


@every_route
@streamed_or_not
@pytest.mark.parametrize(
    ("stops", "text", "matched"),
    [
        ({"stop": "STOP"}, "one two ", "STOP"),
        ({"stop": ["four", "two STOP", ""]}, "one ", "two STOP"),
        ({"stop": ["STOP three STAB", "three"]}, "one two STOP ", "three"),
        ({"stop": "one"}, "", "one"),
        ({"stop": "STOP", "no_stop_trim": True}, "one two STOP", "STOP"),
        ({"stop_regex": r"ST[A-N]\w "}, "one two STOP three ", r"ST[A-N]\w "),
        ({"stop_regex": r"(?<=three )S", "stop": "four"}, "one two STOP three ", "(?<=three )S"),
        ({"stop": "STOP three STAB"}, PLAIN, EOS),
        ({"stop": "four!", "stop_regex": "STAR.*!"}, PLAIN, EOS),
    ],
)
def test_no_part_of_a_stop_is_sent_and_no_other_text_is_lost(tiny_server, route, stream, stops, text, matched):
    choice = ask(tiny_server, route, stream=stream, **saying(PLAIN), **stops).only
    assert (choice.text, choice.finish, choice.matched) == (text, "stop", matched)


@every_route
@pytest.mark.parametrize("stops", [{"stop": "<|im_start|>"}, {"stop_regex": r"<\|im_\w+\|>"}])
def test_a_skipped_special_token_is_a_stop_like_any_text(tiny_server, route, stops):
    reply = ask(tiny_server, route, logit_bias={"1": 100}, max_tokens=5, **stops)
    assert (reply.only.text, reply.only.finish, reply.only.matched) == ("", "stop", *stops.values())
    assert reply.completion_tokens == 1


@pytest.mark.parametrize(
    ("stop", "keep_match", "text"),
    [
        ("<s>", False, "one ST"),
        ("<s>", True, "one ST"),
        ("STOP", False, "one "),
        ("STOP", True, "one STOP"),
        ("T<s>O", False, "one S"),
        ("T<s>O", True, "one STO"),
        ("P<s><s> tw", False, "one STO"),
        ("OP two", False, "one ST"),
        ("T<s>OP<s>!", False, "one STOP two"),
    ],
)
def test_a_stop_matches_with_or_without_the_skipped_tokens(stop, keep_match, text):
    scanner, sent = StopScanner(Stops([stop], [], StopPatterns({})), keep_match=keep_match), ""
    for piece in ("one S", "T", "<s>", "OP", "<s>", "<s>", " t", "wo"):
        if scanner.matched is None:
            sent += scanner.feed(piece, may_stop=True, skipped=piece == "<s>")
    assert (sent, scanner.matched) == (text, None if stop.endswith("!") else stop)


@every_route
@streamed_or_not
def test_withheld_text_comes_out_when_the_limit_ends_it(tiny_server, route, stream):
    fields = saying(PLAIN) | {"max_tokens": 9}
    unstopped = ask(tiny_server, route, **fields)
    assert unstopped.only.finish == "length"
    assert ask(tiny_server, route, stream=stream, stop=PLAIN, **fields) == unstopped


@every_route
def test_usage_ends_with_the_token_that_completes_a_stop(tiny_server, route):
    stopped = ask(tiny_server, route, **saying(PLAIN), stop="STOP")
    count = stopped.completion_tokens
    assert count == len(stopped.only.token_ids)
    assert "STOP" not in ask(tiny_server, route, **saying(PLAIN) | {"max_tokens": count - 1}).only.text
    assert ask(tiny_server, route, **saying(PLAIN) | {"max_tokens": count}, stop="STOP") == stopped


@every_route
@streamed_or_not
def test_odd_characters_come_out_whole_and_once(tiny_server, route, stream):
    assert ask(tiny_server, route, stream=stream, **saying(ODD)).only.text == ODD
    assert ask(tiny_server, route, stream=stream, **saying(ODD), stop="中文").only.text == "a😀"


@every_route
@streamed_or_not
def test_a_character_cut_by_the_limit_is_one_replacement(tiny_server, route, stream):
    texts = [ask(tiny_server, route, stream=stream, **saying(ODD) | {"max_tokens": n}).only.text for n in range(1, 7)]
    assert texts == ["a", "a\ufffd", "a\ufffd", "a\ufffd", "a😀", "a😀\ufffd"]


@every_route
def test_streaming_changes_nothing_whatever_is_combined(tiny_server, route):
    options = {
        "n": 3,
        "top": 3,
        "stop": ["e ", "th", "\ufffd\ufffd\ufffd"],
        "stop_regex": r"\d\D\d",
        "stop_token_ids": list(range(100, 110)),
        "min_tokens": 9,
        "ignore_eos": True,
        "no_stop_trim": True,
        "skip_special_tokens": False,
        "logit_bias": {"1": 4},
        "repetition_penalty": 1.3,
        "top_p": 0.9,
    }
    rng, endings = random.Random(0), set()
    for seed in range(16):
        fields = {name: value for name, value in options.items() if rng.random() < 0.5}
        fields |= {"temperature": 1, "seed": seed, "max_tokens": 40}
        whole = ask(tiny_server, route, **fields)
        assert ask(tiny_server, route, stream=True, **fields) == whole, fields
        endings |= {type(choice.matched) for choice in whole.choices}
    assert endings == {str, int, type(None)}


@pytest.mark.parametrize("skip", [True, False])
def test_the_text_is_what_the_tokenizer_makes_of_the_tokens(tiny_server, skip):
    fields = {"temperature": 2, "seed": 1, "n": 8, "max_tokens": 200, "ignore_eos": True, "logit_bias": {"1": 3}}
    choices = ask(tiny_server, GENERATE, stream=True, skip_special_tokens=skip, **fields).choices
    decoded = post(tiny_server, "/detokenize", {"tokens": [c.token_ids for c in choices], "skip_special_tokens": skip})
    assert [choice.text for choice in choices] == decoded.json()["text"]
    assert any(VOCAB_SIZE - 1 in choice.token_ids for choice in choices), "no id beyond the tokenizer's was tried"
    assert any("<|im_start|>" in choice.text for choice in choices) != skip


@every_route
def test_a_stop_token_ends_the_text_without_being_part_of_it(tiny_server, route):
    (letter,) = post(tiny_server, "/tokenize", {"prompt": "Q"}).json()["tokens"]
    fields = {"logit_bias": {str(letter): 100}, "stop_token_ids": [letter]}
    choice = ask(tiny_server, route, **fields).only
    assert (choice.text, choice.token_ids, choice.finish, choice.matched) == ("", [letter], "stop", letter)
    assert ask(tiny_server, route, no_stop_trim=True, **fields).only.text == "Q"


@every_route
def test_nothing_stops_before_min_tokens(tiny_server, route):
    (letter,) = post(tiny_server, "/tokenize", {"prompt": "Q"}).json()["tokens"]
    eager = {"logit_bias": {str(EOS): 100}}
    assert ask(tiny_server, route, **eager).only.token_ids == [EOS]
    assert ask(tiny_server, route, min_tokens=5, **eager).only.token_ids.index(EOS) == 5
    assert ask(tiny_server, route, ignore_eos=True, **eager).only.token_ids == [EOS] * 12
    assert ask(tiny_server, route, min_tokens=5, stop="Q", logit_bias={str(letter): 100}).only.text == "QQQQQ"


@every_route
@streamed_or_not
def test_a_limit_of_zero_gives_no_tokens(tiny_server, route, stream):
    answer = ask(tiny_server, route, stream=stream, max_tokens=0)
    assert (answer.only.text, answer.only.finish, answer.completion_tokens) == ("", "length", 0)


@openai_routes
def test_the_newer_limit_works_and_wins(tiny_server, route):
    for old in (None, 2, 9):
        assert ask(tiny_server, route, max_tokens=old, max_completion_tokens=5, ignore_eos=True).completion_tokens == 5


def test_each_route_has_its_own_default_limit(tiny_server):
    assert ask(tiny_server, COMPLETIONS, max_tokens=None, ignore_eos=True).completion_tokens == 16
    reply = post(tiny_server, GENERATE, {"text": "Hi", "sampling_params": {"ignore_eos": True}}).json()
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 128}


@openai_routes
@pytest.mark.parametrize("include_usage", [False, True])
@pytest.mark.parametrize(("bias", "reason"), [(100, "stop"), (-100, "length")])
def test_a_stream_has_one_finish_a_choice_and_usage_only_if_asked(tiny_server, route, include_usage, bias, reason):
    body = body_for(route, n=2, logit_bias={str(EOS): bias}, cache_salt=f"{route}{include_usage}{bias}", prompt="Hi")
    chunks = events_of(
        post(tiny_server, route, body | {"stream": True, "stream_options": {"include_usage": include_usage}})
    )
    assert len({(chunk["id"], chunk["created"], chunk["model"], chunk["object"]) for chunk in chunks}) == 1
    if include_usage:
        last = chunks.pop()
        assert last["choices"] == []
        assert last["usage"] == post(tiny_server, route, body | {"cache_salt": body["cache_salt"] * 2}).json()["usage"]
    assert all(len(chunk["choices"]) == 1 and chunk.get("usage") is None for chunk in chunks)
    for index in (0, 1):
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [reason]
        if route == CHAT:
            assert [part["delta"].get("role") for part in parts] == ["assistant"] + [None] * (len(parts) - 1)


@openai_routes
def test_continuous_usage_counts_up_in_every_chunk(tiny_server, route):
    body = body_for(route, stream=True, ignore_eos=True, stream_options={"continuous_usage_stats": True})
    counts = [chunk["usage"]["completion_tokens"] for chunk in events_of(post(tiny_server, route, body))]
    assert counts == sorted(counts)
    assert counts[-1] == 12


@streamed_or_not
def test_stops_that_are_found_after_the_scheduler_has_finished_end_the_same_text(tiny_server, stream):
    fields = backtracking(tiny_server) | {"max_tokens": 12, "n": 32}
    fields["stop_regex"] = [fields["stop_regex"] + "x" * count for count in range(15)] + ["Q{10}"]
    reply = ask(tiny_server, COMPLETIONS, stream=stream, no_stop_trim=True, **fields)
    assert {(choice.text, choice.matched) for choice in reply.choices} == {("Q" * 10, "Q{10}")}
    assert reply.completion_tokens == 32 * 10


def test_a_stop_regex_that_backtracks_for_ever_ends_only_its_own_request(tiny_server):
    fields = backtracking(tiny_server)
    assert "stop_regex" in refusal(post(tiny_server, COMPLETIONS, body_for(COMPLETIONS, **fields)))["message"]
    for route in ROUTES:
        *_, last = events_of(post(tiny_server, route, body_for(route, stream=True, **fields)))
        assert re.search("stop_regex.*too long", last["error"]["message"])

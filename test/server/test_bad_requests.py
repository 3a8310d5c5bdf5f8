"""Bad input gets a real 4xx, before any stream begins, that names the field."""

import gzip
import json
import math

import pytest
from support.checkpoints import VOCAB_SIZE
from support.dialects import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    ask,
    body_for,
    every_route,
    name_in,
    post,
    refusal,
    streamed_or_not,
)

from ledgerserve.frontend import limits

CONTEXT = 4096
JSON = {"Content-Type": "application/json"}
NOT_FINITE = [math.nan, math.inf, -math.inf]
HALF_A_PAIR = "cut \ud83d"
USER = {"role": "user", "content": "Hi"}
BAD_VALUES = {
    "temperature": [-0.1, 101, "1", True, *NOT_FINITE],
    "top_p": [-0.1, 1.1, *NOT_FINITE],
    "top_k": [-2, 1.5, 2**31],
    "min_p": [-0.1, 1.1, *NOT_FINITE],
    "frequency_penalty": [2.1, -2.1, *NOT_FINITE],
    "presence_penalty": [2.1, -2.1, *NOT_FINITE],
    "repetition_penalty": [0, -1, 2.1, *NOT_FINITE],
    "logit_bias": [{"5": 101}, {"5": math.nan}, {"-1": 1}, {str(VOCAB_SIZE): 1}, {"x": 1}, {"²": 1}, {"9" * 5000: 1}],
    "stop_token_ids": [[-1], [VOCAB_SIZE], [2**70], [5] * (limits.MAX_LISTED_IDS + 1)],
    "max_tokens": [-1, 2.5, "3", 2**64, CONTEXT],
    "min_tokens": [-1, 13],
    "n": [0, -1, limits.MAX_N + 1],
    "seed": [2**64, -(2**63) - 1, 10**400, 0.5],
    "stop": [7, [7], ["x"] * (limits.MAX_STOPS + 1), "x" * (limits.MAX_STOP_CHARS + 1), HALF_A_PAIR],
    "stop_regex": ["(", "a*", "(a{999}){999}", "a{" + "9" * 1000 + "}", "(" * 500 + "a" + ")" * 500, ["x"] * 17],
    "regex": ["(", "a" * (2**20 + 1)],
    "stream": ["true", 1],
    "priority": [2**63, "high"],
    "rid": ["x" * 1025, HALF_A_PAIR],
    "cache_salt": [7, HALF_A_PAIR],
    "custom_params": [{"a": 1}],
    "lora_path": ["adapter"],
    "routed_dp_rank": [1],
}


def assert_blames(reply, param):
    error = refusal(reply)
    assert (error["param"] or "").startswith(param), error
    assert param.split(".")[-1].split("[")[0] in error["message"]
    assert error["type"] == "invalid_request_error"
    assert len(error["message"]) < 1000


@every_route
@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_blamed_on_its_field(tiny_server, route, name):
    for value in BAD_VALUES[name]:
        assert_blames(post(tiny_server, route, body_for(route, **{"stream": True, name: value})), name_in(route, name))


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        *[
            (COMPLETIONS, {"prompt": prompt}, "prompt")
            for prompt in (None, "", [""], [], [[]], ["a", ""], ["a", 5], [5, [5]], [-1], [[5], [VOCAB_SIZE]], [True])
        ],
        (COMPLETIONS, {}, "prompt"),
        (COMPLETIONS, {"prompt": HALF_A_PAIR}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * (limits.MAX_PROMPTS + 1)}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 100, "n": 100}, "n"),
        (COMPLETIONS, {"prompt": [[5] * 4000] * 60, "echo": True, "logprobs": 20}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "best_of": 2}, "best_of"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"prompt": "a", "regex": "a", "ebnf": 'root ::= "a"'}, "ebnf"),
        (CHAT, {}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [USER, {"role": "user", "content": HALF_A_PAIR}]}, "messages[1].content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        (CHAT, {"messages": [USER | {"content": [{"type": "image_url", "image_url": ""}]}]}, "messages[0].content[0]"),
        (CHAT, {"messages": [USER | {"tool_calls": [{"function": {"name": "f"}}]}]}, "messages[0].tool_calls"),
        *[
            (CHAT, {"messages": [USER], name: value}, name)
            for name, value in {
                "audio": {"voice": "alloy"},
                "modalities": ["text", "audio"],
                "functions": {"name": "f"},
                "function_call": {"name": "f"},
                "verbosity": "terse",
                "web_search_options": {},
                "top_logprobs": 2,
                "max_completion_tokens": -1,
                "tools": [{"type": "custom"}],
                "tool_choice": {"type": "function"},
                "response_format": {"type": "json_schema"},
                "chat_template_kwargs": {"messages": []},
            }.items()
        ],
        (GENERATE, {}, "text"),
        (GENERATE, {"text": ""}, "text"),
        (GENERATE, {"text": "a", "input_ids": [5]}, "text"),
        (GENERATE, {"input_ids": []}, "input_ids"),
        (GENERATE, {"input_ids": [VOCAB_SIZE]}, "input_ids"),
        (GENERATE, {"text": "a", "return_logprob": True, "token_ids_logprob": [VOCAB_SIZE]}, "token_ids_logprob"),
        (GENERATE, {"text": "a", "top_logprobs_num": limits.MAX_TOP_LOGPROBS + 1}, "top_logprobs_num"),
        (GENERATE, {"text": "a", "sampling_params": {"max_tokens": 5}}, "sampling_params.max_tokens"),
        (GENERATE, {"text": "a", "image_data": "cat.png"}, "image_data"),
        (GENERATE, {"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
        (GENERATE, {"text": ["a", "b"], "rid": ["x", "x"]}, "rid"),
        (GENERATE, {"text": ["a"] * (limits.MAX_PROMPTS + 1)}, "text"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": HALF_A_PAIR}, "prompt"),
        ("/tokenize", {"prompt": "a" * (limits.MAX_TOKENIZE_CHARS + 1)}, "prompt"),
        ("/detokenize", {"tokens": [VOCAB_SIZE]}, "tokens"),
        ("/detokenize", {"tokens": [5, [5]]}, "tokens"),
        ("/detokenize", {"tokens": [5] * (limits.MAX_DETOKENIZE_TOKENS + 1)}, "tokens"),
        ("/pause_generation", {"mode": "later"}, "mode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_be_served_is_blamed_on_a_field(tiny_server, route, body, param):
    assert_blames(post(tiny_server, route, body), param)


def test_half_a_pair_inside_the_json_of_old_arguments_does_not_break_a_chat(tiny_server):
    call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"text": HALF_A_PAIR})}}
    messages = [USER, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
    assert ask(tiny_server, CHAT, messages, ignore_eos=True).completion_tokens == 12


@every_route
@streamed_or_not
def test_the_context_can_be_filled_exactly_but_not_passed(tiny_server, route, stream):
    overhead = ask(tiny_server, route, "Q", max_tokens=0).prompt_tokens - 1
    prompt = "Q" * (CONTEXT - 6 - overhead)
    for limit in (6, None):
        answer = ask(tiny_server, route, prompt, stream=stream, max_tokens=limit, ignore_eos=True)
        assert (answer.prompt_tokens, answer.completion_tokens, answer.only.finish) == (CONTEXT - 6, 6, "length")

    error = refusal(post(tiny_server, route, body_for(route, prompt, stream=stream, max_tokens=7)))
    assert (error["param"], error["code"]) == (name_in(route, "max_tokens"), "context_length_exceeded")
    assert all(words in error["message"] for words in ("maximum context length", "4096", "4097", "4090"))

    error = refusal(post(tiny_server, route, body_for(route, prompt + "Q" * 6, stream=stream, max_tokens=None)))
    assert (error["param"], error["code"]) == (name_in(route, "prompt"), "context_length_exceeded")
    assert "longer than the model's context length" in error["message"]


@every_route
@pytest.mark.parametrize(
    "content",
    [
        *(b"{", b"[]", b"null", b'{"a": 1} x', b"\xff\xfe{\x00}\x00", b'{"rid": "\xff"}'),
        *(gzip.compress(b"{}", mtime=0), b'{"n": 1e999}', b'{"n": ' + b"9" * 5000 + b"}", b'{"\\ud800": NaN}'),
    ],
    ids=range(10),
)
def test_a_body_that_is_not_a_json_object_is_refused(tiny_server, route, content):
    assert refusal(tiny_server.http.post(route, content=content, headers=JSON))["type"] == "invalid_request_error"


def test_a_body_as_an_editor_saved_it_is_read(tiny_server):
    content = '\ufeff{\r\n  "prompt": "é"\r\n}\r\n\r\n'.encode()
    for headers in ({}, {"Content-Type": "Application/JSON; charset=utf-8"}):
        assert tiny_server.http.post("/tokenize", content=content, headers=headers).json()["count"] == 2


def test_a_form_is_refused_with_the_header_to_send(tiny_server):
    reply = tiny_server.http.post(GENERATE, content=b'{"text": "a"}', headers={"Content-Type": "text/plain"})
    assert "Content-Type: application/json" in refusal(reply)["message"]


def test_nesting_is_limited_even_in_fields_that_are_ignored(tiny_server):
    def send(inside):
        return tiny_server.http.post("/tokenize", content=b'{"prompt": "\\\\", "x": %b}' % inside, headers=JSON)

    depth = limits.MAX_JSON_DEPTH
    assert send(b"[" * (depth - 1) + b"]" * (depth - 1)).status_code == 200
    assert "nested" in refusal(send(b"[" * depth + b"]" * depth))["message"]
    assert "nested" in refusal(send(b"[" * 100_000))["message"]
    assert "arrays and objects" in refusal(send(b"[%b0]" % (b"[]," * limits.MAX_JSON_CONTAINERS)))["message"]


@pytest.mark.parametrize("depth", [limits.MAX_JSON_DEPTH + 1, 991, 100_000])
def test_json_inside_a_string_has_the_same_limit_on_nesting(tiny_server, depth):
    """Near Python's recursion limit, a document can be read but not written again."""
    nested = '{"":' * depth + "1" + "}" * depth
    assert "nested" in refusal(post(tiny_server, COMPLETIONS, {"prompt": "a", "json_schema": nested}))["message"]

    def prompt(arguments):
        turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return post(tiny_server, "/tokenize", {"messages": [USER, turn]}).raise_for_status().json()

    assert prompt(nested) == prompt("{}")


def test_the_size_of_a_body_is_limited_whether_or_not_it_is_declared(tiny_server):
    largest = b'{"prompt": "a"}'.ljust(limits.MAX_BODY_BYTES)
    assert tiny_server.http.post("/tokenize", content=largest, headers=JSON).status_code == 200
    for content in (largest + b" ", iter([largest, b" "])):
        assert "32 MiB" in refusal(tiny_server.http.post("/tokenize", content=content, headers=JSON), 413)["message"]


def test_unknown_routes_methods_and_queries_get_the_same_shape(tiny_server):
    assert "/v1/moderations" in refusal(tiny_server.http.post("/v1/moderations", json={}), 404)["message"]
    wrong_method = tiny_server.http.get(CHAT)
    refusal(wrong_method, 405)
    assert wrong_method.headers["allow"] == "POST"
    assert refusal(tiny_server.http.post("/flush_cache?timeout=nan"))["param"] == "timeout"
    assert refusal(tiny_server.http.get("/v1/loads?include=gossip"))["param"] == "include"
    assert refusal(tiny_server.http.get("/v1/models/%ff%00"), 404)["code"] == "model_not_found"

"""vLLM's and llama.cpp's spellings, and the words by which clients know a context overflow."""

import json
import re

import pytest
from support.dialects import CHAT, COMPLETIONS, GENERATE, ask, body_for, every_route, name_in, post, refusal

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TEXT, SCHEMA, GBNF = '"a.b"', {"const": "a.b"}, r'root ::= "\"a.b\""'
LARK = '// r0 is a name of ours too.\r\n?start: "\\"" r0 "\\""\r\n\r\nr0: "a" /\\./ "b" // No line end'
FORMATS = [
    {"guided_regex": r'"a\.b"'},
    {"guided_json": SCHEMA},
    {"guided_json": json.dumps(SCHEMA), "json_schema": json.dumps(SCHEMA)},
    {"guided_choice": [TEXT]},
    {"guided_grammar": GBNF},
    {"grammar": GBNF},
    {"guided_grammar": LARK},
    {"json_schema": SCHEMA},
    *({"structured_outputs": one} for one in ({"json": SCHEMA}, {"choice": [TEXT]}, {"grammar": GBNF})),
]
SAMPLED = {"temperature": 1, "seed": 1, "max_tokens": 24, "ignore_eos": True}


def body_in(route, prompt, limit=12):
    if route == RESPONSES:
        return {"input": prompt, "max_output_tokens": limit}
    if route == MESSAGES:
        return {"messages": [{"role": "user", "content": prompt}], "max_tokens": limit}
    return body_for(route, prompt, max_tokens=limit)


@pytest.mark.parametrize("fields", FORMATS, ids=json.dumps)
def test_every_spelling_of_a_format_is_enforced_on_every_route(tiny_server, fields):
    assert [ask(tiny_server, route, **fields).only.text for route in (CHAT, COMPLETIONS, GENERATE)] == [TEXT] * 3
    response, message = (post(tiny_server, r, body_in(r, "Hi") | fields).json() for r in (RESPONSES, MESSAGES))
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == TEXT


def test_a_choice_is_one_of_its_texts(tiny_server):
    texts = ["a|b", "(c)\n", "é/\\", "[d]+ $"]
    answer = ask(tiny_server, CHAT, guided_choice=texts, temperature=50, seed=1, n=64)
    assert {choice.text for choice in answer.choices} == set(texts)


def test_a_schema_may_stand_directly_in_the_response_format(tiny_server):
    assert ask(tiny_server, CHAT, response_format={"type": "json_object", "schema": SCHEMA}).only.text == TEXT


def test_chats_response_format_is_enforced_on_responses_and_messages(tiny_server):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    response, message = (post(tiny_server, r, body_in(r, "Hi") | fields).json() for r in (RESPONSES, MESSAGES))
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == TEXT


def test_a_lark_grammar_may_recurse_to_any_depth(tiny_server):
    fields = {"guided_grammar": 'start: "(" start ")" | "x"', "max_tokens": 12}
    (opening,) = tiny_server.http.post("/tokenize", json={"prompt": "("}).json()["tokens"]
    assert ask(tiny_server, CHAT, **fields | {"logit_bias": {opening: 100}}).only.text == "(" * 12


@every_route
def test_another_spelling_gives_what_ours_does(tiny_server, route):
    plain = SAMPLED | {"stop_regex": "[a-z]"}
    for theirs, ours in [
        ({"include_stop_str_in_output": True}, {"no_stop_trim": True}),
        ({"repeat_penalty": 0.01, "stop_regex": None}, {"repetition_penalty": 0.01, "stop_regex": None}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"random_seed": 2, "seed": None, "stop_regex": None}, {"seed": 2, "stop_regex": None}),
        ({"stop_sequences": list("aeiou"), "stop_regex": None}, {"stop": list("aeiou"), "stop_regex": None}),
        ({"guided_json_object": True}, {"json_schema": {"type": "object"}}),
        ({"n_predict": 3, "max_tokens": None, "stop_regex": None}, {"max_tokens": 3, "stop_regex": None}),
        ({"top_k": 0, "typical_p": 1, "length_penalty": 1.0, "mirostat": 0, "repeat_last_n": 64}, {"top_k": -1}),
    ]:
        assert ask(tiny_server, route, **plain | theirs) == ask(tiny_server, route, **plain | ours), theirs


@every_route
def test_what_cannot_be_honoured_is_refused_by_name(tiny_server, route):
    for fields, param in [
        ({"bad_words": ["a"]}, "bad_words"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_grammar": 'start: "a"\nb: ('}, "guided_grammar"),
        ({"top_a": 0.5}, "top_a"),
        ({"regex": "a", "guided_regex": "b"}, "guided_regex"),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
    ]:
        assert refusal(post(tiny_server, route, body_for(route, **fields)))["param"] == name_in(route, param)


def test_a_format_outside_the_sampling_params_is_refused(tiny_server):
    for name in ("guided_regex", "regex", "ebnf"):
        assert "sampling_params" in refusal(post(tiny_server, GENERATE, {"text": "a", name: "a"}))["message"]


def test_logprobs_can_name_tokens_by_id(tiny_server):
    fields = {"top": 1, "return_tokens_as_token_ids": True, "return_token_ids": True}
    chat, text = (post(tiny_server, r, body_for(r, **fields)).json()["choices"][0] for r in (CHAT, COMPLETIONS))
    names = [(entry["token"], entry["top_logprobs"][0]["token"]) for entry in chat["logprobs"]["content"]]
    assert names == [(f"token_id:{id}",) * 2 for id in chat["token_ids"]]
    names = list(zip(text["logprobs"]["tokens"], map(min, text["logprobs"]["top_logprobs"]), strict=True))
    assert names == [(f"token_id:{id}",) * 2 for id in text["token_ids"]]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, GENERATE, RESPONSES, MESSAGES])
@pytest.mark.parametrize("length", [4096, 1_000_000])
def test_an_overflow_has_the_words_that_clients_look_for(tiny_server, route, length):
    reply = post(tiny_server, route, body_in(route, "Q" * length))
    message = reply.json()["error"]["message"]
    assert reply.status_code == 400
    assert "context_length_exceeded" in message
    assert "This model's maximum context length is 4096 tokens" in message
    tokens, most = map(int, re.search(r"prompt is too long\D*(\d+) tokens > (\d+) maximum", message).groups())
    assert tokens > most >= 4095

"""A random model knows no JSON, so whatever is well formed here was enforced."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from support.checkpoints import EOS

from ledgerserve.frontend.grammar.builder import MAX_GRAMMAR_BYTES

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "Hello"}], "seed": 0, "temperature": 1, "max_tokens": 400}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def with_schema(schema, strict=True):
    named = {"name": "answer", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def answers(server, **fields):
    reply = server.http.post(CHAT, json={**ASK, "n": 6, **fields})
    assert reply.status_code == 200, reply.text
    assert [choice["finish_reason"] for choice in reply.json()["choices"]] == ["stop"] * 6, reply.text
    return [choice["message"]["content"] for choice in reply.json()["choices"]]


def bias(server, biases):
    ids = server.http.post("/tokenize", json={"prompt": list(biases), "add_special_tokens": False}).json()["tokens"]
    return {str(token_id): amount for (token_id,), amount in zip(ids, biases.values(), strict=True)}


@pytest.mark.parametrize(
    "schema",
    [
        record(colour={"$ref": "#/$defs/colour"}) | {"$defs": {"colour": {"enum": ["rød", "緑", None, 3]}}},
        record(code={"type": "string", "pattern": "^[a-f]+$", "minLength": 3, "maxLength": 5}),
        record(step={"type": "integer", "multipleOf": 7, "minimum": -50, "exclusiveMaximum": 900}),
        record(text={"type": "string", "minLength": 2, "maxLength": 4}, day={"type": "string", "format": "date"}),
        record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
        {"type": "array", "prefixItems": [{"const": 'a"b'}], "items": {"type": "boolean"}, "maxItems": 4},
        record(on={"type": "boolean"}) | {"x-guidance": {"lenient": True}, "$schema": "http://json-schema.org/schema"},
    ],
    ids=["enum behind $defs", "pattern with lengths", "multipleOf", "lengths", "recursion", "tuple", "options"],
)
def test_finished_output_passes_an_independent_validator(tiny_server, schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker(["date"]))
    for text in answers(tiny_server, **with_schema(schema)):
        validator.validate(json.loads(text))


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"not": {"type": "string"}}, "not"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "Use anyOf"),
        ({"type": "strng"}, "strng"),
        ({"type": "object", "properties": []}, "properties"),
        ({"type": "object", "required": "name"}, "required"),
        ({"type": "string", "pattern": "(?=a)"}, "look-"),
        ({"type": "object", "propertyNames": {"pattern": "^a", "maxLength": 3}}, "propertyNames"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"const": 2**53 + 1}, "const"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword_before_any_header(tiny_server, schema, named):
    reply = tiny_server.http.post(CHAT, json={**ASK, **with_schema(schema), "stream": True})
    assert reply.status_code == 400, reply.text
    assert named in reply.json()["error"]["message"]
    assert reply.json()["error"]["param"] == "response_format"


@pytest.mark.parametrize("strict", [False, None, True])
def test_only_a_schema_that_is_not_strict_is_loosened(tiny_server, strict):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 1}, "uniqueItems": True, "maxItems": 2}
    format = {"type": "json_schema", "name": "answer", "schema": schema, "strict": strict}
    chat = tiny_server.http.post(CHAT, json={**ASK, **with_schema(schema, strict)})
    response = tiny_server.http.post("/v1/responses", json={"input": "Hello", "text": {"format": format}})
    assert chat.status_code == response.status_code == (400 if strict else 200)


def test_a_pattern_that_outgrows_the_limits_midway_is_the_clients_fault(tiny_server):
    body = {**ASK, "regex": r"[ab]{3}((([a-z]?){50}){50}){50}x", "max_tokens": 200}
    reply = tiny_server.http.post(CHAT, json=body)
    assert reply.status_code == 400 and re.search("cannot go on.*Simplify", reply.text), reply.text
    assert list(tiny_server.events(CHAT, body))[-1]["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("blank", [" ", "\n", "\t"])
def test_json_mode_ends_although_the_model_prefers_whitespace(tiny_server, blank):
    biases = bias(tiny_server, {blank: 100, "\n" if blank == "\t" else "\t": 90, "{": 50, "}": 50})
    for text in answers(tiny_server, response_format={"type": "json_object"}, logit_bias=biases, max_tokens=40):
        assert json.loads(text) == {}
        assert text == text.strip()


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_tokens": 50}, {"repetition_penalty": 2}])
def test_a_complete_value_ends_the_output_whatever_else_is_asked(tiny_server, fields):
    assert set(answers(tiny_server, **with_schema({"type": "boolean"}), **fields)) <= {"true", "false"}


def test_a_value_cut_by_the_limit_says_so_and_streams_the_same_text(tiny_server):
    body = {**ASK, **with_schema(record(words={"type": "string", "minLength": 300})), "max_tokens": 30}
    (choice,) = tiny_server.http.post(CHAT, json=body).json()["choices"]
    chunks = [event["choices"][0] for event in tiny_server.events(CHAT, body)]
    assert choice["finish_reason"] == chunks[-1]["finish_reason"] == "length"
    assert choice["message"]["content"] == "".join(chunk["delta"].get("content") or "" for chunk in chunks)


@pytest.mark.parametrize(
    ("field", "source", "pattern"),
    [
        ("regex", r"\d{3}/[ä🌧]{2}(\n|\\)", r"[0-9]{3}/[ä🌧]{2}(\n|\\)"),
        ("regex", "^(yes|no)$", "yes|no"),
        ("ebnf", 'root ::= word "z"\nword ::= [x-z]+', "[x-z]+z"),
        ("ebnf", '\ufeff# A list\r\nroot ::= "a"\r\n\r\n  | "\\u00e9" [0-9]{2} # or\r\n', "a|é[0-9]{2}"),
        ("ebnf", 'root ::= "(" root ")" | "x"', r"\(*x\)*"),
    ],
)
def test_output_follows_a_regex_or_an_ebnf_grammar(tiny_server, field, source, pattern):
    for text in answers(tiny_server, **{field: source}, logit_bias={str(EOS): 100}):
        assert re.fullmatch(pattern, text)
        assert text.count("(") == text.count(")")


@pytest.mark.parametrize(
    ("field", "source", "named"),
    [
        ("regex", "(a", "unclosed"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "a" * (MAX_GRAMMAR_BYTES + 1), str(MAX_GRAMMAR_BYTES)),
        ("ebnf", 'start ::= "a"', "root"),
        ("ebnf", "root ::= other", "other"),
        ("ebnf", 'root ::= "a"\nb ::= "c', "line 2"),
        ("ebnf", "root ::= " + "(" * 20_000 + '"a"' + ")" * 20_000, "cannot be enforced"),
    ],
    ids=["unclosed", "backreference", "too large", "no root", "unknown rule", "open string", "too deep"],
)
def test_a_bad_regex_or_ebnf_grammar_is_refused_with_its_cause(tiny_server, field, source, named):
    reply = tiny_server.http.post(CHAT, json={**ASK, field: source})
    assert reply.status_code == 400, reply.text
    assert named in reply.json()["error"]["message"]
    assert reply.json()["error"]["param"] == field


def test_other_requests_are_served_while_a_large_grammar_compiles(tiny_server):
    schema = record(**{f"field{number}": {"type": "integer", "maximum": 10**9 + number} for number in range(1500)})
    served = 0
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(tiny_server.http.post, CHAT, json={**ASK, **with_schema(schema), "max_tokens": 4})
        while not slow.done():
            tiny_server.generate("Hello", max_new_tokens=1)
            served += 1
    assert slow.result().json()["choices"][0]["message"]["content"].startswith("{")
    # Were compiling to block either process, only the few that slipped in around it would be served.
    assert served > 10

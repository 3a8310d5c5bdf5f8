"""Replies and chunks validate against OpenAI's own schema."""

import json

import jsonschema
import pytest
import yaml
from support.scripted import scripted_checkpoint

FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CHAT = {"messages": [{"role": "user", "content": "Rain?"}], "tools": [{"type": "function", "function": FUNCTION}]}
RESPONSE = {"input": "Rain?", "tools": [{"type": "function", **FUNCTION}]}
COMPLETION = {"prompt": "assistant:", "max_tokens": 20}
FORMAT = {"type": "json_schema", "name": "one", "schema": {"const": 1}}
USAGE = {"stream_options": {"include_usage": True}}
SCHEMAS = {
    "/v1/chat/completions": ("CreateChatCompletionResponse", "CreateChatCompletionStreamResponse"),
    "/v1/completions": ("CreateCompletionResponse", "CreateCompletionResponse"),
    "/v1/responses": ("Response", "ResponseStreamEvent"),
}


def allow_nulls(node):
    """The document uses `nullable`, which validators ignore."""
    if isinstance(node, list):
        return [allow_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: allow_nulls(value) for key, value in node.items()}
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node


@pytest.fixture(scope="module")
def validate(pytestconfig):
    path = pytestconfig.getoption("--openai-schema")
    assert path, "Give --openai-schema=PATH."
    read = json.loads if path.suffix == ".json" else yaml.safe_load
    components = allow_nulls(read(path.read_text(encoding="utf-8-sig"))["components"])

    def validate(name, value):
        validator = jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components})
        error = jsonschema.exceptions.best_match(validator.iter_errors(value))
        assert error is None, f"{name} at {error.json_path}: {error.message[:300]}"

    return validate


@pytest.fixture(scope="module")
def scripted(launch_for_module, tmp_path_factory):
    return launch_for_module("--max-total-tokens", "16k", model=scripted_checkpoint(tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v1/chat/completions", CHAT | USAGE | {"n": 2, "logprobs": True, "top_logprobs": 2}),
        ("/v1/chat/completions", CHAT | {"max_tokens": 11}),
        ("/v1/chat/completions", CHAT | {"tools": None, "stop": "look"}),
        ("/v1/completions", COMPLETION),
        ("/v1/completions", COMPLETION | USAGE | {"n": 2, "logprobs": 2}),
        ("/v1/responses", RESPONSE),
        ("/v1/responses", RESPONSE | {"max_output_tokens": 11, "instructions": "Be brief.", "metadata": {"a": "b"}}),
        ("/v1/responses", RESPONSE | {"tool_choice": {"type": "function", "name": "weather"}}),
        ("/v1/responses", {"input": "Rain?", "text": {"format": FORMAT}}),
        ("/v1/responses", {"input": "Rain?", "reasoning": {"effort": "none"}, "temperature": 0, "top_p": 0.5}),
    ],
)
def test_replies_and_chunks(validate, scripted, route, body):
    whole, chunk = SCHEMAS[route]
    validate(whole, scripted.http.post(route, json=body).raise_for_status().json())
    events = list(scripted.events(route, body))
    assert len(events) > 1 or route == "/v1/completions"
    for event in events:
        if route == "/v1/completions":
            # The schema has no chunk of its own for completions, so it lacks the nulls that OpenAI's chunks hold.
            choices = [choice | {"finish_reason": choice["finish_reason"] or "stop"} for choice in event["choices"]]
            event = {key: value for key, value in event.items() if (key, value) != ("usage", None)}
            event["choices"] = choices
        validate(chunk, event)


def test_models_and_errors(validate, scripted):
    validate("ListModelsResponse", scripted.http.get("/v1/models").json())
    validate("Model", scripted.http.get(f"/v1/models/{scripted.model}").json())
    for route in SCHEMAS:
        validate("Error", scripted.http.post(route, json={"temperature": -1}).json()["error"])

"""OpenAI's and Anthropic's SDKs against the real model, whose template knows no tools."""

import json

import anthropic
import openai
import pydantic
import pytest

QUESTION = {"role": "user", "content": "What is the temperature in Paris?"}
CAPITAL = {"role": "user", "content": "What is the capital of France?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": "Gives the temperature in a city."}
GREEDY = {"extra_body": {"temperature": 0}, "model": "any"}


class Capital(pydantic.BaseModel):
    city: str


def get_temperature(city):
    return f"The temperature in {city} is 37 degrees."


@pytest.fixture
def openai_client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def anthropic_client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def test_a_chat_agent_calls_a_tool_and_uses_its_result(openai_client):
    ask = {**GREEDY, "max_tokens": 40, "tools": [{"type": "function", "function": {**FUNCTION, "parameters": CITY}}]}
    create = openai_client.chat.completions.create
    (choice,) = create(**ask, messages=[QUESTION], tool_choice="required", parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": get_temperature(**json.loads(call.function.arguments)),
    }
    assert "37" in create(**ask, messages=[QUESTION, choice.message, result]).choices[0].message.content


def test_a_responses_agent_calls_a_tool_and_uses_its_result(openai_client):
    ask = {**GREEDY, "max_output_tokens": 40, "tools": [{"type": "function", **FUNCTION, "parameters": CITY}]}
    named = {"type": "function", "name": FUNCTION["name"]}
    with openai_client.responses.stream(**ask, input=[QUESTION], tool_choice=named) as stream:
        (call,) = stream.get_final_response().output
    output = get_temperature(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    answer = openai_client.responses.create(**ask, input=[QUESTION, call, result]).output_text
    assert "Paris is 37" in answer


def test_a_messages_agent_calls_a_tool_and_uses_its_result(anthropic_client):
    ask = {**GREEDY, "max_tokens": 40, "tools": [{**FUNCTION, "input_schema": CITY}]}
    named = {"type": "tool", "name": FUNCTION["name"]}
    with anthropic_client.messages.stream(**ask, messages=[QUESTION], tool_choice=named) as stream:
        reply = stream.get_final_message()
    (call,) = reply.content
    assert reply.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_temperature(**call.input)}
    history = [QUESTION, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    assert "Paris is 37" in anthropic_client.messages.create(**ask, messages=history).content[0].text


def test_both_sdks_stream_the_same_answer_and_count_the_same_tokens(openai_client, anthropic_client):
    with openai_client.responses.stream(**GREEDY, input=[CAPITAL], max_output_tokens=40) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    with anthropic_client.messages.stream(**GREEDY, messages=[CAPITAL], max_tokens=40) as stream:
        assert "".join(stream.text_stream) == "".join(deltas) == response.output_text
        assert stream.get_final_message().stop_reason == "end_turn"
    assert "Paris" in response.output_text
    counted = anthropic_client.messages.count_tokens(model="any", messages=[CAPITAL])
    assert counted.input_tokens == response.usage.input_tokens


def test_both_sdks_parse_an_answer_into_a_class(openai_client, anthropic_client):
    response = openai_client.responses.parse(**GREEDY, input=[CAPITAL], text_format=Capital, max_output_tokens=40)
    message = anthropic_client.messages.parse(**GREEDY, messages=[CAPITAL], output_format=Capital, max_tokens=40)
    assert response.output_parsed == message.parsed_output == Capital(city="Paris")

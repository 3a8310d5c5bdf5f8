"""A known reply of reasoning, text and two calls, as the SDKs of all four dialects see it, whole and streamed."""

import json

import anthropic
import ollama
import openai
import pytest
from support.scripted import SCRIPT, scripted_checkpoint

from ledgerserve.frontend.body import convert
from ledgerserve.server.ollama.body import OllamaChatRequest

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NOTHING = {"type": "object", "properties": {}}
SCHEMAS = {"weather": CITY, "now": NOTHING}
QUESTION = {"role": "user", "content": "Rain?"}
REASONING, TEXT = "They ask about rain.", "I will look it up 🌧"
CALLS = [("weather", '{"city": "Tromsø"}'), ("now", "{}")]
INSIDE_ARGUMENTS, CUT_ARGUMENTS = 11, '{"city": "Tro'

CHAT_TOOLS = [{"type": "function", "function": {"name": name, "parameters": s}} for name, s in SCHEMAS.items()]
CHAT = {"model": "any", "messages": [QUESTION], "tools": CHAT_TOOLS}
RESPONSE_TOOLS = [{"type": "function", "name": name, "parameters": s} for name, s in SCHEMAS.items()]
RESPONSE = {"model": "any", "input": [QUESTION], "tools": RESPONSE_TOOLS}
MESSAGE_TOOLS = [{"name": name, "input_schema": s} for name, s in SCHEMAS.items()]
MESSAGE = {"model": "any", "messages": [QUESTION], "tools": MESSAGE_TOOLS, "thinking": {"type": "adaptive"}}


@pytest.fixture(scope="module")
def _scripted(launch_for_module, tmp_path_factory):
    model = scripted_checkpoint(tmp_path_factory.mktemp("scripted"))
    return launch_for_module("--max-total-tokens", "16k", "--cpu-threads", "1", model=model)


@pytest.fixture
def scripted(_scripted):
    yield _scripted
    _scripted.assert_balanced()
    assert "Traceback" not in _scripted.log


@pytest.fixture(scope="module")
def _clients(_scripted):
    options = {"api_key": "none", "max_retries": 0}
    with (
        openai.OpenAI(base_url=f"{_scripted.url}/v1", **options) as first,
        anthropic.Anthropic(base_url=_scripted.url, **options) as second,
    ):
        yield first, second


@pytest.fixture(params=["whole", "streamed"])
def streamed(request):
    return request.param == "streamed"


@pytest.fixture
def chat(scripted, _clients, streamed):
    def ask(**fields):
        if not streamed:
            return _clients[0].chat.completions.create(**CHAT | fields)
        with _clients[0].chat.completions.stream(**CHAT | fields, stream_options={"include_usage": True}) as stream:
            return stream.until_done().current_completion_snapshot

    return ask


@pytest.fixture
def respond(scripted, _clients, streamed):
    def ask(**fields):
        if not streamed:
            return _clients[0].responses.create(**RESPONSE | fields)
        with _clients[0].responses.stream(**RESPONSE | fields) as stream:
            return list(stream)[-1].response

    return ask


@pytest.fixture
def message(scripted, _clients, streamed):
    def ask(**fields):
        if not streamed:
            return _clients[1].messages.create(**MESSAGE | {"max_tokens": 50} | fields)
        with _clients[1].messages.stream(**MESSAGE | {"max_tokens": 50} | fields) as stream:
            return stream.get_final_message()

    return ask


def chat_calls(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


def test_the_parsers_are_detected_from_the_model(scripted):
    info = scripted.http.get("/model_info").json()
    assert (info["tool_call_parser"], info["reasoning_parser"]) == ("hermes", "qwen3")


def test_chat_splits_each_choice_into_reasoning_text_and_calls(chat):
    reply = chat(n=2, logprobs=True)
    for choice in reply.choices:
        assert (choice.message.reasoning_content, choice.message.content) == (REASONING, TEXT)
        assert (chat_calls(choice), choice.finish_reason) == (CALLS, "tool_calls")
        assert [entry.token for entry in choice.logprobs.content] == [*SCRIPT, "<|im_end|>"]
    assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 4
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2 * (SCRIPT.index("</think>") + 1)


def test_only_the_first_delta_of_a_call_has_its_id_type_and_name(scripted):
    deltas = [event["choices"][0]["delta"] for event in scripted.events("/v1/chat/completions", CHAT)]
    for index, (name, arguments) in enumerate(CALLS):
        first, *rest = [call for delta in deltas for call in delta.get("tool_calls", ()) if call["index"] == index]
        assert (first["type"], first["id"][:5], first["function"]["name"]) == ("function", "call_", name)
        assert all(call.keys() == {"index", "function"} and "name" not in call["function"] for call in rest)
        assert "".join(call["function"]["arguments"] for call in (first, *rest)) == arguments


def test_there_is_at_most_one_call_when_so_asked(chat, respond, message):
    (choice,) = chat(parallel_tool_calls=False).choices
    assert (chat_calls(choice), choice.finish_reason) == (CALLS[:1], "tool_calls")
    assert [item.type for item in respond(parallel_tool_calls=False).output][2:] == ["function_call"]
    blocks = message(tool_choice={"type": "auto", "disable_parallel_tool_use": True}).content
    assert [block.type for block in blocks][2:] == ["tool_use"]


def test_a_strict_tool_lets_the_model_reason_and_speak_with_its_own_marker_tokens(chat):
    strict = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
    (choice,) = chat(tools=[strict], parallel_tool_calls=False).choices
    assert (choice.message.reasoning_content, choice.message.content) == (REASONING, TEXT)
    assert (chat_calls(choice), choice.finish_reason) == (CALLS[:1], "tool_calls")


def test_a_forced_call_follows_the_reasoning_at_once(chat):
    (choice,) = chat(tool_choice={"type": "function", "function": {"name": "weather"}}).choices
    assert (choice.message.reasoning_content, choice.message.content or "") == (REASONING, "")
    assert (chat_calls(choice), choice.finish_reason) == (CALLS[:1], "tool_calls")


def test_reasoning_is_turned_off_in_each_dialects_way(chat, respond, message):
    assert not chat(reasoning_effort="none").choices[0].message.model_extra.get("reasoning_content")
    assert respond(reasoning={"effort": "none"}).output[0].content[0].text == TEXT
    assert message(thinking=anthropic.omit).content[0].text == TEXT


def test_a_cut_chat_call_ends_by_length_and_can_be_sent_back(chat):
    (choice,) = chat(max_tokens=INSIDE_ARGUMENTS).choices
    assert (chat_calls(choice), choice.finish_reason) == ([("weather", CUT_ARGUMENTS)], "length")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Bad arguments."}
    assert chat_calls(chat(messages=[QUESTION, choice.message.to_dict(), result]).choices[0]) == CALLS


def test_a_call_cut_by_a_stop_string_is_not_reported_as_made(chat):
    (choice,) = chat(stop="msø").choices
    assert (chat_calls(choice), choice.finish_reason) == ([("weather", CUT_ARGUMENTS)], "stop")


def test_a_response_has_an_item_for_reasoning_text_and_each_call(respond):
    response = respond()
    reasoning, text, *calls = response.output
    assert (reasoning.content[0].text, text.content[0].text) == (REASONING, TEXT)
    assert [(call.name, call.arguments) for call in calls] == CALLS
    assert {response.status, *(item.status for item in response.output)} == {"completed"}
    assert len({item.id for item in response.output}) == 4
    assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (len(SCRIPT) + 1, 4)


def test_response_events_are_numbered_and_their_deltas_spell_each_item(scripted):
    events = list(scripted.events("/v1/responses", RESPONSE))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[0]["response"]["output"]) == ("response.created", [])
    for index, text in enumerate([REASONING, TEXT, *(arguments for _, arguments in CALLS)]):
        added, *between, done = [event for event in events if event.get("output_index") == index]
        assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
        assert done["item"] == events[-1]["response"]["output"][index]
        assert {event["item_id"] for event in between} == {added["item"]["id"]}
        assert "".join(event.get("delta", "") for event in between) == text


def test_a_cut_response_is_incomplete_and_can_be_sent_back(respond):
    response = respond(max_output_tokens=INSIDE_ARGUMENTS)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]
    result = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "Bad arguments."}
    assert respond(input=[QUESTION, *response.output, result]).status == "completed"


def test_a_message_has_a_block_for_thinking_text_and_each_call(message):
    reply = message()
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == (REASONING, TEXT, "tool_use")
    assert [(call.name, call.input) for call in calls] == [(name, json.loads(values)) for name, values in CALLS]
    assert (reply.id[:4], reply.usage.output_tokens) == ("msg_", len(SCRIPT) + 1)


def test_a_cut_message_ends_by_max_tokens_and_can_be_sent_back(message):
    reply = message(max_tokens=INSIDE_ARGUMENTS)
    assert (reply.stop_reason, reply.content[-1].input) == ("max_tokens", {})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": reply.content[-1].id}]}
    assert (
        message(messages=[QUESTION, {"role": "assistant", "content": reply.content}, result]).stop_reason == "tool_use"
    )


def test_a_stop_sequence_is_named(message):
    reply = message(stop_sequences=["never", "k it"])
    assert (reply.content[-1].text, reply.stop_reason, reply.stop_sequence) == ("I will loo", "stop_sequence", "k it")


def test_a_final_assistant_message_is_continued(message):
    reply = message(messages=[QUESTION, {"role": "assistant", "content": "I will look"}])
    assert reply.content[0].text == " it up 🌧"


def test_one_history_makes_one_prompt_in_every_dialect(scripted):
    name, arguments = CALLS[0]
    calls = [{"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}]
    chat = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "reasoning_content": REASONING, "content": TEXT, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "Wet."},
        {"role": "user", "content": "And\ntomorrow?"},
    ]
    items = [
        QUESTION,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": REASONING}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": TEXT}]},
        {"type": "function_call", "call_id": "c1", "name": name, "arguments": arguments},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "Wet."}]},
        {"role": "user", "content": [{"type": "input_text", "text": text} for text in ("And", "tomorrow?")]},
    ]
    said = [
        {"type": "thinking", "thinking": REASONING, "signature": ""},
        {"type": "text", "text": TEXT},
        {"type": "tool_use", "id": "c1", "name": name, "input": json.loads(arguments)},
    ]
    heard = [{"type": "tool_result", "tool_use_id": "c1", "content": "Wet."}, {"type": "text", "text": "And"}]
    turns = [QUESTION, *({"role": r, "content": c} for r, c in [("assistant", said), ("user", heard)])]
    turns.append({"role": "user", "content": "tomorrow?"})
    anthropic_body = MESSAGE | {"system": [{"type": "text", "text": "Be brief."}], "messages": turns, "max_tokens": 1}

    def post(route, body):
        return scripted.http.post(route, json=body).raise_for_status().json()

    size = post("/v1/chat/completions", CHAT | {"messages": chat})["usage"]["prompt_tokens"]
    # Only the same tokens hit the cache, which holds the prompt's whole pages.
    cached = (size - 1) // 16 * 16
    usage = post("/v1/responses", RESPONSE | {"instructions": "Be brief.", "input": items})["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (size, cached)
    usage = post("/v1/messages", anthropic_body)["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (size - cached, cached)
    assert post("/v1/messages/count_tokens", anthropic_body) == {"input_tokens": size}


def test_old_functions_get_one_old_call(chat):
    (choice,) = chat(tools=[], functions=[tool["function"] for tool in CHAT_TOOLS]).choices
    call = choice.message.function_call
    assert (choice.finish_reason, (call.name, call.arguments)) == ("function_call", CALLS[0])
    assert not choice.message.tool_calls


def test_reasoning_can_be_excluded(chat):
    (choice,) = chat(extra_body={"reasoning": {"exclude": True}}).choices
    assert choice.message.content == TEXT and not choice.message.to_dict().get("reasoning_content")


@pytest.mark.parametrize(
    ("stop", "tokens"), [(None, SCRIPT[5:7]), ("look it!", SCRIPT[5:7]), ("up", SCRIPT[5:7]), (" it", SCRIPT[5:6])]
)
def test_a_responses_text_has_the_logprobs_of_its_own_tokens(respond, stop, tokens):
    response = respond(include=["message.output_text.logprobs"], extra_body={"stop": stop})
    assert [entry.token for entry in response.output[1].content[0].logprobs] == tokens
    plain = respond(extra_body={"stop": stop})
    assert (response.output_text, len(response.output)) == (plain.output_text, len(plain.output))
    assert response.usage.output_tokens_details == plain.usage.output_tokens_details


def ollama_chat(server, streamed, messages=(QUESTION,), **fields):
    reply = ollama.Client(server.url).chat("any", messages, tools=CHAT_TOOLS, stream=streamed, **fields)
    parts = list(reply) if streamed else [reply]
    said = ["".join(getattr(part.message, field) or "" for part in parts) for field in ("thinking", "content")]
    return *said, [call for part in parts for call in part.message.tool_calls or ()], parts[-1]


def test_ollama_gets_reasoning_text_and_whole_calls(scripted, streamed):
    thinking, content, calls, last = ollama_chat(scripted, streamed)
    assert (thinking, content, last.done_reason) == (REASONING, TEXT, "stop")
    assert [(call.function.name, call.function.arguments) for call in calls] == [(n, json.loads(a)) for n, a in CALLS]
    *_, calls, last = ollama_chat(scripted, streamed, options={"num_predict": INSIDE_ARGUMENTS})
    assert (calls, last.done_reason) == ([], "length")
    assert {"tools", "thinking"} <= set(ollama.Client(scripted.url).show("any").capabilities)


def test_ollamas_results_answer_their_calls_by_name(scripted):
    calls = ollama_chat(scripted, False)[2]
    results = [{"role": "tool", "tool_name": name, "content": name} for name in ("now", "weather")]
    body = {"messages": [QUESTION, {"role": "assistant", "tool_calls": [c.model_dump() for c in calls]}, *results]}
    first, second = (call.id for call in convert(body, OllamaChatRequest).conversation().messages[1].tool_calls)
    assert [one.tool_call_id for one in convert(body, OllamaChatRequest).conversation().messages[2:]] == [second, first]
    assert ollama_chat(scripted, False, body["messages"])[3].done

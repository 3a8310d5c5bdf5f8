"""What coding agents send: the tools that they run, their kinds of content, and what changes between their turns."""

import base64
import json
import random
import re
import uuid

import anthropic
import openai
import pydantic
import pytest

from ledgerserve.frontend.body import convert
from ledgerserve.frontend.chat.conversation import Message
from ledgerserve.server.anthropic.body import MessagesBody
from ledgerserve.server.anthropic.context_edits import CLEARED
from ledgerserve.server.openai.chat_body import ChatRequest
from ledgerserve.server.openai.custom_tools import InputReader, input_of
from ledgerserve.server.openai.responses_body import ResponsesBody

USER = {"role": "user", "content": "Hi"}
GRAMMAR = {"syntax": "lark", "definition": 'start: "say \\"" /[ab]{3}/ "\\"\\né"'}
SAID = r'say "[ab]{3}"\né'
NOW, LATER = ({"type": "function", "name": name, "description": f"About {name}."} for name in ("now", "later"))
SEARCH = {"type": "tool_search", "execution": "client"}
HEADER = "x-anthropic-billing-header: cc_version=2.1.1; cch={};"


@pytest.fixture
def client(tiny_server):
    with openai.OpenAI(base_url=f"{tiny_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(tiny_server):
    with anthropic.Anthropic(base_url=tiny_server.url, api_key="none", max_retries=0) as client:
        yield client


def responses(*items, **fields):
    return convert({"input": list(items), **fields}, ResponsesBody).as_conversation()[0]


def messages(*turns, **fields):
    return convert({"messages": list(turns), "max_tokens": 1, **fields}, MessagesBody).as_conversation()


def chat(*turns, **fields):
    return convert({"messages": list(turns), **fields}, ChatRequest).conversation()


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def names(tools):
    return [tool.name for tool in tools]


def test_responses_calls_a_custom_tool_in_its_grammar_and_takes_the_result(client):
    tool = {"type": "custom", "name": "say", "format": {"type": "grammar", **GRAMMAR}}
    ask = {"model": "any", "tools": [{"type": "namespace", "name": "voice", "description": "", "tools": [tool]}]}
    forced = ask | {"input": "Hi", "tool_choice": {"type": "custom", "name": "say"}, "temperature": 0}
    with client.responses.stream(**forced) as stream:
        events = list(stream)
    (call,), (whole,) = events[-1].response.output, client.responses.create(**forced).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "voice", "say", whole.input)
    assert re.fullmatch(SAID, call.input)
    assert "".join(e.delta for e in events if e.type == "response.custom_tool_call_input.delta") == call.input
    assert [e.input for e in events if e.type == "response.custom_tool_call_input.done"] == [call.input]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Said."}
    _, said, answer = responses(USER, call.to_dict(), result, **ask).messages
    assert [(c.name, json.loads(c.arguments)) for c in said.tool_calls] == [("voice__say", {"input": call.input})]
    assert answer == Message("tool", "Said.", tool_call_id=call.call_id)


def test_chat_calls_a_custom_tool_in_its_grammar(client, tiny_server):
    tool = {"type": "custom", "custom": {"name": "say", "format": {"type": "grammar", "grammar": GRAMMAR}}}
    choice = {"type": "custom", "custom": {"name": "say"}}
    ask = {"model": "any", "messages": [USER], "tools": [tool], "tool_choice": choice, "temperature": 0}
    (call,) = client.chat.completions.create(**ask).choices[0].message.tool_calls
    assert (call.type, call.custom.name) == ("custom", "say")
    assert re.fullmatch(SAID, call.custom.input)
    deltas = [event["choices"][0]["delta"] for event in tiny_server.events("/v1/chat/completions", ask)]
    assert "".join(one["custom"]["input"] for d in deltas for one in d.get("tool_calls", ())) == call.custom.input
    (said,) = chat({"role": "assistant", "tool_calls": [call.to_dict()]}).messages[0].tool_calls
    assert json.loads(said.arguments) == {"input": call.custom.input}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": 'a\n"\\u🌧é', "more": "b"}), 'a\n"\\u🌧é'),
        (r'{ "input" : "\d \uZ \ud83d!"}', "\\d \\uZ \ufffd!"),
        (r'{"input": "\ud83d\ud83c\udf27 \ud83d\u12 a"}', "\ufffd🌧 \ufffd\\u12 a"),
        ('{"input": "cut\\', "cut"),
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_custom_input_is_the_same_however_it_is_cut(arguments, text):
    rng = random.Random(1)
    assert input_of(arguments) == text
    for size in (1, 2, 3, 7):
        reader, at, read = InputReader(), 0, ""
        while at < len(arguments):
            read += reader.feed(arguments[at : (at := at + rng.randint(1, size))])
        assert read + reader.feed("", last=True) == text


@pytest.mark.parametrize(
    ("tool", "arguments", "output", "result"),
    [
        ({"type": "local_shell"}, {"command": ["ls"], "timeout_ms": 5}, {"output": "a"}, "a"),
        (
            {"type": "shell", "environment": {"type": "local"}},
            {"commands": ["ls"]},
            {"output": [{"stdout": "a", "stderr": "b", "outcome": {"type": "exit", "exit_code": 2}}]},
            "a\nb\nExit code: 2",
        ),
        ({"type": "apply_patch"}, {"type": "delete_file", "path": "a"}, {"status": "failed"}, "Failed."),
        (SEARCH, {"query": "time"}, {"tools": []}, "No tools were found."),
    ],
    ids=["local_shell", "shell", "apply_patch", "tool_search"],
)
def test_a_built_in_tools_call_is_the_sdks_item_and_comes_back_unchanged(client, tool, arguments, output, result):
    kind = tool["type"]
    _, offered = convert({"input": "Hi", "tools": [tool]}, ResponsesBody).as_conversation()
    item = offered[kind].item(json.dumps(arguments)) | {"id": "1", "call_id": "c", "status": "completed"}
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseOutputItem)
    assert adapter.validate_python(item).type == f"{kind}_call"
    answer = {"type": "tool_search_output" if tool is SEARCH else f"{kind}_call_output", "call_id": "c", **output}
    _, said, answered = responses(USER, item, answer, tools=[tool]).messages
    assert [(call.name, json.loads(call.arguments)) for call in said.tool_calls] == [(kind, arguments)]
    assert answered == Message("tool", result, tool_call_id="c")
    forced = {"tools": [tool], "tool_choice": {"type": kind}, "max_output_tokens": 80, "temperature": 0}
    assert client.responses.create(model="any", input="Hi", **forced).output[0].type == f"{kind}_call"


def test_tools_that_join_later_are_callable_and_leave_the_prompts_start_alone():
    tools = [SEARCH, LATER | {"defer_loading": True}, {"type": "web_search", "external_web_access": False}]
    assert names(responses(USER, tools=tools).callable_tools) == ["tool_search"]
    for kind in ("tool_search_output", "additional_tools"):
        found = responses(USER, {"type": kind, "tools": [LATER]}, tools=tools)
        assert (names(found.tools), names(found.callable_tools)) == (["tool_search"], ["tool_search", "later"])
        assert "About later." in found.messages[-1].content
    assert names(responses(USER, tools=[{"type": "tool_search"}, tools[1]]).tools) == ["later"]
    first = responses({"type": "additional_tools", "tools": [NOW]}, USER)
    assert (names(first.tools), first.messages) == (["now"], [Message("user", "Hi")])


def test_a_deadline_is_told_to_the_model():
    assert "noon" in responses(USER, {"type": "reasoning_deadline", "deadline": "noon"}).messages[-1].content


def test_the_last_configuration_update_holds():
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    assert responses(update, USER, reasoning={"effort": "high"}) == responses(USER, reasoning={"effort": "none"})


def test_truncation_drops_as_few_of_the_oldest_exchanges_as_it_must(client):
    def tokens(count, **fields):
        items = [USER | {"content": "Q" * 900}, {"role": "assistant", "content": "Yes"}] * count + [USER]
        ask = {"model": "any", "instructions": "Be brief.", "input": items, "max_output_tokens": 1}
        return client.responses.create(**ask, **fields).usage.input_tokens

    assert tokens(9, truncation="auto") == tokens(4) == tokens(4, truncation="auto")
    assert tokens(2500, truncation="auto") == tokens(4)  # Too long even to be counted.


def test_a_text_file_is_shown_in_both_of_openais_dialects():
    file = {"filename": "a.md", "file_data": "data:text/markdown;base64," + base64.b64encode("é".encode()).decode()}
    shown = [Message("user", "<file>\n<name>a.md</name>\né\n</file>")]
    assert chat(turn("user", {"type": "file", "file": file})).messages == shown
    assert responses(turn("user", {"type": "input_file", **file})).messages == shown


def test_chat_takes_hints_and_other_servers_switches_for_reasoning(client):
    ask = {"model": "any", "messages": [USER], "max_tokens": 4, "temperature": 0}
    hints = {"store": True, "verbosity": "low", "prediction": {"type": "content", "content": "a"}}
    assert client.chat.completions.create(**ask, **hints).choices == client.chat.completions.create(**ask).choices
    for off in (
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
        {"enable_thinking": False},
        {"think": False},
    ):
        assert chat(USER, **off).thinking is False
    assert chat(USER, reasoning={"effort": "low"}) == chat(USER, reasoning_effort="low")
    assert chat({"role": "assistant", "reasoning": "Hm"}).messages[0].reasoning == "Hm"


def test_chat_takes_other_servers_parts_and_prefixes():
    text = {"type": "output_text", "text": "Yes"}
    for thinking in ("Hm", [{"type": "text", "text": "Hm"}]):
        said = turn("assistant", {"type": "thinking", "thinking": thinking}, text)
        assert chat(said).messages == [Message("assistant", "Yes", "Hm")]
    for name in ("prefix", "partial"):
        assert chat(USER, said | {name: True}) == chat(USER, said, continue_final_message=True)
        assert not chat(said | {name: True}, USER).continue_final_message


def test_old_function_calls_are_paired_with_their_results():
    call = {"role": "assistant", "function_call": {"name": "now", "arguments": "{}"}}
    result = {"role": "function", "name": "now", "content": "Noon"}
    _, *old = chat(USER, call, result, call, result, functions=[{"name": "now"}]).messages
    assert [(one.role, one.content) for one in old] == [("assistant", ""), ("tool", "Noon")] * 2
    assert old[0].tool_calls[0].id == old[1].tool_call_id != old[2].tool_calls[0].id == old[3].tool_call_id


def test_documents_and_search_results_are_shown_in_a_turn_and_in_a_result():
    text = [{"type": "text", "text": "Rain."}]
    blocks = [
        {"type": "document", "title": "T", "context": "C", "source": {"type": "text", "data": "Sun."}},
        {"type": "document", "source": {"type": "content", "content": text}},
        {"type": "search_result", "title": "T", "source": "S", "content": text, "citations": {"enabled": True}},
    ]
    shown = (
        "<document>\n<title>T</title>\n<context>C</context>\nSun.\n</document>\n<document>\nRain.\n</document>\n"
        "<search_result>\n<title>T</title>\n<source>S</source>\nRain.\n</search_result>"
    )
    result = {"type": "tool_result", "tool_use_id": "1", "content": blocks}
    assert [message.content for message in messages(turn("user", result, *blocks)).messages] == [shown, shown]


def test_a_deferred_tool_is_defined_where_it_is_referred_to():
    tools = [{"name": "search"}, {"name": "later", "description": "About later.", "defer_loading": True}]
    assert names(messages(USER, tools=tools).callable_tools) == ["search"]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "later"}]}
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "later"}}
    for last in (turn("user", result), turn("system", added)):
        found = messages(USER, last, tools=tools)
        assert (names(found.tools), names(found.callable_tools)) == (["search"], ["search", "later"])
        assert "About later." in found.messages[-1].content
    removed = turn("system", added, added | {"type": "tool_removal"})
    assert names(messages(USER, removed, tools=tools).callable_tools) == ["search"]
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert names(messages(USER, tools=[hosted, *tools]).tools) == ["search", "later"]


def test_anthropics_client_tools_get_their_schemas():
    kinds = {"bash_20250124": "restart", "text_editor_20250728": "insert_text", "memory_20250818": "new_path"}
    for kind, argument in kinds.items():
        assert argument in messages(USER, tools=[{"type": kind, "name": "f"}]).tools[0].parameters["properties"]


def test_a_system_turn_can_expire_and_set_the_effort():
    note, effort = {"role": "system", "content": "Now", "clear_at": "next_user_message"}, {"effort": "low"}
    assert messages(USER, note).messages[-1] == Message("system", "Now")
    assert messages(USER, note, USER) == messages(USER, USER)
    assert messages(USER, {"role": "system", "output_config": effort}) == messages(USER, output_config=effort)


@pytest.mark.parametrize(("keep", "kept"), [(None, 1), ({"type": "thinking_turns", "value": 2}, 2), ("all", 3)])
def test_old_thinking_is_cleared_when_so_asked(keep, kept):
    history = [USER, turn("assistant", {"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"})] * 3
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    answers = messages(*history, USER, context_management=edits).messages[1::2]
    assert [answer.reasoning for answer in answers] == [""] * (3 - kept) + ["Hm"] * kept


def test_old_tool_uses_are_cleared_when_so_asked(claude):
    def history(results=(), inputs=()):
        turns = [USER]
        for id, name in enumerate("ffgff"):
            call = {"type": "tool_use", "id": str(id), "name": name, "input": {} if id in inputs else {"a": id}}
            result = {"type": "tool_result", "tool_use_id": str(id), "content": CLEARED if id in results else "Q" * 99}
            turns += [turn("assistant", call), turn("user", result)]
        return {"model": "any", "messages": turns}

    def edited(**edit):
        return history() | {"context_management": {"edits": [{"type": "clear_tool_uses_20250919", **edit}]}}

    def count(ask):
        return claude.beta.messages.count_tokens(**ask).input_tokens

    whole, early = count(history()), {"trigger": {"type": "tool_uses", "value": 4}}
    for edit, expected in [
        ({}, history()),
        ({"trigger": {"type": "input_tokens", "value": whole}}, history()),
        ({"trigger": {"type": "input_tokens", "value": whole - 1}}, history({0, 1})),
        (early | {"clear_at_least": {"type": "input_tokens", "value": 500}}, history()),
        (early | {"exclude_tools": ["g"], "clear_tool_inputs": True}, history({0}, {0})),
        (early | {"keep": {"type": "tool_uses", "value": 1}, "clear_tool_inputs": ["g"]}, history({0, 1, 2, 3}, {2})),
    ]:
        assert count(edited(**edit)) == count(expected), edit
    assert claude.beta.messages.count_tokens(**edited(**early)).context_management.original_input_tokens == whole
    with claude.beta.messages.stream(**edited(**early), max_tokens=1) as stream:
        replies = [stream.get_final_message(), claude.beta.messages.create(**edited(**early), max_tokens=1)]
    for reply in replies:
        (report,), used = reply.context_management.applied_edits, reply.usage
        assert report.cleared_tool_uses == 2
        assert used.input_tokens + used.cache_read_input_tokens == whole - report.cleared_input_tokens < whole


def test_responses_scores_each_token_of_its_text_as_chat_does(client):
    ask = {"model": "any", "temperature": 1, "top_logprobs": 2, "extra_body": {"seed": 1, "regex": "é🌧 [a-z ]{9}!"}}
    (choice,) = client.chat.completions.create(**ask, messages=[USER], logprobs=True).choices
    expected = [entry.to_dict() for entry in choice.logprobs.content[:-1]]
    with client.responses.stream(**ask, input="Hi") as stream:
        events = list(stream)
    deltas = [entry for event in events if event.type == "response.output_text.delta" for entry in event.logprobs]
    assert [entry.to_dict() for entry in deltas] == expected
    for response in (events[-1].response, client.responses.create(**ask, input="Hi")):
        assert [entry.to_dict() for entry in response.output[0].content[0].logprobs] == expected


def test_a_compaction_replaces_the_turns_before_it_unless_it_failed():
    def after(summary):
        answer = turn("assistant", {"type": "compaction", "content": summary}, {"type": "text", "text": "Yes"})
        return [message.content for message in messages(USER, answer, USER).messages]

    assert after("We met.") == ["<summary>\nWe met.\n</summary>", "Yes", "Hi"]
    assert after(None) == ["Hi", "Yes", "Hi"]


def test_the_billing_header_does_not_spoil_the_cache(claude):
    rules = {"type": "text", "text": uuid.uuid4().hex * 8}
    for number in range(2):
        system = [{"type": "text", "text": HEADER.format(number)}, rules]
        usage = claude.messages.create(model="any", system=system, messages=[USER], max_tokens=1).usage
    assert usage.input_tokens <= 16 < usage.cache_read_input_tokens


def test_the_billing_header_is_left_out_of_instructions_only_and_in_every_dialect():
    header, plain = HEADER.format(1), [Message("system", "Be brief."), Message("user", "Hi")]
    assert messages(USER, system=f"{header}\n\nBe brief.").messages == plain
    assert responses(USER, instructions=f"{header}\nBe brief.").messages == plain
    assert chat(*({"role": "system", "content": text} for text in (header, "Be brief.")), USER).messages == plain
    assert messages(USER | {"content": header}).messages == [Message("user", header)]


def test_messages_ends_at_the_context_and_says_so(claude):
    ask = {"model": "any", "messages": [USER | {"content": "Q" * 4060}], "extra_body": {"ignore_eos": True}}
    room = 4096 - claude.messages.count_tokens(model="any", messages=ask["messages"]).input_tokens
    with claude.beta.messages.stream(**ask, max_tokens=32_000) as stream:
        replies = [stream.get_final_message(), claude.messages.create(**ask, max_tokens=room + 1)]
    for reply in replies:
        assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", room)
    assert claude.messages.create(**ask, max_tokens=room).stop_reason == "max_tokens"

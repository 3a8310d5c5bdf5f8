"""What the Responses and Messages dialects refuse, and how each of them says so."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from support.dialects import paused

from ledgerserve.frontend.chat.conversation import MAX_TOOLS
from ledgerserve.server.anthropic.body import MessagesBody
from ledgerserve.server.openai.responses_body import ResponsesBody

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PLAIN = {
    RESPONSES: {"input": "Hello", "max_output_tokens": 4, "temperature": 0},
    MESSAGES: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "temperature": 0},
}
KEEP_EVERYTHING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
TOOL = {"type": "function", "name": "now"}


def from_user(*parts):
    return [{"role": "user", "content": list(parts)}]


def text_of(reply):
    blocks = reply.raise_for_status().json()
    return (blocks["output"][0] if "output" in blocks else blocks)["content"][0]["text"]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stored"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "stored"),
        ({"prompt": {"id": "pmpt_1"}, "input": None}, "prompt", "stored"),
        ({"background": True}, "background", "stored"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "item_reference"),
        ({"input": ""}, "input", "empty"),
        ({"input": [], "instructions": "Be brief."}, "input", "empty"),
        ({"input": [{"content": "Hello"}]}, "input[0].role", "required"),
        ({"input": [{"type": "computer_call"}]}, "input[0]", "computer_call"),
        ({"input": from_user({"type": "input_audio"})}, "input[0].content[0]", "input_audio"),
        ({"input": "long " * 5000}, "input", "context length"),
        ({"max_output_tokens": 5000}, "max_output_tokens", "context length"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "web_search"),
        ({"tools": [TOOL, TOOL]}, "tools", "Two tools"),
        ({"tools": [TOOL | {"name": 'a"b'}]}, "tools", "cannot name"),
        ({"tools": [TOOL | {"name": f"f{number}"} for number in range(MAX_TOOLS + 1)]}, "tools", str(MAX_TOOLS)),
        ({"tools": [TOOL | {"strict": True, "parameters": {"type": "array"}}]}, "tools[0].parameters", "object"),
        ({"tools": [TOOL], "tool_choice": TOOL | {"name": "later"}}, "tool_choice", "later"),
        ({"tool_choice": "required"}, "tool_choice", "empty"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "tools[0].environment", "auto"),
        ({"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "mcp"}]}]}, "tools[0].tools[0]", "mcp"),
        ({"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}, "input[0].tools[0]", "mcp"),
        ({"input": from_user({"type": "input_file", "file_id": "file_1"})}, "input[0].content[0]", "file"),
        ({"n": 2}, "n", "not supported"),
        ({"top_logprobs": 21}, "top_logprobs", "20"),
    ],
)
def test_responses_refuses_by_name_in_openais_shape(tiny_server, fields, param, cause):
    reply = tiny_server.http.post(RESPONSES, json=PLAIN[RESPONSES] | fields | {"stream": True})
    assert reply.status_code == 400, reply.text
    error = reply.json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"thread": {"id": "thread_1"}}, "`thread` needs stored state"),
        ({"container": "container_1"}, "`container` needs stored state"),
        ({"mcp_servers": [{"name": "files"}]}, "`mcp_servers`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`context_management.edits[0]`"),
        ({"messages": [], "system": "Be brief."}, "`messages` is empty"),
        ({"messages": from_user({"type": "video"})}, "`messages[0].content[0]` has the type 'video'"),
        ({"messages": from_user({"type": "tool_use"})}, "from the user"),
        ({"messages": from_user({"type": "tool_result"})}, "`messages[0].content[0].tool_use_id` is required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"messages": from_user({"type": "document", "source": {"type": "base64"}})}, "source` has the type 'base64'"),
        ({"messages": from_user({"type": "web_fetch_tool_result", "content": {}})}, "'web_fetch_tool_result'"),
        ({"tool_choice": {"type": "tool"}}, "`tool_choice.name` is required"),
    ],
)
@pytest.mark.parametrize("route", [MESSAGES, f"{MESSAGES}/count_tokens"])
def test_messages_refuses_by_name_in_anthropics_shape(tiny_server, route, fields, cause):
    reply = tiny_server.http.post(route, json=PLAIN[MESSAGES] | fields | {"stream": True})
    assert reply.status_code == 400, reply.text
    assert (reply.json()["type"], reply.json()["error"]["type"]) == ("error", "invalid_request_error")
    assert cause in reply.json()["error"]["message"]


def test_tokens_are_counted_beyond_the_context(tiny_server):
    body = PLAIN[MESSAGES] | {"system": "long " * 5000}
    assert tiny_server.http.post(MESSAGES, json=body).status_code == 400
    assert tiny_server.http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"] > 5000


@pytest.mark.parametrize(
    ("route", "body", "harmless"),
    [
        (RESPONSES, ResponsesBody, {"store": True, "background": False, "include": ["reasoning.encrypted_content"]}),
        (MESSAGES, MessagesBody, {"context_management": KEEP_EVERYTHING, "metadata": {"user_id": "someone"}}),
    ],
)
def test_nulls_and_what_agents_always_send_change_nothing(tiny_server, route, body, harmless):
    nulls = {field.name: None for field in msgspec.structs.fields(body)}
    replies = [tiny_server.http.post(route, json=extra | PLAIN[route]) for extra in ({}, nulls, harmless)]
    assert len(set(map(text_of, replies))) == 1


def test_only_an_allowed_tool_is_called(tiny_server):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [TOOL]}
    body = {"input": "Hello", "tools": [TOOL | {"name": "later"}, TOOL], "parallel_tool_calls": False}
    for _ in range(4):
        (call,) = tiny_server.http.post(RESPONSES, json=body | {"tool_choice": choice}).json()["output"]
        assert call["name"] == "now"


@pytest.mark.parametrize(("route", "ending"), [(RESPONSES, "response.failed"), (MESSAGES, "error")])
def test_an_aborted_stream_ends_in_its_dialects_error_event(tiny_server, route, ending):
    with paused(tiny_server), ThreadPoolExecutor(1) as pool:
        events = pool.submit(list, tiny_server.events(route, PLAIN[route]))
        tiny_server.wait_for(lambda stats: stats["waiting"])
        tiny_server.http.post("/abort_request", json={"abort_all": True})
    *_, last = events.result()
    assert last["type"] == ending
    assert "abort" in last.get("response", last)["error"]["message"].lower()

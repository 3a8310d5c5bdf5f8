"""The replies of every dialect, from a model that recites reasoning, text and tool calls."""

from concurrent.futures import ThreadPoolExecutor

from compatibility.replies import ask
from support.dialects import CHAT, COMPLETIONS, GENERATE, paused
from support.scripted import SCRIPT
from support.server import wait_until

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
# It fills pages, so that a second request finds them cached, and holds the answer, so that the drafter proposes it.
PROMPT = f"What is the weather in the north today? Answer in order, and count every page:{''.join(SCRIPT)}:"
TALK = [{"role": "user", "content": PROMPT}]

_FUNCTIONS = [{"name": name, "parameters": {"type": "object"}} for name in ("weather", "now")]
_ANTHROPIC_TOOLS = [{"name": one["name"], "input_schema": one["parameters"]} for one in _FUNCTIONS]
_DETAILS = {"return_token_ids": True, "return_cached_tokens_details": True, "routed_dp_rank": 0}
_SCORES = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [5], "return_text_in_logprobs": True}


def bodies(limit, stop=None, *, tools=False):
    common = {"temperature": 0, "max_tokens": limit}
    chat = common | _DETAILS | {"messages": TALK, "stop": stop, "logprobs": True, "top_logprobs": 2}
    params = {"temperature": 0, "max_new_tokens": limit, "stop": stop}
    native = {"text": PROMPT, "sampling_params": params, "return_prompt_token_ids": True, "routed_dp_rank": 0}
    responses = {"input": PROMPT, "temperature": 0, "max_output_tokens": limit}
    messages = common | {"messages": TALK, "stop_sequences": stop}
    if tools:
        return {
            CHAT: chat | {"tools": [{"type": "function", "function": one} for one in _FUNCTIONS]},
            RESPONSES: responses | {"tools": [{"type": "function", **one} for one in _FUNCTIONS]},
            MESSAGES: messages | {"tools": _ANTHROPIC_TOOLS},
        }
    completions = common | _DETAILS | {"prompt": PROMPT, "stop": stop, "logprobs": 2}
    return {CHAT: chat, COMPLETIONS: completions, GENERATE: native | _SCORES, RESPONSES: responses, MESSAGES: messages}


def _streamed(route, body):
    usage = {"stream_options": {"include_usage": True}} if route in (CHAT, COMPLETIONS) else {}
    return body | usage | {"stream": True}


def answers(server):
    """The ways to end share a case, so that a key is recorded once."""
    for cases in (bodies(32), bodies(3), bodies(32, ["look"]), bodies(32, tools=True)):
        for route, body in cases.items():
            yield from ask(server, "whole", route, body)
            yield from ask(server, "streamed", route, _streamed(route, body))
    native = bodies(32)[GENERATE]
    batch = native | {"text": [PROMPT, PROMPT], "logprob_start_len": 0}
    yield from ask(server, "batch", GENERATE, batch)
    yield from ask(server, "streamed batch", GENERATE, _streamed(GENERATE, batch))
    yield from ask(server, "whole", GENERATE, native, "PUT")
    yield from ask(server, "whole", f"{MESSAGES}/count_tokens", {"messages": TALK})
    for prefix in ("", "/v1"):
        yield from ask(server, "whole", f"{prefix}/tokenize", {"prompt": "Hi"})
        yield from ask(server, "whole", f"{prefix}/detokenize", {"tokens": [5]})


def errors(server):
    for route, body in bodies(3).items():
        yield from ask(server, "invalid", route, body | {"stream": "perhaps"})
        yield from ask(server, "wrong key", route, body, headers={"Authorization": "Bearer wrong"})
    yield from ask(server, "unknown", "/v1/models/none", method="GET")
    yield from ask(server, "unknown", "/no_such_route", method="GET")
    yield from _aborted(server)


def _aborted(server):
    cases = [("aborted", route, body) for route, body in bodies(3).items()]
    cases += [("aborted stream", route, _streamed(route, body)) for _, route, body in cases]
    with ThreadPoolExecutor(len(cases)) as pool, paused(server):
        asked = [pool.submit(ask, server, *case) for case in cases]
        wait_until(lambda: _waiting(server) + sum(one.done() for one in asked) >= len(cases))
        server.http.post("/abort_request", json={"abort_all": True})
    for one in asked:
        yield from one.result()


def _waiting(server):
    return sum(rank["waiting"] for rank in server.http.get("/ledger").json()["ranks"])

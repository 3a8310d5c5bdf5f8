"""One way to ask, and one shape of answer, for chat, completions and /generate, streamed or not."""

import contextlib
import json
from collections import defaultdict
from dataclasses import dataclass, field

import pytest

CHAT, COMPLETIONS, GENERATE = ROUTES = "/v1/chat/completions", "/v1/completions", "/generate"
every_route = pytest.mark.parametrize("route", ROUTES)
openai_routes = pytest.mark.parametrize("route", (CHAT, COMPLETIONS))
streamed_or_not = pytest.mark.parametrize("stream", (False, True), ids=("whole", "streamed"))

_NATIVE_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_NATIVE_TOP_LEVEL = ("stream", "rid", "priority", "cache_salt", "extra_key", "lora_path", "routed_dp_rank")


@dataclass
class Choice:
    text: str = ""
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    top: list = field(default_factory=list)  # The values of each position's alternatives.
    finish: str | None = None
    matched: object = None
    pieces: list = field(default_factory=list, compare=False)


@dataclass
class Answer:
    choices: list
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(compare=False)

    @property
    def only(self):
        (choice,) = self.choices
        return choice


def name_in(route, name):
    """What `route` calls a field, given OpenAI's name for it."""
    if name == "prompt":
        return {CHAT: "messages", COMPLETIONS: "prompt", GENERATE: "text"}[route]
    if route != GENERATE or name in _NATIVE_TOP_LEVEL:
        return name
    return f"sampling_params.{_NATIVE_NAMES.get(name, name)}"


def body_for(route, prompt="Hello there", *, top=None, **fields):
    """Greedy and short unless told otherwise. `top` asks for logprobs with that many alternatives."""
    fields = {"temperature": 0, "max_tokens": 12, **fields}
    if route == GENERATE:
        outer = {name: fields.pop(name) for name in _NATIVE_TOP_LEVEL if name in fields}
        params = {_NATIVE_NAMES.get(name, name): value for name, value in fields.items()}
        scored = {"return_logprob": top is not None, "top_logprobs_num": top}
        return {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": params} | scored | outer
    if route == COMPLETIONS:
        return {"prompt": prompt, "logprobs": top, **fields}
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {"messages": messages, "logprobs": top is not None, "top_logprobs": top, **fields}


def post(server, route, body):
    """Written by Python's encoder, which lets NaN and lone surrogates through, as real clients do."""
    return server.http.post(route, content=json.dumps(body), headers={"Content-Type": "application/json"})


@contextlib.contextmanager
def paused(server):
    server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    try:
        yield
    finally:
        server.http.post("/continue_generation").raise_for_status()


def backtracking(server):
    """The fields of a request that is accepted, and then fails because its stop takes too long to match."""
    (letter,) = post(server, "/tokenize", {"prompt": "Q"}).json()["tokens"]
    return {"logit_bias": {str(letter): 100}, "max_tokens": 300, "stop_regex": r"(Q|QQ)+\1(?!Q)\1[^Q]"}


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def events_of(reply):
    """The events of a whole stream, whose framing must be exact."""
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    *frames, done, rest = reply.content.decode().split("\n\n")
    frames = [frame for frame in frames if frame]  # The others kept a slow stream alive.
    assert (done, rest) == ("data: [DONE]", "")
    assert all(frame.startswith("data: ") and len(frame.splitlines()) == 1 for frame in frames)
    return [strict_json(frame[6:]) for frame in frames]


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def ask(server, route, prompt="Hello there", *, stream=False, **fields):
    body = body_for(route, prompt, stream=stream, **fields)
    if route != GENERATE:
        body |= {"return_token_ids": True, "stream_options": {"include_usage": True} if stream else None}
    reply = post(server, route, body)
    assert reply.status_code == 200, reply.text
    parts = events_of(reply) if stream else [strict_json(reply.text)]
    return _read_native(parts) if route == GENERATE else _read_openai(parts)


def _read_openai(parts):
    choices = defaultdict(Choice)
    for part in (choice for chunk in parts for choice in chunk["choices"]):
        choice = choices[part["index"]]
        assert choice.finish is None, "a choice went on after its end"
        message = part.get("delta", part.get("message"))
        choice.pieces.append(part["text"] if message is None else message.get("content") or "")
        choice.text += choice.pieces[-1]
        choice.token_ids += part.get("token_ids", [])
        choice.finish, choice.matched = part["finish_reason"], part.get("matched_stop")
        if (scores := part["logprobs"]) and message is None:
            choice.logprobs += scores["token_logprobs"]
            choice.top += [top and list(top.values()) for top in scores["top_logprobs"]]
        elif scores:
            choice.logprobs += [entry["logprob"] for entry in scores["content"]]
            choice.top += [[other["logprob"] for other in entry["top_logprobs"]] for entry in scores["content"]]
    usage = parts[-1]["usage"]
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    counts = usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    return Answer([choices[index] for index in range(len(choices))], *counts)


def _read_native(parts):
    replies = [{"index": at, **reply} for at, reply in enumerate(parts[0])] if isinstance(parts[0], list) else parts
    choices, counts = defaultdict(Choice), {}
    for reply in replies:
        index, meta = reply.get("index", 0), reply["meta_info"]
        choice, ending = choices[index], meta["finish_reason"] or {}
        assert choice.finish is None, "a choice went on after its end"
        assert reply["text"].startswith(choice.text), "text that was sent was taken back"
        choice.pieces.append(reply["text"][len(choice.text) :])
        choice.text, choice.token_ids = reply["text"], reply["output_ids"]
        choice.logprobs = [entry[0] for entry in meta.get("output_token_logprobs", [])]
        choice.top = [[entry[0] for entry in top] for top in meta.get("output_top_logprobs", [])]
        choice.finish, choice.matched = ending.get("type"), ending.get("matched")
        counts[index] = meta
    completion_tokens = sum(meta["completion_tokens"] for meta in counts.values())
    in_order = [choices[index] for index in range(len(choices))]
    return Answer(in_order, counts[0]["prompt_tokens"], completion_tokens, counts[0]["cached_tokens"])

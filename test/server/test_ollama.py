"""Ollama's Python client, against what the OpenAI routes say to the same request."""

import json
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest
from support.dialects import paused

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "num_predict": 12}


def openai_choice(server, route="chat/completions", **body):
    reply = server.http.post(f"/v1/{route}", json={"temperature": 0, "max_tokens": 12} | body).json()
    return reply["choices"][0], reply["usage"]


def test_chat_and_generate_give_the_same_answer_whole_and_streamed(tiny_server):
    client, system = ollama.Client(tiny_server.url), [{"role": "system", "content": "Be brief."}]
    sampling = {"temperature": 0.9, "seed": 4, "top_k": 30, "top_p": 0.9, "repeat_penalty": 1.2}
    choice, usage = openai_choice(tiny_server, messages=system + QUESTION, logprobs=True, top_logprobs=2, **sampling)
    asked = {"options": GREEDY | sampling | {"num_ctx": 2048}, "logprobs": True, "top_logprobs": 2, "keep_alive": "5m"}
    prompt = {"prompt": QUESTION[0]["content"], "system": "Be brief."}
    for parts in (
        [client.chat("any", system + QUESTION, **asked)],
        list(client.chat("any", system + QUESTION, stream=True, **asked)),
        [client.generate("any", **prompt, **asked)],
        list(client.generate("any", **prompt, stream=True, **asked)),
    ):
        text, last = (
            "".join(part.get("response") or part.get("message", {}).get("content", "") for part in parts),
            parts[-1],
        )
        assert text == choice["message"]["content"] and [part.done for part in parts[:-1]] == [False] * (len(parts) - 1)
        scores = [(one.logprob, len(one.top_logprobs)) for part in parts for one in part.logprobs or ()]
        assert scores == [(one["logprob"], 2) for one in choice["logprobs"]["content"]]
        assert (last.model, last.done, last.done_reason) == ("any", True, choice["finish_reason"])
        assert (last.prompt_eval_count, last.eval_count) == (usage["prompt_tokens"], usage["completion_tokens"])
        assert last.total_duration == last.load_duration + last.prompt_eval_duration + last.eval_duration


def test_raw_continues_a_prompt(tiny_server):
    reply = ollama.Client(tiny_server.url).generate("any", "1, 2,", raw=True, options=GREEDY)
    assert reply.response == openai_choice(tiny_server, "completions", prompt="1, 2,")[0]["text"] and not reply.context


def test_a_real_model_keeps_a_context_follows_a_schema_and_stops(server):
    client = ollama.Client(server.url)
    first = client.generate("any", "My name is Zelda.", options=GREEDY)
    second = client.generate("any", "What is my name?", context=first.context, options=GREEDY)
    assert second.context[: len(first.context)] == first.context and len(first.context) > first.prompt_eval_count
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    assert json.loads(client.chat("any", QUESTION, format=schema, options={"temperature": 0}).message.content) == {
        "city": "Paris"
    }
    stopped = client.chat("any", QUESTION, options=GREEDY | {"stop": ["Paris"], "num_predict": -1, "seed": -1})
    assert (stopped.message.content, stopped.done_reason) == ("The capital of France is ", "stop")


def test_the_model_is_listed_shown_and_already_loaded(tiny_server):
    client = ollama.Client(tiny_server.url)
    (listed,), shown = client.list().models, client.show(tiny_server.model)
    assert (
        (listed.model, listed.details.family)
        == (tiny_server.model, "llama")
        == (client.ps().models[0].name, shown.details.family)
    )
    assert (
        shown.modelinfo["llama.context_length"] == tiny_server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    )
    assert shown.capabilities == ["completion", "tools"] and "<|im_start|>" in shown.template
    assert client.chat("any").done_reason == client.generate("any").done_reason == "load"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"mirostat": 2}}, "`options.mirostat`"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "`options.repeat_last_n`"),
        ({"options": {"top_p": 7}}, "`options.top_p`"),
        ({"suffix": "end"}, "`suffix`"),
        ({"raw": True, "system": "Be brief."}, "`system`"),
        ({"context": [10**6]}, "`context`"),
        ({"prompt": "", "keep_alive": 0}, "--sleep-after-idle"),
        ({"prompt": "x" * 10**5}, "too long"),
    ],
)
def test_a_refusal_has_ollamas_shape_and_names_its_cause(tiny_server, fields, named):
    with pytest.raises(ollama.ResponseError) as refusal:
        list(ollama.Client(tiny_server.url).generate("any", **{"prompt": "Hi"} | fields, stream=True))
    assert refusal.value.status_code == 400 and named in refusal.value.error


def test_an_abort_is_an_error_in_the_stream(tiny_server):
    with ThreadPoolExecutor() as pool, paused(tiny_server):
        parts = pool.submit(list, ollama.Client(tiny_server.url).chat("any", QUESTION, stream=True))
        tiny_server.wait_for(lambda stats: stats["waiting"])
        tiny_server.http.post("/abort_request", json={"abort_all": True})
        with pytest.raises(ollama.ResponseError, match="aborted"):
            parts.result()


def test_curl_needs_no_content_type_but_a_web_page_does(tiny_server):
    body, form = json.dumps({"prompt": "Hi", "options": GREEDY}), {"Content-Type": "application/x-www-form-urlencoded"}
    reply = tiny_server.http.post("/api/generate", content=body, headers=form)
    assert (
        reply.headers["content-type"] == "application/x-ndjson" and json.loads(reply.content.splitlines()[-1])["done"]
    )
    assert tiny_server.http.post("/api/generate", content=body, headers=form | {"Origin": "null"}).status_code == 400

"""SGLang's routes, in the shapes that its routers and tools read."""

import re
import uuid
from pathlib import Path

import jsonschema
import pytest
from support.dialects import COMPLETIONS, GENERATE, ask, body_for, events_of, every_route, post

from ledgerserve.config.settings import Config

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def spec(tiny_server):
    return tiny_server.http.get("/openapi.json").json()


def test_generate_reports_on_the_request(tiny_server):
    body = body_for(GENERATE, list(range(5, 45)), rid="report", cache_salt="report", max_tokens=3, ignore_eos=True)
    cold = tiny_server.http.put(GENERATE, json=body).json()
    warm = post(tiny_server, GENERATE, body | {"return_prompt_token_ids": True}).json()
    assert (cold["meta_info"]["cached_tokens"], cold["meta_info"]["cached_tokens_details"]) == (0, None)
    assert (warm["output_ids"], warm["prompt_token_ids"]) == (cold["output_ids"], body["input_ids"])
    assert warm["meta_info"].pop("e2e_latency") > 0
    assert warm["meta_info"] == {
        "id": "report",
        "finish_reason": {"type": "length", "length": 3},
        "prompt_tokens": 40,
        "completion_tokens": 3,
        "reasoning_tokens": 0,
        "cached_tokens": 32,
        "cached_tokens_details": {"device": 32, "host": 0},
        "weight_version": "default",
        "weight_versions": [{"version": "default", "start": 0, "end": 3}],
        "num_retractions": 0,
        "dp_rank": 0,
    }


def test_a_batch_takes_one_value_for_each_prompt(tiny_server):
    body = {
        "text": ["a", "b"],
        "sampling_params": [{"max_new_tokens": n, "n": n, "ignore_eos": True} for n in (2, 1)],
        "rid": ["first", "second"],
        "return_logprob": [False, True],
        "token_ids_logprob": [None, [7]],
    }
    metas = [reply["meta_info"] for reply in post(tiny_server, GENERATE, body).json()]
    assert [(meta["id"], meta["completion_tokens"]) for meta in metas] == [("first", 2), ("first", 2), ("second", 1)]
    assert ["output_token_ids_logprobs" in meta for meta in metas] == [False, False, True]
    ends = [
        e for e in events_of(post(tiny_server, GENERATE, body | {"stream": True})) if e["meta_info"]["finish_reason"]
    ]
    assert sorted((end["index"], end["meta_info"]["id"]) for end in ends) == [(0, "first"), (1, "first"), (2, "second")]
    assert len(post(tiny_server, GENERATE, {"text": ["a"], "sampling_params": {"max_new_tokens": 1}}).json()) == 1


@pytest.mark.parametrize("prefix", ["", "/v1"])
@pytest.mark.parametrize("prompt", ["é😀 the ledger", "", ["a", "", "中 b"]])
def test_detokenize_undoes_tokenize(tiny_server, prefix, prompt):
    reply = post(tiny_server, f"{prefix}/tokenize", {"prompt": prompt}).json()
    assert reply["count"] == (len(reply["tokens"]) if isinstance(prompt, str) else list(map(len, reply["tokens"])))
    assert reply["max_model_len"] == 4096
    assert post(tiny_server, f"{prefix}/detokenize", {"tokens": reply["tokens"]}).json() == {"text": prompt}


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_flush_empties_the_cache(tiny_server, method):
    prompt = uuid.uuid4().hex * 2
    assert [ask(tiny_server, COMPLETIONS, prompt).cached_tokens > 0 for _ in range(2)] == [False, True]
    assert tiny_server.http.request(method, "/flush_cache?timeout=5").text.startswith("Cache flushed.")
    assert ask(tiny_server, COMPLETIONS, prompt).cached_tokens == 0


def test_routers_find_each_fact_with_the_type_they_expect(tiny_server):
    get = tiny_server.http.get
    info, model = get("/server_info").json(), get("/model_info").json()
    assert (get("/get_model_info").json(), set(get("/get_server_info").json())) == (model, set(info))
    assert set(info) > set(Config.__dataclass_fields__)
    counts = "tp_size dp_size pp_size context_length max_total_tokens max_prefill_tokens max_running_requests"
    assert all(type(info[name]) is int and info[name] > 0 for name in counts.split())
    assert all(type(info[name]) is str for name in ("served_model_name", "version", "disaggregation_mode"))
    assert info["model_impl"] == "native"
    assert info["max_total_num_tokens"] == tiny_server.stats()["pools"]["kv"]["capacity"]
    assert (model["model_path"], model["architectures"]) == (tiny_server.model, ["LlamaForCausalLM"])
    (card,) = get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == (tiny_server.model, 4096)
    assert get("/health_generate").status_code == 200


def test_loads_count_what_waits(tiny_server):
    get = tiny_server.http.get
    tiny_server.http.post("/pause_generation", json={"mode": "retract"})
    with tiny_server.http.stream("POST", GENERATE, json=body_for(GENERATE, [5] * 50, stream=True)):
        tiny_server.http.post("/pause_generation", json={"mode": "retract"})  # Answered after the request arrived.
        (load,), old = get("/v1/loads?include=core,disagg,queues,memory").json()["loads"], get("/get_load").json()
        assert get("/health_generate").status_code == 200
    tiny_server.http.post("/continue_generation")
    assert (load["num_running_reqs"], load["num_waiting_reqs"], load["token_usage"]) == (0, 1, 0)
    assert old == [{"dp_rank": 0, "num_reqs": 1, "num_waiting_reqs": 1, "num_tokens": 50}]


@every_route
def test_the_openapi_spec_describes_the_real_bodies(spec, route):
    schema = spec["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": spec["components"]})
    assert validator.is_valid(body_for(route, top=2, n=2, stop=["a"], logit_bias={"5": 1}, top_p=None))
    for wrong in ({"n": 0}, {"top_p": 1.5}, {"stop": ["a"] * 65}, {"top": 500}, {"stream": "yes"}):
        assert not validator.is_valid(body_for(route, **wrong))


def test_the_manual_names_every_route_and_field(spec):
    pages = [(DOCS / "reference" / name).read_text() for name in ("http-api.md", "ollama.md")]
    manual = set(re.findall(r"[\w/{}]+", "\n".join(pages)))
    assert set(spec["paths"]) - manual == set()
    for name in ("ChatRequest", "CompletionRequest", "GenerateRequest", "GenerateRequest.SamplingParams"):
        fields = spec["components"]["schemas"][name if "." in name else f"{name}.{name}"]["properties"]
        assert set(fields) - manual == set()

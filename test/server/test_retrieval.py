"""The routes for vectors and scores, on one server that has an embedder, a cross-encoder and a decoder."""

import base64
import json
import math
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import httpx
import numpy as np
import ollama
import openai
import pytest
import tokenizers
from prometheus_client.parser import text_string_to_metric_families
from support.browser import open_browser
from support.checkpoints import tiny_checkpoint
from support.fuzzer.bodies import bodies_of
from support.fuzzer.engine import run
from support.server import wait_until

from ledgerserve.architectures.pooling.spec import Pooling
from ledgerserve.bench.cli import main as bench
from ledgerserve.server.retrieval.vectors import probabilities

QUERY = "What do bees make?"
DOCUMENTS = ["Cows give milk.", "Bees make honey and wax.", "Bees live in hives. 🐝"]
LONG = "Bees make honey. " * 200 + "The end."
JUDGE = (
    'The answer can only be "yes" or "no". {{ instruct | default("Judge") }}'
    "{% for message in messages[:2] %}|{{ message.role }}:{{ message.content }}{% endfor %}"
)
RANKED = {"query": QUERY, "documents": DOCUMENTS}
VALID = [
    ("/v1/embeddings", {"model": "embed", "input": ["a", "é"], "dimensions": 8, "truncate_prompt_tokens": 9}),
    ("/v1/embeddings", {"input": [[101, 5, 102]], "encoding_format": "base64", "rid": ["a"], "priority": 1}),
    ("/encode", {"model": "embed", "input_ids": [[101, 102]], "token_type_ids": [[0, 1]], "truncation_side": "left"}),
    ("/classify", {"model": "rerank", "text": [["a", "b"], "c"]}),
    ("/v1/classify", {"input": [{"text": "a"}], "use_activation": False}),
    ("/v1/rerank", RANKED | {"model": "judge", "instruct": "a", "top_n": 2}),
    ("/v2/rerank", RANKED | {"model": "rerank", "return_documents": False}),
    ("/score", {"model": "embed", "queries": "a", "documents": ["b"]}),
    ("/v1/score", {"model": "rerank", "text_1": ["a"], "text_2": ["b"]}),
]


@pytest.fixture(scope="module")
def started(launch_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    judge = tiny_checkpoint(folder / "judge", vocab_size=400)
    tokenizer = tokenizers.Tokenizer.from_file(str(judge / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(judge / "tokenizer.json"))
    (folder / "judge.jinja").write_text(JUDGE)
    (folder / "server.yaml").write_text(f"""
    memory-budget: 200MiB
    cpu-threads: 1
    models:
      - model: sentence-transformers/all-MiniLM-L6-v2
        served-model-name: embed
        json-model-override-args: {{is_matryoshka: true}}
      - {{model: cross-encoder/ms-marco-MiniLM-L6-v2, served-model-name: rerank, allow-auto-truncate: true}}
      - {{model: {judge}, served-model-name: judge, chat-template: {folder / "judge.jinja"}}}
    """)
    return launch_for_module("--config", folder / "server.yaml", "--api-key", "k", model=None)


@pytest.fixture
def stack(started):
    yield started
    started.assert_balanced()
    assert "Traceback" not in started.log


def post(server, route, **body):
    reply = server.http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def embed(server, given, **body):
    return [one["embedding"] for one in post(server, "/v1/embeddings", input=given, **body)["data"]]


def ids_of(server, model, text):
    return post(server, "/tokenize", model=model, prompt=text)["tokens"]


def test_every_form_of_input_and_output_gives_the_same_bits(stack):
    vectors, ids = embed(stack, DOCUMENTS), ids_of(stack, "embed", DOCUMENTS)
    with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="k") as client:
        reply = client.embeddings.create(model="embed", input=DOCUMENTS)
    assert [(one.index, one.embedding) for one in reply.data] == list(enumerate(vectors))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    assert embed(stack, ids) == embed(stack, [{"text": text} for text in DOCUMENTS]) == vectors
    assert embed(stack, ids[1]) == embed(stack, DOCUMENTS[1]) == vectors[1:2]
    (packed,) = embed(stack, DOCUMENTS[0], encoding_format="base64")
    assert np.frombuffer(base64.b64decode(packed), "<f4").tolist() == vectors[0]
    for field, given in ("text", DOCUMENTS), ("input_ids", ids):
        assert [one["embedding"] for one in post(stack, "/encode", model="embed", **{field: given})] == vectors
        one = post(stack, "/encode", model="embed", rid="a", **{field: given[0]})
        assert (one["embedding"], one["meta_info"]["id"]) == (vectors[0], "a")
    cut = np.array(vectors[0][:8])
    assert embed(stack, DOCUMENTS[0], dimensions=8)[0] == pytest.approx(cut / np.linalg.norm(cut), abs=1e-6)


def test_the_most_inputs_as_ids_that_are_read_late_and_cut(stack):
    many = [[101, *range(1000 + at, 1080 + at), 102] for at in range(2048)]
    vectors = embed(stack, many, truncate_prompt_tokens=3, truncation_side="left", dimensions=4)
    assert len(vectors) == 2048 and vectors[-1:] == embed(stack, [101, many[-1][-2], 102], dimensions=4)
    assert "is 2048" in stack.http.post("/v1/embeddings", json={"input": [*many, [1]]}).text


def test_long_input_is_cut_at_the_side_that_is_asked_for(stack):
    ids = ids_of(stack, "embed", LONG)
    assert embed(stack, LONG, truncate_prompt_tokens=-1) == embed(stack, ids[:255] + ids[-1:])
    assert embed(stack, LONG, truncate_prompt_tokens=5, truncation_side="left") == embed(stack, "The end.")
    assert post(stack, "/rerank", model="rerank", query="a", documents=[LONG])["usage"]["total_tokens"] == 512


def test_all_dialects_give_the_cross_encoders_scores(stack):
    pairs = post(stack, "/classify", model="rerank", text=[[QUERY, text] for text in DOCUMENTS])
    logits = [one["embedding"][0] for one in pairs]
    best = [(at, logits[at], DOCUMENTS[at]) for at in (1, 2, 0)]
    reply = post(stack, "/v1/rerank", model="rerank", **RANKED)
    assert [(one["index"], one["score"], one["document"]) for one in reply] == best
    reply = post(stack, "/rerank", model="rerank", query=QUERY, documents=[{"text": text} for text in DOCUMENTS])
    assert [(one["index"], one["relevance_score"], one["document"]["text"]) for one in reply["results"]] == best
    assert reply["usage"]["total_tokens"] == sum(one["meta_info"]["prompt_tokens"] for one in pairs)
    reply = post(stack, "/v2/rerank", model="rerank", top_n=1, return_documents=False, **RANKED)
    assert reply["results"] == [{"index": 1, "relevance_score": logits[1]}]
    for queries in QUERY, [QUERY] * 3:
        reply = post(stack, "/v1/score", model="rerank", queries=queries, documents=DOCUMENTS)
        assert [one["score"] for one in reply["data"]] == logits


def test_coheres_limit_cuts_only_the_documents(stack):
    def scores(documents, **fields):
        reply = post(stack, "/v2/rerank", model="rerank", query=QUERY, documents=documents, **fields)
        return [one["relevance_score"] for one in reply["results"]]

    assert scores([LONG, "Cows"], max_tokens_per_doc=3) == scores(["Bees make honey", "Cows"])


def test_an_embedder_scores_by_the_cosine(stack):
    query, *documents = embed(stack, [QUERY, *DOCUMENTS])
    reply = post(stack, "/score", model="embed", text_1=QUERY, text_2=DOCUMENTS)
    assert [one["score"] for one in reply["data"]] == pytest.approx(np.dot(documents, query), abs=1e-6)


def test_classes_have_probabilities_as_the_config_says(stack):
    (logit,) = post(stack, "/classify", model="rerank", text=QUERY)["embedding"]
    expected = {"index": 0, "label": "LABEL_0", "probs": [pytest.approx(1 / (1 + math.exp(-logit)))], "num_classes": 1}
    assert post(stack, "/v1/classify", input=QUERY)["data"] == [expected]
    logits = [0.0, math.log(3)]
    for kind, wanted in (None, [0.25, 0.75]), ("multi_label_classification", [0.5, 0.75]), ("regression", logits):
        assert probabilities(logits, Pooling(modes=("cls",), width=2, problem_type=kind)) == pytest.approx(wanted)


def next_token_logprobs(server, prompt, labels, **named):
    given = {"text" if isinstance(prompt, str) else "input_ids": prompt, "token_ids_logprob": labels, **named}
    reply = post(server, "/generate", return_logprob=True, sampling_params={"max_new_tokens": 1}, **given)
    return [logprob for logprob, _, _ in reply["meta_info"]["output_token_ids_logprobs"][0]]


def test_a_decoder_reranks_by_yes_against_no(stack):
    results, labels = (
        post(stack, "/v1/rerank", model="judge", instruct="Be fair", **RANKED),
        ids_of(stack, "judge", "yesno"),
    )
    for one in results:
        prompt = f'The answer can only be "yes" or "no". Be fair|query:{QUERY}|document:{DOCUMENTS[one["index"]]}'
        yes, no = np.exp(next_token_logprobs(stack, prompt, labels))
        assert one["score"] == pytest.approx(yes / (yes + no))
    assert results[0]["score"] > results[1]["score"] > results[2]["score"]


def test_any_generating_model_scores_labels(tiny_server):
    def score(**body):
        return post(
            tiny_server, "/v1/score", **{"query": "Hello th", "items": ["ere", "e"], "label_token_ids": labels} | body
        )

    labels = [40, 7, 40]
    expected = np.array([next_token_logprobs(tiny_server, text, labels) for text in ("Hello there", "Hello the")])
    reply = score(return_token_logprobs=True)
    assert reply["object"] == "scoring" and reply["token_logprobs"] == expected.tolist()
    np.testing.assert_allclose(reply["scores"], np.exp(expected))
    cooled = np.exp(expected / 2) / np.exp(expected / 2).sum(1, keepdims=True)
    np.testing.assert_allclose(score(apply_softmax=True, temperature=2)["scores"], cooled)
    reply = score(
        query=[9], items=[[5, 6], [8]], item_first=True, label_token_ids=[[1], [2, 3]], return_token_logprobs=True
    )
    each = ([5, 6, 9], [1]), ([8, 9], [2, 3])
    assert reply["token_logprobs"] == [next_token_logprobs(tiny_server, *one) for one in each]
    assert score(items=[])["scores"] == []


LABELLED = {"model": "judge", "query": "a", "items": ["b"], "label_token_ids": [1]}


@pytest.mark.parametrize(
    ("route", "body", "param", "said"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "input", "truncate_prompt_tokens.*truncation_side.*--allow-auto-"),
        ("/v1/embeddings", {"input": [[9906, 100257]]}, "input", "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": ["a", " \n"]}, "input", "Input 1 .* blank"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "2048"),
        ("/v1/embeddings", {"input": [{"image": "a"}]}, "input.image", "not supported"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions", "1 to 384"),
        ("/v1/embeddings", {"input": "a", "truncate": True}, "truncate", "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "normalize", "are normalized"),
        ("/v1/embeddings", {"input": "a", "add_special_tokens": False}, "add_special_tokens", "not supported"),
        ("/v1/embeddings", {"input": "a", "rid": ["a", "b"]}, "rid", "2 values for 1"),
        ("/v1/embeddings", {"input": "a", "routed_dp_rank": 1}, "routed_dp_rank", "only rank 0"),
        ("/encode", {"model": "embed", "text": "a", "input_ids": [1]}, "text", "either"),
        ("/rerank", RANKED | {"model": "rerank", "instruct": "a"}, "instruct", "cross-encoder"),
        ("/rerank", RANKED | {"model": "judge", "max_tokens_per_doc": 9}, "max_tokens_per_doc", "generates"),
        ("/rerank", RANKED | {"model": "judge", "truncate_prompt_tokens": 9}, "truncate_prompt_tokens", "generates"),
        ("/rerank", {"model": "rerank", "query": " ", "documents": ["a"]}, "query", "blank"),
        ("/rerank", {"model": "judge", "query": "a" * 9000, "documents": ["a"] * 2000}, "documents", "Repeated"),
        ("/v1/score", LABELLED | {"label_token_ids": [400]}, "label_token_ids", "0 to 399"),
        ("/v1/score", LABELLED | {"label_token_ids": [[1], [2]]}, "label_token_ids", "2 lists for 1"),
        ("/v1/score", LABELLED | {"items": [[1]]}, "items", "both"),
        ("/v1/score", LABELLED | {"temperature": 2}, "temperature", "apply_softmax"),
        ("/v1/score", LABELLED | {"documents": ["a"]}, "query", "not supported"),
        ("/v1/score", {"model": "embed", "queries": ["a", "b"], "documents": "c"}, "queries", "one for each"),
        ("/v1/score", LABELLED | {"model": "embed"}, "model", "cannot generate.* 'judge'.*`queries`"),
        ("/v1/chat/completions", {"model": "embed", "messages": []}, "model", "can embed.* 'judge'"),
        ("/v1/embeddings", {"model": "rerank", "input": "a"}, "model", "cannot embed.* 'embed'"),
        ("/v1/embeddings%0A", {"model": "rerank", "input": "a"}, "model", "cannot embed"),
        ("/rerank", RANKED | {"model": "embed"}, "model", "'rerank' or 'judge'"),
        ("/rerank", RANKED, "model", "Name one in `model`: 'rerank', 'judge'"),
    ],
)
def test_a_refusal_names_the_field_and_the_remedy(stack, route, body, param, said):
    reply = stack.http.post(route, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text
    assert re.search(said, reply.json()["error"]["message"]), reply.text


def test_a_server_without_such_a_model_says_what_to_serve_and_lists_no_such_route(tiny_server):
    reply = tiny_server.http.post("/v1/embeddings", json={"input": "a"})
    assert reply.status_code == 400 and "--is-embedding" in reply.text
    assert "/v1/embeddings" not in tiny_server.http.get("/openapi.json").json()["paths"]


def test_foreign_ids_are_logged_once(stack):
    for _ in range(2):
        embed(stack, [[9906, 1917]])
    assert len(re.findall("WARNING .*special tokens.*check_embedding_ctx_length=False", stack.log)) == 1


def test_a_body_brings_no_5xx(stack):
    assert all(stack.http.post(route, json=body).is_success for route, body in VALID)
    outcomes = run(bodies_of(stack, VALID), seed=0, examples=150)
    assert min(outcomes[True], outcomes[False]) > 20


def counted(server, name, model):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"sglang:{name}_total"]
    return sum(sample.value for sample in samples if sample.labels["model_name"] == model)


def test_work_is_counted_and_ends_with_a_hang_up_or_an_abort(stack):
    tokens, aborted = (counted(stack, name, "embed") for name in ("prompt_tokens", "num_aborted_requests"))
    embed(stack, [101, 102])
    assert counted(stack, "prompt_tokens", "embed") == tokens + 2
    post(stack, "/pause_generation", mode="in_place")
    url = httpx.URL(stack.url)
    with closing(HTTPConnection(url.host, url.port)) as connection:
        connection.request("POST", "/v1/embeddings", json.dumps({"input": DOCUMENTS}), {"Authorization": "Bearer k"})
        stack.wait_for(lambda stats: stats["waiting"] == 3)
    wait_until(lambda: counted(stack, "num_aborted_requests", "embed") == aborted + 3)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(stack.http.post, "/v1/score", json=LABELLED | {"rid": "mine"})
        wait_until(lambda: stack.ledger()[-1]["waiting"])
        stack.http.post("/abort_request", json={"rid": "mine"})
        assert asked.result().status_code == 400 and "aborted" in asked.result().text
    post(stack, "/continue_generation")


def test_the_server_describes_each_model(stack):
    cards = {card["id"]: card["abilities"] for card in stack.http.get("/v1/models").json()["data"]}
    assert cards == {"embed": ["embed"], "rerank": ["classify", "rerank"], "judge": ["generate", "rerank"]}
    info = stack.http.get("/model_info?model=rerank").json()
    assert (info["is_generation"], info["id2label"], info["tool_call_parser"]) == (False, {"0": "LABEL_0"}, None)
    assert stack.http.get("/server_info").json()["max_req_input_len"] == 256
    for route in "/health_generate", "/v1/loads", "/get_load", "/memory_budget", "/tenants", "/flush_cache":
        assert stack.http.get(route).status_code == 200
    curls = [shlex.split(line) for line in stack.log.splitlines() if line.startswith("curl ")]
    assert [words[1].rpartition("/")[2] for words in curls] == ["embeddings", "rerank"]
    for words in curls:
        post(stack, words[1], **json.loads(words[-1]))
        assert httpx.post(words[1], json=json.loads(words[-1])).status_code == 401


def test_the_load_generator_profiles_the_model_that_it_loads(stack, tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGERSERVE_API_KEY", "k")
    flags = "--backend sglang-embedding --model embed --num-prompts 2 --random-input-len 16 --profile"
    flags += f" --profile-output-dir {tmp_path} --base-url {stack.url} --output-file {tmp_path}/result"
    assert bench(flags.split()) == 0 and len(list(tmp_path.glob("*.trace.json.gz"))) == 1


def test_the_manual_names_every_route_and_field(stack):
    spec = stack.http.get("/openapi.json").json()
    pages = [Path(__file__).parents[2] / "docs/reference" / name for name in ("http-api.md", "ollama.md")]
    manual = set(re.findall(r"[\w/{}]+", "\n".join(page.read_text() for page in pages)))
    kinds = [f"{kind}Request" for kind in ("Embedding", "Encode", "Classify", "Rerank", "Score")]
    fields = {field for kind in kinds for field in spec["components"]["schemas"][f"{kind}.{kind}"]["properties"]}
    assert (fields | spec["paths"].keys()) - manual == set()


def test_the_status_page_tries_each_kind_of_model(stack):
    if (browser := open_browser()) is None:
        pytest.skip("needs chromium and chromedriver on PATH")
    with browser:
        browser.get(stack.url)
        wait_until(browser.find_element("id", "key").is_displayed)
        browser.find_element("id", "key").send_keys("k")
        wait_until(browser.find_element("id", "asked").is_displayed)
        assert browser.find_element("id", "input").is_displayed()
        for model, shown in ("embed", "384 dimensions: "), ("rerank", DOCUMENTS[1]):
            script = "$('asked').value = arguments[0]; $('prompt').value = arguments[1]; $('send').click()"
            browser.execute_script(script, model, "\n".join([QUERY, *DOCUMENTS]))
            assert "tokens in" in wait_until(lambda: browser.find_element("id", "outcome").text)
            assert shown in browser.find_element("id", "answer").text.splitlines()[0]


def test_ollamas_client_lists_the_models_and_embeds(stack):
    client = ollama.Client(stack.url, headers={"Authorization": "Bearer k"})
    assert [one.model for one in client.list().models] == ["embed", "rerank", "judge"]
    assert client.show("embed").capabilities == ["embedding"] and client.show("judge").capabilities[0] == "completion"
    assert client.embed("embed:latest", DOCUMENTS).embeddings == embed(stack, DOCUMENTS)
    assert client.embeddings("embed", QUERY).embedding == embed(stack, QUERY)[0]
    assert client.embed("embed", LONG, dimensions=8).embeddings == embed(
        stack, LONG, dimensions=8, truncate_prompt_tokens=-1
    )
    assert client.embed("embed", []).embeddings == []
    for model, fields, remedy in ("embed", {"truncate": False}, "`truncate`"), ("judge", {}, "Set `model` to 'embed'"):
        with pytest.raises(ollama.ResponseError, match=remedy):
            client.embed(model, LONG, **fields)


def test_the_load_generator_measures_embeddings(stack, tmp_path):
    flags = "--backend sglang-embedding --model embed --num-prompts 4 --random-input-len 20 --random-range-ratio 1"
    assert (
        bench([*flags.split(), "--base-url", stack.url, "--header", "x-api-key=k", "--output-file", f"{tmp_path}/r"])
        == 0
    )
    result = json.loads((tmp_path / "r").read_text())
    assert (result["total_input_tokens"], result["total_output_tokens"], result["mean_tpot_ms"]) == (80, 0, None)

"""Adapters with the real model, and in the shapes of server that take several starts."""

import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support import ranks
from support.adapters import random_adapter
from support.checkpoints import real_checkpoint
from support.dialects import CHAT, GENERATE, ask, body_for, post
from support.same_bits import alone, assert_same, bits, make_load, together
from support.server import MODEL, wait_until

from ledgerserve import Engine, LedgerserveError

pytestmark = pytest.mark.timeout(1800)

SERVE = sys.executable, "-m", "ledgerserve", "serve"
HELLO = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 20, "temperature": 0}
LOAD = [(prompt, params | {"lora_path": name}) for prompt, params in make_load()[1:4] for name in ("a", "c", None)]


@pytest.fixture(scope="module")
def flags(tiny_adapters):
    paths = (f"{name}={folder}" for name, folder in tiny_adapters.items())
    return "--cpu-threads", 1, "--max-total-tokens", 4096, "--lora-paths", *paths


@pytest.fixture(scope="module")
def single(launch_for_module, tiny_model, flags):
    return launch_for_module(*flags, model=tiny_model)


def test_the_calls_of_sglangs_openai_test(launch, tmp_path):
    folder = random_adapter(tmp_path, real_checkpoint(MODEL), size=0.2)
    server = launch(
        "--max-running-requests", 10, "--disable-radix-cache", "--enable-lora", "--lora-paths", f"t={folder}"
    )
    client = openai.Client(api_key="EMPTY", base_url=f"{server.url}/v1")

    def chat(model, **extra):
        return client.chat.completions.create(model=model, **HELLO, extra_body=extra).choices[0].message.content

    adapted = chat(f"{MODEL}:t")
    assert adapted == chat(MODEL, lora_path="t") == chat(f"{MODEL}:t", lora_path="t")
    assert adapted != chat(MODEL) == chat(f"{MODEL}:") == chat(MODEL, lora_path=None)
    chunks = client.chat.completions.create(model=f"{MODEL}:t", stream=True, **HELLO)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == adapted
    assert client.completions.create(model=f"{MODEL}:t", prompt="Hello", temperature=0).choices[0].text
    with pytest.raises(openai.BadRequestError, match="nonexistent"):
        chat(f"{MODEL}:nonexistent")


def test_an_adapter_in_place_of_the_model_brings_its_chat_template(launch, single, tiny_model, tiny_adapters, tmp_path):
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "tuned")
    for name in "config.json", "tokenizer.json", "tokenizer_config.json":
        shutil.copy(tiny_model / name, folder)
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    server = launch(folder, model=None, command=SERVE)
    assert (
        ask(server, CHAT, "Hi", top=0).only.logprobs
        == ask(single, GENERATE, "Q: Hi A:", top=0, lora_path="a").only.logprobs
    )
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == [str(folder), str(tiny_model)]


def test_an_engine(single, tiny_model, tiny_adapters):
    (prompt, params), names = make_load()[1], ["a", None]
    with Engine(str(tiny_model), lora_paths={"a": tiny_adapters["a"]}) as engine:
        fields = {"input_ids": [prompt] * 2, "sampling_params": params, "return_logprob": True}
        replies = engine.generate(**fields, lora_path=names)
        with pytest.raises(LedgerserveError, match="no LoRA adapter"):
            engine.generate(**fields, lora_path="x")
    assert [one["output_ids"] for one in replies] == [single.generate(prompt, n, **params)["output_ids"] for n in names]


def test_two_nodes_with_a_pipeline_and_speculation(launch, single, tiny_model, flags, tmp_path):
    nodes = "--pp", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{ranks.free_ports(1)}"
    own = *flags, *nodes, "--lora-storage-dir", tmp_path, "--max-loras-per-batch", 1, "--speculative-algorithm", "NGRAM"
    first, _ = [
        server.wait_for_start()
        for server in [launch(*own, "--node-rank", node, model=tiny_model, wait=False) for node in (0, 1)]
    ]
    assert_same(together(first, LOAD), alone(single, LOAD))
    first.process.terminate()
    wait_until(lambda: not list(tmp_path.iterdir()), what="the removal of the copies")


def test_a_disaggregated_pair(launch, single, tiny_model, flags):
    own = *flags, "--disaggregation-bootstrap-port", (port := ranks.free_ports(1))
    pair = [launch(*own, "--disaggregation-mode", side, model=tiny_model) for side in ("prefill", "decode")]
    body = body_for(GENERATE, make_load()[1][0], top=0, lora_path="c")
    routed = body | {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 1}
    with ThreadPoolExecutor(2) as pool:
        _, reply = pool.map(lambda server: post(server, GENERATE, routed).json(), pair)
    assert bits(reply) == bits(post(single, GENERATE, body).json())


def test_a_stream_outlives_its_replica_and_its_adapters_name(launch, single, tiny_model, flags):
    server = launch(*flags, "--dp", 2, model=tiny_model)
    body = body_for(GENERATE, "Hi", max_tokens=3000, ignore_eos=True, lora_path="c")
    events = server.events(GENERATE, body)
    rank = next(events)["meta_info"]["dp_rank"]
    post(server, "/pause_generation", {"mode": "in_place"}).raise_for_status()
    assert server.stats()["running"] == 1
    post(server, "/unload_lora_adapter", {"lora_name": "c"}).raise_for_status()
    server.rank(rank).kill()
    wait_until(lambda: re.search(f"DP rank {rank}", server.log))
    post(server, "/continue_generation", {}).raise_for_status()
    *_, last = events
    assert last["output_ids"] == post(single, GENERATE, body).json()["output_ids"]


def test_embeddings(launch, tiny_model, tiny_adapters):
    server = launch("--is-embedding", "--lora-paths", f"a={tiny_adapters['a']}", model=tiny_model)

    def embed(**fields):
        return [
            one["embedding"] for one in post(server, "/v1/embeddings", {"input": ["Hi"] * 2} | fields).json()["data"]
        ]

    adapted, base = embed(lora_path=["a", None])
    assert embed(model="a") == [adapted] * 2 and embed() == [base] * 2 and adapted != base

"""Adapters over HTTP. There are three for two slots, and the pool is small enough to force retractions."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import pytest
from support.adapters import peft_logprobs
from support.dialects import CHAT, COMPLETIONS, GENERATE, ask, body_for, every_route, paused, post, refusal
from support.fuzzer.bodies import bodies_of, with_adapters
from support.fuzzer.engine import run
from support.same_bits import alone, assert_same, bits, make_load, together
from support.workers import random_tokens

BASE, PROMPT, SHORT = "tiny:1b", random_tokens(70), {"max_new_tokens": 8, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello there"}]
OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def started(launch_for_module, tiny_model, tiny_adapters):
    paths = [f"{name}={folder}" for name, folder in tiny_adapters.items()]
    flags = "--max-total-tokens", 512, "--chunked-prefill-size", 37, "--cpu-threads", 1, "--served-model-name", BASE
    return launch_for_module("--lora-paths", *paths, "--max-loras-per-batch", 2, *flags, model=tiny_model, env=OFFLINE)


@pytest.fixture
def lora(started):
    yield started
    for card in started.http.get("/v1/models").json()["data"]:
        if card["id"] not in (BASE, "a", "b", "c"):
            unload(started, card["id"]).raise_for_status()
    started.wait_for(lambda stats: not stats["pools"]["adapter"]["held"])
    started.assert_balanced()
    assert "Traceback" not in started.log


def load(server, name, folder, route="/load_lora_adapter", **fields):
    return post(server, route, {"lora_name": name, "lora_path": str(folder), **fields})


def unload(server, name, route="/unload_lora_adapter"):
    return post(server, route, {"lora_name": name})


def failure(reply):
    assert (reply.status_code, reply.json()["success"]) == (400, False)
    return reply.json()["error_message"]


def test_each_name_gives_what_peft_makes_of_its_adapter(lora, tiny_server, tiny_model, tiny_adapters):
    body = {
        "input_ids": [PROMPT] * 4,
        "lora_path": [*tiny_adapters, None],
        "sampling_params": SHORT | {"temperature": 0},
    }
    *adapted, base = post(lora, GENERATE, body | {"return_logprob": True}).json()
    assert bits(base) == bits(tiny_server.generate(PROMPT, **SHORT))
    for reply, folder in zip(adapted, tiny_adapters.values(), strict=True):
        logprobs = peft_logprobs(tiny_model, folder, PROMPT + reply["output_ids"])[len(PROMPT) - 1 :]
        expected = [row[token].item() for row, token in zip(logprobs, reply["output_ids"], strict=True)]
        assert [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(expected, abs=0.01)


def test_same_bits_in_a_crowd_of_adapters_and_after_retraction(lora):
    load = [(prompt, params | {"lora_path": name}) for prompt, params in make_load()[1:4] for name in (*"abc", None)]
    replies = together(lora, load)
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    assert_same(replies, alone(lora, load))
    assert len({str(bits(reply)) for reply in replies}) == len(load)


@every_route
def test_every_way_to_choose(lora, tiny_model, route):
    def answer(model=None, **fields):
        reply = post(lora, route, body_for(route, top=0, max_tokens=2, **fields) | {"model": model}).json()
        return reply["meta_info"]["output_token_logprobs"] if route == GENERATE else reply["choices"][0]["logprobs"]

    base, adapted = answer(), answer(lora_path="a")
    assert adapted != base
    for model in "a", f"{BASE}:a", "default:a", f"{tiny_model}:a":
        assert answer(model) == adapted
    assert answer(f"{BASE}:a", lora_path="b") == answer("b", lora_path=["a"]) == answer("any", lora_path="a") == adapted
    for model in BASE, f"{BASE}:", "default", "", str(tiny_model):
        assert answer(model, lora_path="") == base


def test_ollamas_client_lists_and_chooses_them(lora):
    client, options = ollama.Client(lora.url), {"temperature": 0, "num_predict": 1}

    def logprob(model):
        return client.chat(model, HELLO, options=options, logprobs=True).logprobs[0].logprob

    assert [one.model for one in client.list().models] == [BASE, "a", "b", "c"]
    assert logprob("a") == logprob("a:latest") == logprob(f"{BASE}:a") != logprob(BASE)
    with pytest.raises(ollama.ResponseError, match="'d'"):
        logprob("d:latest")


def test_the_other_dialects_choose_too(lora):
    expected = {name: ask(lora, CHAT, lora_path=name).only.text for name in ("a", None)}
    assert expected["a"] != expected[None]
    for fields, name in ({"model": "a"}, "a"), ({"lora_path": "a"}, "a"), ({"model": BASE}, None):
        fields |= {"temperature": 0}
        message = post(lora, "/v1/messages", fields | {"messages": HELLO, "max_tokens": 12}).json()
        response = post(lora, "/v1/responses", fields | {"input": HELLO, "max_output_tokens": 12}).json()
        assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"] == expected[name]
    scored = {"query": PROMPT, "items": [[5], [5]], "label_token_ids": [1, 2]}
    mixed = post(lora, "/v1/score", scored | {"lora_path": ["a", None]}).json()["scores"]
    assert [mixed[0]] * 2 == post(lora, "/v1/score", scored | {"model": "a"}).json()["scores"] and mixed[0] != mixed[1]


def test_a_list_has_a_name_for_each_prompt_and_its_choices(lora):
    batch = ask(lora, COMPLETIONS, ["Hi", "Hi"], n=2, top=0, lora_path=["b", None]).choices
    assert batch == [ask(lora, COMPLETIONS, "Hi", top=0, lora_path=name).only for name in ("b", "b", None, None)]
    assert "3 values for 1 prompts" in refusal(post(lora, CHAT, body_for(CHAT, lora_path=[*"abc"])))["message"]


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, GENERATE, "/v1/responses", "/v1/messages", "/v1/score"])
def test_an_unknown_adapter_is_never_the_base_model(lora, tiny_server, route):
    body = {"messages": HELLO, "max_tokens": 1, "input": "Hi", "stream": True}
    body |= {"query": "Hi", "items": ["a"], "label_token_ids": [1]}
    body |= {GENERATE: {"text": "Hi"}, COMPLETIONS: {"prompt": "Hi"}}.get(route, {})
    for fields in {"model": "x"}, {"model": f"{BASE}:x"}, {"model": "other:x"}, {"lora_path": "x", "model": "a"}:
        reply = post(lora, route, body | fields)
        assert reply.status_code == 400 and "'x', and no LoRA adapter of that name" in reply.text
    for fields in {"model": f"{tiny_server.model}:a"}, {"lora_path": "a"}:
        reply = post(tiny_server, route, body | fields)
        assert reply.status_code == 400 and "LoRA is not enabled" in reply.text
    assert post(tiny_server, route, body | {"model": "llama3:8b"}).status_code == 200


def test_loading_listing_and_unloading(lora, tiny_server, tiny_adapters):
    client, folder = openai.OpenAI(base_url=f"{lora.url}/v1", api_key="none"), tiny_adapters["a"]
    paths = {name: str(path) for name, path in tiny_adapters.items()}
    loaded = {"success": True, "error_message": "", "loaded_adapters": paths | {"org/x:1": str(folder)}}
    assert load(lora, "org/x:1", folder, "/v1/load_lora_adapter").json() == loaded
    assert [model.id for model in client.models.list()] == [BASE, "a", "b", "c", "org/x:1"]
    assert ((card := client.models.retrieve("org/x:1")).root, card.parent) == (str(folder), BASE)
    for model in "org/x:1", f"{BASE}:org/x:1":
        reply = client.chat.completions.create(model=model, messages=HELLO, max_tokens=12, temperature=0)
        assert (reply.model, reply.choices[0].message.content) == (model, ask(lora, CHAT, lora_path="a").only.text)
    assert unload(lora, "org/x:1", "/v1/unload_lora_adapter").json()["loaded_adapters"] == paths
    assert "no LoRA adapter of that name" in failure(unload(lora, "org/x:1"))
    assert "already loaded" in failure(load(lora, "a", folder))
    assert "base model's name" in failure(load(lora, BASE, folder))
    assert "There is no folder" in failure(load(lora, "x", "/none"))
    assert "adapter_config.json" in failure(load(lora, "x", folder.parent))
    assert "pickle" in failure(post(lora, "/load_lora_adapter_from_tensors", {}))
    assert "LoRA is not enabled" in failure(load(tiny_server, "x", folder))


def test_new_weights_under_an_old_name_miss_and_old_ones_under_a_new_name_hit(lora, tiny_adapters, tmp_path):
    def generate(name):
        reply = lora.generate(PROMPT, name, **SHORT)
        return reply["meta_info"]["cached_tokens"], bits(reply)

    lora.http.post("/flush_cache").raise_for_status()
    seen = []
    for content in "a", "b":
        load(lora, "x", shutil.copytree(tiny_adapters[content], tmp_path / "x"), load_inplace=True).raise_for_status()
        shutil.rmtree(tmp_path / "x")
        seen.append(generate("x"))
    assert [cached for cached, _ in seen] == [0, 0] and generate(None)[0] == 0
    assert [generate("a"), generate("b")] == [(64, answer) for _, answer in seen]


def test_unloading_waits_for_nothing_and_changes_no_open_request(lora, tiny_adapters):
    expected = ask(lora, COMPLETIONS, n=3, temperature=1, seed=1, lora_path="c")
    load(lora, "x", tiny_adapters["c"]).raise_for_status()
    lora.http.post("/flush_cache").raise_for_status()
    with ThreadPoolExecutor(2) as pool, paused(lora):
        kept, aborted = (
            pool.submit(ask, lora, COMPLETIONS, n=3, temperature=1, seed=1, lora_path="x", rid=rid) for rid in "12"
        )
        lora.wait_for(lambda stats: stats["waiting"] == 6)
        assert unload(lora, "x").json()["success"]
        assert refusal(post(lora, COMPLETIONS, body_for(COMPLETIONS, lora_path="x")))["param"] == "lora_path"
        post(lora, "/abort_request", {"rid": "2"})
    assert kept.result() == expected and {choice.finish for choice in aborted.result().choices} == {"abort"}


def test_a_pinned_adapter_keeps_its_slot_and_leaves_one_to_the_others(lora, tiny_adapters):
    load(lora, "x", tiny_adapters["a"], pinned=True).raise_for_status()
    assert "starvation" in failure(load(lora, "y", tiny_adapters["b"], pinned=True))
    for name in "xbc":
        lora.generate(PROMPT, name, **SHORT)
    slots = lora.wait_for(lambda stats: not stats["running"])["pools"]["adapter"]
    assert slots == {"capacity": 2, "free": 0, "cached": 1, "held": 1, "committed": 0}
    assert lora.http.get("/v1/loads").json()["loads"][0]["lora"]["slots_used"] == 1


def test_adapters_outlive_a_sleep(lora):
    before = lora.generate(PROMPT, "c", **SHORT)
    for route in "/release_memory_occupation", "/resume_memory_occupation":
        post(lora, route, {}).raise_for_status()
    assert bits(lora.generate(PROMPT, "c", **SHORT)) == bits(before)


def test_a_served_adapter_beside_another_model_with_replicas(lora, launch, tiny_model, tiny_adapters, tmp_path):
    (tmp_path / "models.yaml").write_text(f"""
        memory-budget: 256MiB
        cpu-threads: 1
        models:
        - {{model-path: {tiny_adapters["a"]}, served-model-name: tuned, dp-size: 2}}
        - {{model-path: {tiny_model}, served-model-name: plain, lora-paths: {{c: {tiny_adapters["c"]}}}}}
    """)
    server = launch("--config", tmp_path / "models.yaml", model=None)
    for model in "tuned", "plain":
        load(server, "x", tiny_adapters["b" if model == "tuned" else "a"], model=model).raise_for_status()
    cards = {card["id"]: card["parent"] for card in server.http.get("/v1/models").json()["data"]}
    base = str(tiny_model)
    assert cards == {"tuned": base, "plain": None, base: None, "tuned:x": base, "c": "plain", "plain:x": "plain"}
    for model, name in {"tuned": "a", base: None, "plain": None, "c": "c", "tuned:x": "b", "plain:x": "a"}.items():
        expected = ask(lora, COMPLETIONS, top=0, lora_path=name)
        for rank in range(1 + model.startswith("tuned")):
            assert ask(server, COMPLETIONS, top=0, model=model, routed_dp_rank=rank) == expected
    assert "'tuned:x' or 'plain:x'" in refusal(post(server, CHAT, body_for(CHAT, model="x")))["message"]
    for model in "y", "tuned:c":
        assert "no LoRA adapter" in refusal(post(server, CHAT, body_for(CHAT, model=model)))["message"]


def test_mutated_bodies_bring_no_5xx(lora, tiny_adapters):
    """It comes last, since it may unload any adapter."""
    outcomes = run(bodies_of(lora, with_adapters(BASE, tiny_adapters["c"])), seed=0, examples=80)
    assert min(outcomes[True], outcomes[False]) > 10

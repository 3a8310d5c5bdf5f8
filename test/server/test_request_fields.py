"""What the fields of a sound request do."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import EOS
from support.dialects import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    ROUTES,
    ask,
    backtracking,
    body_for,
    every_route,
    openai_routes,
    paused,
    post,
    refusal,
    streamed_or_not,
)

SAMPLED = {"temperature": 1, "max_tokens": 24, "ignore_eos": True}


def rendered(server, messages, **fields):
    tokens = post(server, "/tokenize", {"messages": messages, **fields}).json()["tokens"]
    assert ask(server, CHAT, messages, max_tokens=0, **fields).prompt_tokens == len(tokens)
    return post(server, "/detokenize", {"tokens": tokens, "skip_special_tokens": False}).json()["text"]


@every_route
def test_seeded_choices_differ_repeat_and_count_the_prompt_once(tiny_server, route):
    fields = {"temperature": 1, "seed": 5, "max_tokens": 60, "stop_token_ids": list(range(100, 130))}
    many, one = ask(tiny_server, route, stream=True, n=3, **fields), ask(tiny_server, route, **fields)
    assert len({choice.text for choice in many.choices}) == 3
    assert len({len(choice.token_ids) for choice in many.choices}) > 1, "the choices should end at different times"
    assert ask(tiny_server, route, n=3, **fields) == many
    assert (many.choices[0], many.prompt_tokens) == (one.only, one.prompt_tokens)
    assert many.completion_tokens == sum(len(choice.token_ids) for choice in many.choices)


@every_route
def test_no_seed_is_fresh_and_every_seed_of_64_bits_is_its_own(tiny_server, route):
    assert len({ask(tiny_server, route, **SAMPLED).only.text for _ in range(4)}) == 4
    seeds = [0, 1, 2**32, 2**63 - 1, -(2**63), 2**64 - 1]
    first, again = ([ask(tiny_server, route, seed=seed, **SAMPLED).only.text for seed in seeds] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(seeds)


@every_route
@pytest.mark.parametrize(
    "fields",
    [{"temperature": 1e-12}, {"temperature": 5e-324}, {"top_p": 1e-12}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}],
)
def test_the_narrowest_sampling_is_greedy(tiny_server, route, fields):
    assert ask(tiny_server, route, **{"temperature": 1} | fields) == ask(tiny_server, route)


@every_route
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 100},
        {"top_k": 2},
        {"top_p": 0.1},
        {"min_p": 0.8},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"repetition_penalty": 0.001},
        {"logit_bias": {"70": 100}},
    ],
)
def test_every_sampling_field_reaches_the_sampler(tiny_server, route, fields):
    plain = SAMPLED | {"seed": 1, "max_tokens": 48}
    assert ask(tiny_server, route, **plain | fields).only.token_ids != ask(tiny_server, route, **plain).only.token_ids


@every_route
def test_rules_that_leave_no_token_still_end(tiny_server, route):
    assert ask(tiny_server, route, regex="ab", min_tokens=8).only.text == "ab"
    assert ask(tiny_server, route, stop_token_ids=list(range(325)), min_tokens=8).only.finish == "stop"


@streamed_or_not
@pytest.mark.parametrize("as_ids", [False, True])
def test_each_prompt_of_a_list_gets_n_choices_and_its_own_echo(tiny_server, stream, as_ids):
    texts = ["The ledger", "é😀 中", "counts"]
    prompts = post(tiny_server, "/tokenize", {"prompt": texts}).json()["tokens"] if as_ids else texts
    fields = SAMPLED | {"seed": 2, "n": 2, "echo": True, "top": 1}
    together = ask(tiny_server, COMPLETIONS, prompts, stream=stream, **fields)
    alone = [ask(tiny_server, COMPLETIONS, prompt, **fields) for prompt in prompts]
    assert together.choices == [choice for answer in alone for choice in answer.choices]
    assert together.prompt_tokens == sum(answer.prompt_tokens for answer in alone)
    assert all(choice.text.startswith(texts[at // 2]) for at, choice in enumerate(together.choices))


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_one_text_part_is_the_plain_string(tiny_server, role):
    def chat(content):
        return [{"role": role, "content": content}, {"role": "user", "content": "Go on"}]

    plain = rendered(tiny_server, chat("probe"))
    assert "probe" in plain
    assert rendered(tiny_server, chat([{"type": "text", "text": "probe"}])) == plain


def test_text_parts_are_joined_by_lines(tiny_server):
    parts = [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "b"}]
    assert "assistant\na\nb<|im_end|>" in rendered(tiny_server, [{"role": "assistant", "content": parts}])


def test_a_developer_message_is_a_system_message(tiny_server):
    user = {"role": "user", "content": "Hi"}
    as_system = rendered(tiny_server, [{"role": "system", "content": "Be brief"}, user])
    assert rendered(tiny_server, [{"role": "developer", "content": "Be brief"}, user]) == as_system


def test_the_final_message_can_be_continued(tiny_server):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    assert rendered(tiny_server, messages, continue_final_message=True).endswith("assistant\nWell,")
    assert rendered(tiny_server, messages).endswith("Well,<|im_end|>\n<|im_start|>assistant\n")


def test_odd_text_reaches_the_model_unchanged(tiny_server):
    text = "\x00\ufeff\u202e😀 e\u0301\r\n{{ 7 * 7 }} {% x %} \\u0041 %s \U0010ffff" + '["{' * 200
    assert f"user\n{text}<|im_end|>" in rendered(tiny_server, [{"role": "user", "content": text}])
    assert ask(tiny_server, COMPLETIONS, text, echo=True, max_tokens=0).only.text == text


@every_route
def test_null_is_the_same_as_leaving_a_field_out(tiny_server, route):
    spec = tiny_server.http.get("/openapi.json").json()
    schemas = spec["components"]["schemas"]
    name = spec["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]

    def nulls(struct):
        return dict.fromkeys(schemas[f"{name.split('.')[0]}.{struct}"]["properties"])

    body = body_for(route, "Hi", seed=1, temperature=1)
    filled = nulls(name.split(".")[1]) | body
    assert len(filled) > 20
    if route == GENERATE:
        filled["sampling_params"] = nulls("SamplingParams") | body["sampling_params"]
    elif route == CHAT:
        filled["messages"] = [nulls("ChatMessage") | body["messages"][0]]
    key = "output_ids" if route == GENERATE else "choices"
    assert post(tiny_server, route, filled).json()[key] == post(tiny_server, route, body).json()[key]


@every_route
def test_what_routers_and_sdks_add_changes_nothing(tiny_server, route):
    added = {"model": "any/name", "user": "u", "metadata": {"a": "b"}, "store": False, "best_of": 1, "top_k": -1}
    added |= {"return_hidden_states": False, "bootstrap_room": 7, "data_parallel_rank": 0, "not_a_field": [{}]}
    key, body = "output_ids" if route == GENERATE else "choices", body_for(route)
    assert post(tiny_server, route, body | added).json()[key] == post(tiny_server, route, body).json()[key]


@openai_routes
def test_the_reply_carries_the_callers_id_and_model_name(tiny_server, route):
    named = post(tiny_server, route, body_for(route, rid="mine é\n", model="alias")).json()
    assert (named["id"], named["model"]) == ("mine é\n", "alias")
    assert post(tiny_server, route, body_for(route)).json()["model"] == tiny_server.model


@every_route
def test_only_requests_with_one_salt_share_a_prefix(tiny_server, route):
    prompt = uuid.uuid4().hex * 3

    def cached(**fields):
        return ask(tiny_server, route, prompt, max_tokens=1, **fields).cached_tokens

    spaces = [{}, {"cache_salt": "a"}, {"cache_salt": "é"}, {"extra_key": "a"}, {"cache_salt": "a", "extra_key": "a"}]
    assert [cached(**space) for space in spaces] == [0] * len(spaces)
    assert all(cached(**space) >= 64 for space in spaces)


def test_neighbours_keep_their_own_settings_and_fail_alone(tiny_server):
    settings = [
        {"max_tokens": 90, "ignore_eos": True},
        {"max_tokens": 70, "temperature": 1, "seed": 1, "top": 5},
        {"max_tokens": 50, "temperature": 1, "seed": 1, "top_k": 3, "n": 2},
        {"max_tokens": 80, "logit_bias": {"70": 4, str(EOS): -100}, "frequency_penalty": 1},
        {"max_tokens": 60, "regex": "[ab]{4}", "top": 1},
        {"max_tokens": 99, "temperature": 1.5, "seed": 2, "stop": "e", "min_tokens": 20},
    ]
    jobs = [(route, fields) for route in ROUTES for fields in settings]
    alone = [ask(tiny_server, route, **fields) for route, fields in jobs]
    doomed = body_for(COMPLETIONS, **backtracking(tiny_server))
    with ThreadPoolExecutor(len(jobs) + 1) as pool:
        with paused(tiny_server):  # So that all begin in one step.
            failure = pool.submit(post, tiny_server, COMPLETIONS, doomed)
            together = pool.map(lambda job: ask(tiny_server, job[0], stream=True, **job[1]), jobs)
            tiny_server.wait_for(lambda stats: stats["waiting"] == 1 + sum(len(answer.choices) for answer in alone))
        assert list(together) == alone
    assert "stop_regex" in refusal(failure.result())["message"]

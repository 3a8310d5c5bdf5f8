"""Logprobs of outputs and of prompts."""

import math

import pytest
from support.checkpoints import VOCAB_SIZE
from support.dialects import CHAT, COMPLETIONS, GENERATE, ask, body_for, events_of, every_route, post, streamed_or_not

# Longer than a prefill chunk, so that scores come in several slices.
LONG = [3 + (7 * at) % 300 for at in range(700)]


@streamed_or_not
def test_chat_bytes_spell_the_text_even_inside_characters(tiny_server, stream):
    reply = post(tiny_server, CHAT, body_for(CHAT, regex="é😀中", top=20, max_tokens=30, stream=stream))
    choices = [part["choices"][0] for part in (events_of(reply) if stream else [reply.json()])]
    entries = [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == "é😀中".encode()
    assert (entries[0]["token"], entries[0]["bytes"]) == (r"bytes:\xc3", [0xC3])
    others = [other for entry in entries for other in entry["top_logprobs"]]
    assert len(others) == 20 * len(entries)
    assert all(bytes(o["bytes"]).decode() == o["token"] for o in others if not o["token"].startswith("bytes:"))


@every_route
@streamed_or_not
def test_each_token_has_the_alternatives_of_its_own_position(tiny_server, route, stream):
    choice = ask(tiny_server, route, stream=stream, top=3, max_tokens=30, ignore_eos=True, stop="never seen").only
    assert len(choice.logprobs) == len(choice.token_ids) == 30
    assert [top[0] for top in choice.top] == choice.logprobs
    assert all(top == sorted(top, reverse=True) for top in choice.top)


def test_logprobs_stream_in_step_while_a_tool_parser_holds_text_back(tiny_server):
    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "lamp", "parameters": parameters}}]
    fields = {"tools": tools, "tool_choice": tools[0], "top": 2, "max_tokens": 200}
    whole = ask(tiny_server, CHAT, **fields)
    assert (whole.only.finish, len(whole.only.top)) == ("tool_calls", whole.completion_tokens)
    assert ask(tiny_server, CHAT, stream=True, **fields) == whole


def test_the_routes_agree_on_one_prompt(tiny_server):
    prompt = post(tiny_server, "/tokenize", {"messages": [{"role": "user", "content": "Hi"}]}).json()["tokens"]
    chat = ask(tiny_server, CHAT, "Hi", top=1)
    assert chat == ask(tiny_server, COMPLETIONS, prompt, top=1) == ask(tiny_server, GENERATE, prompt, top=1)


@every_route
@pytest.mark.parametrize("fields", [{"regex": "[ab]{4}"}, {"temperature": 1e-4}, {"logit_bias": {"5": -100, "6": 100}}])
def test_logprobs_are_finite_under_masks_and_cold_sampling(tiny_server, route, fields):
    choice = ask(tiny_server, route, top=20, **fields).only
    values = choice.logprobs + [value for top in choice.top for value in top]
    assert len(values) > 20
    assert all(-9999 <= value <= 0 for value in values)


@streamed_or_not
@pytest.mark.parametrize("limit", [0, 1])
def test_echo_scores_every_prompt_token_alike_cold_and_warm(tiny_server, stream, limit):
    fields = {"echo": True, "top": 1, "max_tokens": limit, "cache_salt": f"echo {stream} {limit}"}
    cold = ask(tiny_server, COMPLETIONS, LONG, stream=stream, **fields)
    assert len(cold.only.logprobs) == len(cold.only.top) == len(LONG) + limit
    assert cold.only.logprobs[0] is cold.only.top[0] is None
    assert all(value <= top[0] < 0 for value, top in zip(cold.only.logprobs[1:], cold.only.top[1:], strict=True))
    assert ask(tiny_server, COMPLETIONS, LONG, cache_salt=fields["cache_salt"]).cached_tokens > 600
    assert ask(tiny_server, COMPLETIONS, LONG, stream=stream, **fields) == cold


def test_scoring_a_generated_text_gives_the_logprobs_it_was_generated_with(tiny_server):
    made = ask(tiny_server, COMPLETIONS, LONG[:40], top=2, temperature=1, seed=3, ignore_eos=True).only
    scored = ask(tiny_server, COMPLETIONS, LONG[:40] + made.token_ids, echo=True, top=2, max_tokens=0).only
    assert (scored.logprobs[40:], scored.top[40:]) == (made.logprobs, made.top)


def test_text_offsets_point_at_each_token(tiny_server):
    body = body_for(COMPLETIONS, "the é😀 ledger", echo=True, top=0, regex="é😀中", max_tokens=30)
    (choice,) = post(tiny_server, COMPLETIONS, body).json()["choices"]
    assert choice["text"] == "the é😀 ledgeré😀中"
    placed = list(zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True))[:-1]
    for token, at in placed:
        if token.startswith("bytes:"):
            assert bytes.fromhex(token[6:].replace("\\x", "")) in choice["text"][at].encode()
        else:
            assert choice["text"].startswith(token, at)


@pytest.mark.parametrize("start", [0, 1, 17, 650, 699, 700, 5000])
def test_generate_scores_the_prompt_from_any_position(tiny_server, start):
    body = body_for(GENERATE, LONG, top=2, max_tokens=1)
    every = post(tiny_server, GENERATE, body | {"logprob_start_len": 0}).json()["meta_info"]
    some = post(tiny_server, GENERATE, body | {"logprob_start_len": start}).json()["meta_info"]
    assert [entry[1] for entry in some["input_token_logprobs"]] == LONG[start:]
    assert all(entry[0] is None for entry in some["input_token_logprobs"][:1])
    for column in ("input_token_logprobs", "input_top_logprobs"):
        assert some[column][1:] == every[column][start + 1 :]


def test_generate_scores_listed_ids_at_every_position(tiny_server):
    body = body_for(GENERATE, "Hi there", top=1, max_tokens=3, ignore_eos=True)
    body |= {"token_ids_logprob": list(range(VOCAB_SIZE)), "logprob_start_len": 0, "return_text_in_logprobs": True}
    meta = post(tiny_server, GENERATE, body).json()["meta_info"]
    assert "".join(text for _, _, text in meta["input_token_logprobs"]) == "Hi there"
    chosen = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
    for entry, listed in zip(
        chosen, meta["input_token_ids_logprobs"][1:] + meta["output_token_ids_logprobs"], strict=True
    ):
        assert listed[entry[1]] == entry
        assert sum(math.exp(logprob) for logprob, _, _ in listed) == pytest.approx(1, abs=1e-4)

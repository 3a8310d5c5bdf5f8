"""A fixed load whose replies must not depend on how it is served. Each feature that promises the same bits runs it."""

import random
from concurrent.futures import ThreadPoolExecutor


def make_load(vocab_size=300):
    """Prompts that share prefixes and end anywhere in a page, greedy and seeded, with and without rules."""
    rng = random.Random(0)
    shared = rng.choices(range(3, vocab_size), k=150)
    settings = [
        {},
        {"temperature": 1.0, "sampling_seed": 0},
        {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "sampling_seed": 7},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"temperature": 1.2, "min_p": 0.02, "presence_penalty": 1.0, "sampling_seed": 9},
        {"temperature": 1.0, "sampling_seed": 3, "regex": "[a-m ]{300}", "ignore_eos": False},
    ]
    lengths = (0, 1), (150, 5), (150, 42), (37, 20), (0, 64), (100, 1)
    prompts = [shared[:common] + rng.choices(range(3, vocab_size), k=own) for common, own in lengths]
    return [(p, {"max_new_tokens": 110, "ignore_eos": True} | s) for p, s in zip(prompts, settings, strict=True)]


def bits(reply):
    meta = reply["meta_info"]
    return reply["output_ids"], reply["text"], meta["output_token_logprobs"], meta["finish_reason"]


def alone(server, load):
    """Each request on an idle server with an empty cache."""
    replies = []
    for prompt, params in load:
        assert server.http.post("/flush_cache").status_code == 200
        replies.append(server.generate(prompt, **params))
    return replies


def together(server, load):
    """Paused while they arrive, so that they really are in one batch, and always in this order."""
    server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    with ThreadPoolExecutor(len(load)) as pool:
        replies = []
        for prompt, params in load:
            replies.append(pool.submit(server.generate, prompt, **params))
            server.wait_for(lambda stats: stats["waiting"] == len(replies) or any(reply.done() for reply in replies))
        server.http.post("/continue_generation", json={}).raise_for_status()
        return [reply.result() for reply in replies]


def assert_same(replies, expected):
    assert list(map(bits, replies)) == list(map(bits, expected))

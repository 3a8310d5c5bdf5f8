"""A request's tokens and logprobs do not depend on where its prefix came from."""

import pytest
import torch
from support.gguf_files import tiny_gguf
from support.local import DECODE, PREFILL, hand_over
from support.speculation import tiny_head
from support.workers import random_tokens

MODELS = ["llama", "qwen3_5_text", "granitemoehybrid", "mamba2"]
CASES = [(model, None) for model in MODELS]
CASES += [(model, algorithm) for model in MODELS[:2] for algorithm in ("NGRAM", "STANDALONE", "EAGLE3")]
CASES += [(model, "NEXTN") for model in ("qwen3_5_text", "glm_moe_dsa")]
PROMPT = random_tokens(150)


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def start(request, local, checkpoint, tmp_path):
    model, algorithm = request.param
    mtp = "random" if algorithm == "NEXTN" else None
    folder = checkpoint(model, num_hidden_layers=4) if model == "llama" else checkpoint(model, mtp=mtp)
    settings = {"max_total_tokens": None, "memory_budget": 2**28} if model == "mamba2" else {"max_total_tokens": 256}
    settings |= {} if model in ("llama", "glm_moe_dsa") else {"max_mamba_cache_size": 6}
    speculation = {"speculative_algorithm": algorithm, "speculative_num_steps": 3} if algorithm else {}
    if algorithm == "STANDALONE":
        speculation["speculative_draft_model_path"] = str(checkpoint("llama"))
    if algorithm == "EAGLE3":
        head = tiny_head(tmp_path / "head", layer_ids=[-1, 0, 1], pickled=True)
        speculation["speculative_draft_model_path"] = str(head)

    def start(*, plain=False, **more):
        return local(folder, **settings | ({} if plain else speculation) | more)

    return start


def draft_kv(server):
    """A draft's lane that came back wrong would change no token, so the proposals' own KV is looked at."""
    pools = [pool.flatten(1) for pool, _ in server.worker.beside_kv().values()]
    return {hash(page.numpy().tobytes()) for page in torch.cat(pools, dim=1)[:64]} if pools else set()


def assert_speculated(server, reply, first_lanes):
    if server.config.speculative_algorithm:
        assert reply.finished.acceptance.proposed
    if server.worker.beside_kv():
        assert len(draft_kv(server) & first_lanes) >= 144 // 16


def test_from_the_device_the_host_and_the_disk(start, disk):
    expected = start(plain=True).generate(PROMPT, 40).bits
    server, restarted = start(enable_hierarchical_cache=True, hicache_ratio=8.0, **disk), start(**disk)
    cold, warm, first_lanes = server.generate(PROMPT, 40), server.generate(PROMPT, 40), draft_kv(server)
    for seed in range(1, 7):
        server.generate(random_tokens(100, seed), 2)
    replies = [cold, warm, server.generate(PROMPT, 40), *(restarted.generate(PROMPT, 40) for _ in range(2))]
    assert [reply.bits for reply in replies] == [expected] * 5
    sources = [(r.started.cached_tokens, r.started.from_host, r.started.from_storage) for r in replies]
    assert sources == [(0, 0, 0), (144, 0, 0), (144, 144, 0), (144, 0, 144), (144, 0, 0)]
    assert_speculated(server, replies[2], first_lanes)
    assert_speculated(restarted, replies[4], first_lanes)
    fetched = next(done for done in restarted.copied if done.kind == "fetch")
    assert fetched.drafted == (9 if server.config.speculative_algorithm == "STANDALONE" else 0)


def test_through_a_prefill_and_a_decode_server(start):
    alone, prefill, decode = start(), start(**PREFILL), start(**DECODE)
    prompts = [PROMPT, PROMPT[:1], PROMPT[:16], PROMPT[:17], PROMPT[:97], PROMPT]
    expected = [alone.generate(prompt, 40) for prompt in prompts]
    pairs = [hand_over(prefill, decode, prompt, 40) for prompt in prompts[:-1]]
    assert all(reply.wait() for _, reply in pairs)
    pairs.append(hand_over(prefill, decode, PROMPT, 40))  # Now NGRAM has seen the answer.
    assert [reply.bits for _, reply in pairs] == [reply.bits for reply in expected]
    assert [first.bits[0] for first, _ in pairs] == [reply.tokens[:1] for reply in expected]
    prefill.assert_balanced()
    decode.assert_balanced()
    assert decode.pages_moved("receive") == prefill.pages_moved("send") == 9 + 0 + 0 + 1 + 6 + 9
    assert_speculated(decode, pairs[-1][1], draft_kv(alone))


def test_a_gguf_file_through_a_prefill_and_a_decode_server(local, tmp_path):
    path, other = (tiny_gguf(tmp_path / str(seed), "qwen3_5_text", "Q8_0 Q4_0", seed=seed) for seed in (0, 1))
    prefill, decode = local(path, **PREFILL), local(path, **DECODE)
    assert hand_over(prefill, decode, PROMPT, 20)[1].bits == local(path).generate(PROMPT, 20).bits
    decode.assert_balanced()
    assert decode.pages_moved("receive") == 9
    assert "the weights' digest" in hand_over(prefill, local(other, **DECODE), PROMPT)[1].error

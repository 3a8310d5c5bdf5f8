"""The cuda back end on four ranks, under Triton's interpreter and on gloo: two attention groups, and an MTP head."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.accuracy import transformers_logprobs
from support.checkpoints import tiny_checkpoint
from support.cuda import HAS_GPU
from support.flips import flipping_while_there_is
from support.ranks import on_rank
from support.workers import random_tokens

pytest.importorskip("triton")


@pytest.mark.skipif(HAS_GPU, reason="it needs Triton's interpreter")
def test_groups_of_any_size_share_graphs_and_sum_in_16_bits_with_a_split_head(launch, tmp_path):
    layers = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "head_dim": 16}
    folder = tiny_checkpoint(tmp_path, "qwen3_5_text", mtp="random", **layers)
    flags = "--device", "cpu", "--kernel-backend", "cuda", "--dtype", "float16", "--cpu-threads", 1
    flags += "--tp", 4, "--dp", 2, "--enable-dp-attention", "--max-running-requests", 2, "--chunked-prefill-size", 24
    server = launch(*flags, "--speculative-algorithm", "NEXTN", "--speculative-num-steps", 2, model=folder)
    info = server.http.get("/server_info").json()
    assert {"decode_graphs", "prefill_graphs", "narrow_collectives", "split_head"} <= {*info["fast_paths"]}
    asked = [(0, random_tokens(40), 3), (1, random_tokens(3, 1), 7), (1, random_tokens(5, 2), 2)]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda one: on_rank(server, *one), asked))
    for (_, prompt, count), reply in zip(asked, replies, strict=True):
        logprobs, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
        expected = transformers_logprobs(folder, prompt + list(tokens))[-count:]
        assert logprobs == pytest.approx(expected[range(count), tokens].tolist(), abs=0.03)
        assert logprobs == pytest.approx(expected.amax(1).tolist(), abs=0.03)
    assert replies[1]["meta_info"]["spec_verify_ct"] > 0
    server.assert_balanced()


@pytest.mark.skipif(HAS_GPU, reason="it needs Triton's interpreter")
def test_the_ranks_of_a_hybrid_flip_after_every_step(launch, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    folder = tiny_checkpoint(tmp_path / "model", "qwen3_5_text", **layers)
    flags = "--device", "cpu", "--kernel-backend", "cuda", "--dtype", "float16", "--cpu-threads", 1
    flags += "--tp", 2, "--enable-phase-flip", "--phase-flip-policy", "manual", "--chunked-prefill-size", 16
    (switch := tmp_path / "switch").touch()
    server = launch(*flags, "--max-running-requests", 1, model=folder, env=flipping_while_there_is(switch))
    reply = on_rank(server, 0, prompt := random_tokens(20), 4)
    logprobs, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    assert logprobs == pytest.approx(
        transformers_logprobs(folder, prompt + list(tokens))[-4:].amax(1).tolist(), abs=0.03
    )
    assert server.stats()["phase"]["flips"] >= 4

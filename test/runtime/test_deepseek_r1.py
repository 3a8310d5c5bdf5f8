"""A shrunk DeepSeek-R1, started as the real one is: quantized, with DP attention, a host tier and its own head."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support import ranks
from support.quantized import quantized_checkpoint
from support.ranks import assert_mirrored, mirrors_of, on_rank
from support.threads import start_ranks
from support.workers import Job, random_tokens, run_jobs

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import Topology
from ledgerserve.protocol.sampling import Sampling

NEW_TOKENS = 20
FLAGS = (
    *("--tp", 4, "--dp", 2, "--enable-dp-attention", "--enable-hierarchical-cache", "--hicache-ratio", 8),
    *("--speculative-algorithm", "NEXTN", "--speculative-num-steps", 3),
    *("--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", 4),
    *("--max-total-tokens", 160, "--chunked-prefill-size", 40, "--cpu-threads", 1),
)
PROMPTS = [random_tokens(length, seed=length) for length in (70, 9, 101, 100)]


@pytest.fixture(scope="module", params=["block fp8", "modelopt nvfp4, plain head"])
def folder(request, tmp_path_factory):
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 64}
    return quantized_checkpoint(tmp_path_factory.mktemp("r1"), request.param, "deepseek_v3", mtp="trained", **sizes)


@pytest.fixture(scope="module")
def expected(folder):
    """Each prompt's tokens and logprobs on the same ranks, without speculation or any cache."""
    with ThreadPoolExecutor(4) as threads:
        config = Config(cpu_threads=1, max_total_tokens=512, dist_timeout=60)
        started = start_ranks(threads, config, Topology(tp_size=4, attention_groups=2), folder)
        shards = [rank.group_worker.shard for rank in started]

        def launch(plan):
            steps = threads.map(
                lambda rank: shards[rank].launch(plan) if rank < 2 else shards[rank].empty_pass(), range(4)
            )
            first, second, *_ = steps
            second.wait()
            return first

        group = SimpleNamespace(info=started[0].info, launch=launch, free_slots=lambda slots: None)
        outcomes = run_jobs(group, [Job(prompt, NEW_TOKENS, Sampling(logprobs=True)) for prompt in PROMPTS])
        list(threads.map(lambda shard: shard.close(), shards))
    return [(outcome.tokens, [one.logprob for one in outcome.logprobs]) for outcome in outcomes]


def test_both_ranks_speculate_with_the_same_bits_publish_their_events_and_balance(launch, folder, expected):
    server = launch(*FLAGS, *ranks.event_flags(2), model=folder)

    def ask(rank, index):
        reply = on_rank(server, rank, PROMPTS[index], NEW_TOKENS)
        meta = reply["meta_info"]
        assert (reply["output_ids"], [entry[0] for entry in meta["output_token_logprobs"]]) == expected[index]
        assert meta["dp_rank"] == rank and meta["spec_accept_rate"] > 0.4
        return meta["cached_tokens_details"]

    with mirrors_of(server) as mirrors, ThreadPoolExecutor() as pool:
        list(pool.map(ask, (0, 0, 1), (0, 1, 2)))
        assert_mirrored(server, mirrors)
        # The first group drafts beside an idle one, and then has evicted its first prompt.
        ask(0, 2), server.assert_balanced(), ask(0, 3), server.assert_balanced()
        from_host, from_device = pool.map(ask, (0, 1), (0, 2))
        assert (from_host["host"], from_device["device"]) == (64, 96)
        assert_mirrored(server, mirrors)
        assert all({medium for medium, _ in mirror.blocks} == {"GPU", "CPU_PINNED"} for mirror in mirrors)
    assert "not used" not in server.log and "Traceback" not in server.log

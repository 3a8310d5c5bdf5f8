"""The same ranks hold a model under two topologies at once. They are threads here, with real process groups."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.threads import start_ranks
from support.workers import Job, make_worker, random_tokens, run_job

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import Topology
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import NewSequence, PageRun, StepPlan

CONFIG = Config(kernel_backend="cpu", cpu_threads=1, max_total_tokens=64, dist_timeout=60)
PROMPT, SAMPLING = random_tokens(12), Sampling(logprobs=True)


def start(threads, topology, folder):
    return [rank.group_worker.shard for rank in start_ranks(threads, CONFIG, topology, folder)]


def step(threads, shards):
    def step_one(shard):
        sequence = NewSequence(0, PROMPT, len(PROMPT), SAMPLING, len(PROMPT))
        result = shard.launch(StepPlan([sequence], [PageRun(0, 0, [0])], [0], [0], [len(PROMPT)], [True])).wait()
        shard.worker.free_slots([0])
        return result

    result = list(threads.map(step_one, shards))[-1]
    return result.tokens[0], result.logprobs[0].logprob


def connections():
    return {one for one in psutil.Process().net_connections() if one.status == psutil.CONN_ESTABLISHED}


def test_ranks_step_under_each_of_two_topologies_and_one_closes_alone(tiny_model):
    whole = run_job(make_worker(tiny_model, CONFIG), Job(PROMPT, 1, SAMPLING))
    token, logprob, before = whole.tokens[0], whole.logprobs[0].logprob, connections()
    with ThreadPoolExecutor(2) as threads:
        by_heads = start(threads, Topology(tp_size=2), tiny_model)
        of_the_first = connections() - before
        by_layers = start(threads, Topology(stages=2), tiny_model)
        assert step(threads, by_layers) == (token, logprob)
        assert step(threads, by_heads) == (token, pytest.approx(logprob, abs=1e-3))
        list(threads.map(lambda shard: shard.close(), by_heads))
        assert of_the_first and not of_the_first & connections()
        assert step(threads, by_layers) == (token, logprob)
        list(threads.map(lambda shard: shard.close(), by_layers))

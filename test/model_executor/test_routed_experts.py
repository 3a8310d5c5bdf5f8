"""Each back end reports the experts that it really used."""

from importlib.util import find_spec

import numpy as np
import pytest
from support.checkpoints import tiny_checkpoint
from support.cuda import CUDA
from support.experts import transformers_experts
from support.workers import BACKENDS, load_worker, random_tokens

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import check_model
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import NewSequence, PageRun, StepPlan


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("experts"), "deepseek_v3")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_batch_of_several_slices_matches_transformers(folder, backend):
    worker = load_worker(folder, backend, enable_return_routed_experts=True, chunked_prefill_size=1024)
    prompts, firsts = [random_tokens(200, seed) for seed in range(5)], [0, None, 199, 200, 37]
    new = [NewSequence(at, one, 200, Sampling(experts_from=firsts[at]), 200) for at, one in enumerate(prompts)]
    pages = [PageRun(at, 0, list(range(at, 65, 5))) for at in range(5)]
    result = worker.launch(StepPlan(new, pages, list(range(5)), [0] * 5, [200] * 5, [True] * 5)).wait()
    assert result.experts.keys() == {0, 2, 4}
    for row, choices in result.experts.items():
        expected = transformers_experts(folder, prompts[row])[firsts[row] :]
        assert (choices.first, choices.tokens) == (firsts[row], len(expected))
        np.testing.assert_array_equal(np.frombuffer(choices.ids, np.int32).reshape(expected.shape), expected)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton exists only for Linux")
def test_the_cuda_back_end_matches_transformers_from_a_graph_too(tmp_path, doctor):
    folder, prompt = tiny_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1), random_tokens(5)
    settings = {"device": CUDA.config.device, "attention_backend": "triton", "max_running_requests": 1}
    worker = load_worker(folder, "cuda", enable_return_routed_experts=True, chunked_prefill_size=8, **settings)
    new, pages = [NewSequence(0, prompt, 5, Sampling(experts_from=0), 5)], [PageRun(0, 0, [3])]
    plans = StepPlan(new, pages, [0], [0], [4], [False]), StepPlan([], [], [0], [4], [1], [True])
    ids = b"".join(worker.launch(plan).wait().experts[0].ids for plan in plans)
    assert np.frombuffer(ids, np.int32).tolist() == transformers_experts(folder, prompt).flatten().tolist()


def test_the_plan_counts_them_with_the_kv(folder):
    plain, keeping = (load_worker(folder, enable_return_routed_experts=on).info for on in (False, True))
    assert keeping.kv_bytes_per_token - plain.kv_bytes_per_token == 4 * transformers_experts(folder, [3]).size


def test_a_dense_model_is_refused(tiny_model):
    config = Config(enable_return_routed_experts=True)
    with pytest.raises(ConfigError, match=r"--enable-return-routed-experts .* has none"):
        check_model(config, read_model_spec(tiny_model, config))

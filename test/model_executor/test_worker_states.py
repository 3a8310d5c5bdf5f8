"""A plan's state copies and `kept`, as a worker carries them out."""

import pytest
from support.checkpoints import tiny_checkpoint
from support.cuda import CUDA
from support.workers import load_worker, random_tokens

from ledgerserve.protocol.sampling import Sampling
from ledgerserve.protocol.step import NewSequence, PageRun, StateCopy, StepPlan

PROMPT = random_tokens(4)


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
def test_a_snapshot_resumes_from_the_kept_tokens(tmp_path, backend):
    if backend == "cuda":
        pytest.importorskip("triton")
    folder = tiny_checkpoint(tmp_path, "mamba2", num_hidden_layers=1)
    settings = {"device": CUDA.config.device, "disable_cuda_graph": True} if backend == "cuda" else {}
    worker = load_worker(folder, backend, max_total_tokens=None, max_mamba_cache_size=5, **settings)
    assert (worker.info.state_slots, worker.info.kv_bytes_per_token) == (5, 0)

    def finish(slot, start, **fields):
        new, pages = NewSequence(slot, PROMPT, 4, Sampling(logprobs=True), 4, state=slot), PageRun(slot, 0, [slot])
        plan = StepPlan([new], [pages], [slot], [start], [4 - start], [True], **fields)
        return worker.launch(plan).wait().logprobs[0].logprob

    expected = finish(0, 0, kept={0: 3}, snapshots=[StateCopy(0, 3)])
    assert worker.launch(StepPlan([], [], [], [], [], [], restores=[StateCopy(3, 4)])).wait().tokens == []
    assert finish(1, 3, restores=[StateCopy(4, 1)]) == pytest.approx(expected, abs=1e-5)
    # That step kept its token, so going on from its state sees the token twice.
    assert finish(2, 3, restores=[StateCopy(1, 2)]) != pytest.approx(expected, abs=1e-3)

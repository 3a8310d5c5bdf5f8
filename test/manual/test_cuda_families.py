"""Every family on the cuda back end: on a GPU if there is one, and else under Triton's interpreter, which is slow."""

import pytest
import torch
from support.accuracy import EVERY_TOKEN, small_worker, transformers_logprobs
from support.checkpoints import TINY, tiny_checkpoint
from support.cuda import CUDA
from support.workers import Job, random_tokens, run_job


@pytest.mark.parametrize("kind", TINY)
def test_it_matches_transformers(tmp_path, kind):
    """The prompt is longer than every window, chunk and budget."""
    folder, job = tiny_checkpoint(tmp_path, kind), Job(random_tokens(50), 2, EVERY_TOKEN, score_from=1)
    worker = small_worker(folder, "cuda", device=CUDA.config.device, max_running_requests=1)
    outcome = run_job(worker, job)
    ours = torch.tensor([one.of_token_ids for one in outcome.prompt_logprobs + outcome.logprobs])
    torch.testing.assert_close(ours, transformers_logprobs(folder, [*job.prompt, *outcome.tokens]), atol=1e-3, rtol=0)

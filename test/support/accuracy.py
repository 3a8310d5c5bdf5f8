"""Holds a worker's logprobs against those of transformers."""

import json

import torch
from support.checkpoints import VOCAB_SIZE, transformers_class
from support.workers import BACKENDS, Job, load_worker, random_tokens, run_jobs

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.sampling import Sampling

EVERY_TOKEN = Sampling(logprobs=True, token_ids_logprob=tuple(range(VOCAB_SIZE)))


def small_worker(folder, backend, **settings):
    """A model without attention takes no size for the KV pool."""
    if not read_model_spec(folder, Config(**settings)).kv:
        settings |= {"max_total_tokens": None, "max_mamba_cache_size": 4}
    return load_worker(folder, backend, **settings)


def transformers_logprobs(folder, tokens):
    text = (folder / "config.json").read_text(encoding="utf-8-sig")
    eager = {"attn_implementation": "eager"} if "attn_logit_softcapping" in text else {}  # The others ignore the cap.
    kind = transformers_class(json.loads(text).get("model_type"))
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **eager)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def assert_matches_transformers(folder, tolerance=1e-3, page_size=16, **settings):
    """Over the whole vocabulary, at each position of a chunked prompt and of the decode steps after it, in company."""
    job, expected = Job(random_tokens(150), 4, EVERY_TOKEN, score_from=1), {}
    for backend in BACKENDS:
        worker = small_worker(folder, backend, page_size=page_size, **settings)
        _, outcome = run_jobs(worker, [Job(random_tokens(9, seed=1), 3), job], chunk=67, page_size=page_size)
        ours = torch.tensor([one.of_token_ids for one in outcome.prompt_logprobs + outcome.logprobs])
        tokens = (*job.prompt, *outcome.tokens)
        if tokens not in expected:
            expected[tokens] = transformers_logprobs(folder, tokens)
        torch.testing.assert_close(
            ours, expected[tokens], atol=tolerance, rtol=0, msg=lambda text, b=backend: f"{b}: {text}"
        )


def assert_real_model_matches(worker, folder, prompt, tolerance):
    """The actual token and the five likeliest, at each position."""
    [outcome] = run_jobs(worker, [Job(prompt, 8, Sampling(logprobs=True, top_logprobs=5), score_from=1)])
    tokens = prompt + outcome.tokens
    expected = transformers_logprobs(folder, tokens)
    scores = outcome.prompt_logprobs + outcome.logprobs
    ids = torch.tensor([[token, *dict(one.top)] for token, one in zip(tokens[1:], scores, strict=True)])
    ours = torch.tensor([[one.logprob, *dict(one.top).values()] for one in scores])
    torch.testing.assert_close(ours, expected.gather(1, ids), atol=tolerance, rtol=0)
    torch.testing.assert_close(ours[:, 1:], expected.topk(5).values, atol=tolerance, rtol=0)

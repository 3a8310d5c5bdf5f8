"""Published checkpoints that are too large to download in CI, against transformers in float32."""

import pytest
from support.accuracy import assert_real_model_matches
from support.checkpoints import real_checkpoint
from support.workers import load_worker
from tokenizers import Tokenizer

pytestmark = pytest.mark.timeout(1800)

TEXT = " ".join(f"On day {day}, the ledger showed {day * 37 % 101} free pages and nobody waited." for day in range(4))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_logprobs(name):
    folder = real_checkpoint(name)
    worker = load_worker(folder, "cpu", max_total_tokens=1024)
    assert not worker.info.warnings
    assert_real_model_matches(
        worker, folder, Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids, 0.05
    )

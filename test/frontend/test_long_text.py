"""A long text gets the ids of the whole, though the library never sees the whole."""

import asyncio
import json
import math
import random

import pytest
from support.checkpoints import real_checkpoint
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend

from ledgerserve.config.settings import Config
from ledgerserve.frontend.long_text import WINDOW_CHARS, LongText, TooManyTokensError
from ledgerserve.frontend.tokenizer import Tokenizer

UNITS = [
    "the ledger counts ",
    "it's ",
    "a",
    "ab",
    "=",
    " ",
    "\n",
    "\n ",
    "7",
    "123",
    "账本",
    "é😀",
    "e\u0301",
    "<s>",
    "AB",
]
# Digits by threes from the right, and blanks up to their last line feed: both look ahead without end.
WORDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))| ?\p{L}+| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+"


def mixture(rng, chars, longest):
    text = ""
    while len(text) < chars:
        text += (unit := rng.choice(UNITS)) * rng.randint(1, max(1, rng.choice([8, longest]) // len(unit)))
    return text


@pytest.fixture(scope="module", params=["real", "far-sighted", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    if request.param == "real":
        return Tokenizer(Config(), real_checkpoint())
    folder, backend = tmp_path_factory.mktemp("tokenizer"), Backend(models.BPE())
    if request.param == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Split(Regex(WORDS), "isolated")
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<s>"], max_token_length=12, show_progress=False)
    backend.train_from_iterator([mixture(random.Random(0), 20_000, 40)], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> <s> $A <s>", special_tokens=[("<s>", 0)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return Tokenizer(Config(), folder)


def encode(tokenizer, text, most=math.inf):
    """The ids, or the error, and the size of each job."""
    sizes = []

    async def run(chars, job):
        sizes.append(chars)
        return job()

    try:
        return tokenizer.with_special_tokens(asyncio.run(LongText(tokenizer, text, run).encode(most))).tolist(), sizes
    except TooManyTokensError as error:
        return error, sizes


def test_windows_join_to_the_ids_of_the_whole(tokenizer):
    rng, chars = random.Random(1), WINDOW_CHARS + 5000
    runs = ["x" + unit * (chars // len(unit)) for unit in ("a", "=", "账本", "ab")]
    lead = mixture(rng, WINDOW_CHARS - 3000, 8)
    across_the_cut = [f"{lead}x{run}x" for run in ("1" * 6001, "1" * 6002, "\n" + " " * 6000 + "\n")]
    for text in [*runs, *across_the_cut, *(mixture(rng, 2 * chars, longest) for longest in (8, 300, 3000))]:
        ids, sizes = encode(tokenizer, text)
        assert ids == tokenizer.encode(text)
        assert max(sizes) == WINDOW_CHARS


def test_a_run_that_cannot_be_cut_is_served_if_it_fits_exactly(tokenizer):
    text = "x" + " " * (2 * WINDOW_CHARS + 1) + "\nx"
    assert encode(tokenizer, text, most=len(whole := tokenizer.encode(text)))[0] == whole


@pytest.mark.parametrize("unit", ["the ledger counts ", "ab", " "])
def test_the_work_ends_once_the_text_cannot_fit(tokenizer, unit):
    error, sizes = encode(tokenizer, unit * (10**6 // len(unit)), most=500)
    assert error.at_least > 500
    assert sum(sizes) <= 4 * WINDOW_CHARS

"""A real embedder and a real cross-encoder under one budget, through the front end and against transformers."""

import asyncio
import itertools

import pytest
import torch
from support.workers import random_tokens

from ledgerserve.config.settings import Config
from ledgerserve.frontend.generation import Generation, GenerationError
from ledgerserve.frontend.pooling.request import PoolRequest, TokenIds
from ledgerserve.protocol import control
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.maintenance import PARTS
from ledgerserve.runtime.background import Background
from ledgerserve.runtime.stack import running_models

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LONG = "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres. " * 30
TEXTS = ["How many people live in Berlin?", "Ünïcode, 東京 and [SEP] 🙂", "a", LONG[:700]]


class Stack:
    def __init__(self, background):
        self.call, (self.embedder, self.reranker) = background.call, background.value

    def pool(self, inputs, model=None, **fields):
        return self.call((model or self.embedder).frontend.pool(PoolRequest(inputs=inputs, **fields)))

    def admin(self, command):
        return self.call(self.embedder.controller.admin(command))


@pytest.fixture(scope="module")
def stack():
    settings = {"cpu_threads": 1, "memory_budget": 200 << 20, "max_queued_requests": 2048}
    background = Background(
        lambda: running_models([Config(model_path=one, **settings) for one in (EMBEDDER, RERANKER)])
    )
    yield Stack(background)
    background.close()


@torch.no_grad()
def of_transformers(name, kind, *texts, **options):
    import transformers

    side = options.pop("truncation_side", "right")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, truncation_side=side)
    batch = tokenizer(*texts, padding=True, truncation=True, return_tensors="pt", **options)
    return getattr(transformers, kind).from_pretrained(name)(**batch)[0], batch["attention_mask"]


def assert_close(results, expected, mask):
    assert [one.prompt_tokens for one in results] == mask.sum(1).tolist()
    torch.testing.assert_close(torch.tensor([one.values for one in results]), expected, rtol=0, atol=0.01)


def test_embeddings(stack):
    states, mask = of_transformers(EMBEDDER, "AutoModel", [*TEXTS, LONG * 100], max_length=256)
    expected = torch.nn.functional.normalize((states * mask[..., None]).sum(1))
    assert_close(results := stack.pool([*TEXTS, LONG * 100], truncate=-1), expected, mask)
    assert [stack.pool([text])[0].packed for text in TEXTS] == [one.packed for one in results[:-1]]


@pytest.mark.parametrize(("length", "side"), [(64, "right"), (41, "left")])
def test_scores_of_pairs_that_are_cut(stack, length, side):
    pairs = list(itertools.product(TEXTS[::3], TEXTS))
    options = {"max_length": length, "truncation_side": side}
    kind, halves = "AutoModelForSequenceClassification", map(list, zip(*pairs, strict=True))
    expected = of_transformers(RERANKER, kind, *halves, **options)
    assert_close(stack.pool(pairs, stack.reranker, truncate=length, truncation_side=side), *expected)


@pytest.mark.parametrize(
    ("inputs", "fields", "message"),
    [
        (["a", LONG], {}, r"Input 1 .* 256 tokens .* send `truncate`: -1"),
        ([LONG * 100], {}, r"Input 0 .* characters"),
        ([TokenIds([101, 100257])], {}, "100257.* check_embedding_ctx_length=False"),
        ([TokenIds([])], {}, "no tokens"),
        ([TokenIds([101, 102], [0, 2])], {}, "type from 0 to 1"),
        ([], {}, "Give 1 to 2048"),
        (["a"] * 2049, {}, "Give 1 to 2048"),
        (["a"], {"dimensions": 100}, "matryoshka"),
        (["a"], {"truncate": 257}, "Give 1 to 256"),
        (["a"], {"truncate": 1}, "no room for the special tokens"),
        (["a"], {"prompt_name": "query"}, "prompts are none"),
    ],
)
def test_bad_input(stack, inputs, fields, message):
    with pytest.raises(RequestError, match=message):
        stack.pool(inputs, **fields)


def test_ids_equal_their_text_and_foreign_ones_are_logged(stack, caplog):
    ids = stack.embedder.frontend.tokenizer.encode(LONG)
    own, text = stack.pool([TokenIds(ids), LONG], truncate=20)
    assert own.packed == text.packed and not caplog.text
    stack.pool([TokenIds(ids[1:9])])
    assert "check_embedding_ctx_length=False" in caplog.text


def test_it_generates_nothing_and_is_still_probed(stack):
    with pytest.raises(RequestError, match="can embed text, and not generate"):
        stack.call(stack.embedder.frontend.generate([Generation(prompt="a")], streaming=False))
    assert stack.admin(control.ProbeHealth()) is None


def test_a_full_queue_a_query_beside_it_an_abort_and_a_client_that_leaves(stack):
    frontend, controller = stack.embedder
    many = PoolRequest(inputs=[TokenIds(random_tokens(200))] * 2048, rids=["many"] * 2048)

    async def begin():
        task = asyncio.create_task(frontend.pool(many))
        while not 0 < controller.client.open_sequences < 2048:  # Until one has left the queue, it has no room.
            await asyncio.sleep(0.01)
        return task

    async def scenario():
        task = await begin()
        with pytest.raises(UnavailableError, match="queue is full"):
            await frontend.pool(PoolRequest(inputs=["a"] * 1000))
        assert await frontend.pool(PoolRequest(inputs=["A query goes first."]))
        assert controller.client.open_sequences > 1024
        await controller.admin(control.AbortByRid("many"))
        with pytest.raises(GenerationError, match="aborted"):
            await task
        while controller.client.open_sequences:
            await asyncio.sleep(0.01)
        before = controller.client.reports[0].computed_tokens
        (await begin()).cancel()
        while controller.client.open_sequences:
            await asyncio.sleep(0.01)
        assert controller.client.reports[0].computed_tokens - before < 200 * 1024

    stack.call(scenario())


def test_sleep_and_the_budget(stack):
    before = stack.pool(TEXTS)[0].packed
    assert stack.admin(control.ReleaseMemory(PARTS, EMBEDDER)) is None
    assert stack.embedder.controller.memory.jobs.resident_bytes == 0
    stack.admin(control.RestoreMemory(PARTS, EMBEDDER))
    stack.admin(control.MemoryBudget(150 << 20))
    assert stack.pool(TEXTS)[0].packed == before

"""Which rank each method picks."""

import pytest

from benchmark.dispatch import Cluster
from ledgerserve.bench.traces import TraceRequest
from ledgerserve.config.settings import Config
from ledgerserve.controller.dispatch import Dispatcher
from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.inputs import Image
from ledgerserve.protocol.messages import Finished, SequenceRequest, Token


class Ranks:
    def __init__(self, method="auto", cache_tokens=4096, **settings):
        self.dispatcher = Dispatcher(Config(load_balance_method=method, **settings), 3)
        self._cache_tokens, self.placed = [cache_tokens] * 3, []

    def send(self, tokens, **fields):
        sequence = SequenceRequest(tokens=tokens, max_new_tokens=1, **fields)
        self.placed.append(self.dispatcher.place(len(self.placed), sequence, self._cache_tokens))
        return self.placed[-1]

    def end(self, id):
        self.dispatcher.hear(self.placed[id], [Token(id, 0), Finished(id, "length")])

    def serve(self, tokens, **fields):
        self.send(tokens, **fields)
        self.end(len(self.placed) - 1)
        return self.placed[-1]


def test_the_choices_of_a_prompt_are_hashed_once_but_another_salt_is_not_taken_for_them():
    class Counted(list):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    ranks, prompt = Ranks("cache_aware"), Counted([1] * 640)
    assert [ranks.serve(prompt) for _ in range(4)] == [0] * 4 and prompt.reads == 1
    assert ranks.serve(prompt, cache_salt="other") != 0


def test_a_prefix_is_followed_by_its_adapters_content_and_not_its_name():
    ranks, chosen = Ranks("cache_aware"), [AdapterRef("a", b"1", ""), AdapterRef("a", b"2", ""), None]
    assert [ranks.serve([1] * 640, adapter=adapter) for adapter in chosen] == [0, 1, 2]
    assert ranks.serve([1] * 640, adapter=AdapterRef("b", b"2", "")) == 1


def test_a_prompt_follows_its_own_image_and_no_other():
    ranks, prompt = Ranks("cache_aware"), [1] * 640
    cat, dog = ((Image(3, 8, 8, name * 32),) for name in (b"c", b"d"))
    assert [ranks.serve(prompt, images=images) for images in (cat, cat, dog, dog, cat)] == [0, 0, 1, 1, 0]


def test_round_robin_ignores_load_and_a_pinned_request_takes_no_turn():
    ranks = Ranks("round_robin")
    assert [ranks.send([1] * 999), ranks.send([1], dp_rank=0), *(ranks.serve([1]) for _ in range(3))] == [0, 0, 1, 2, 0]


@pytest.mark.parametrize(("method", "expected"), [("total_requests", 0), ("total_tokens", 2)])
def test_the_least_loaded_rank_by_requests_or_by_tokens_with_their_output(method, expected):
    ranks = Ranks(method)
    for rank, length in (0, 100), (1, 1), (1, 1), (2, 5), (2, 5):
        ranks.send([1] * length, dp_rank=rank)
    ranks.dispatcher.hear(1, [Token(1, 0)] * 20)
    assert ranks.serve([1]) == expected
    ranks.end(1), ranks.end(2)
    assert ranks.send([1]) == 1


def test_the_longest_prefix_wins_but_not_across_salts_or_a_flush():
    ranks, prompt = Ranks(), list(range(600))
    ranks.serve(prompt[:200], dp_rank=1), ranks.serve(prompt[:400], dp_rank=2)
    assert [ranks.serve([*prompt, ending]) for ending in range(3)] == [2, 2, 2]
    assert ranks.serve(prompt, cache_salt="other") == 0
    ranks.dispatcher.forget(2)
    assert ranks.serve(prompt) == 1


def test_a_burst_stays_with_its_prefix_until_that_rank_is_overloaded():
    ranks = Ranks()
    placed = [ranks.send([7] * 1024 + [own] * 32) for own in range(120)]
    assert set(placed[:8]) == {0}
    assert max(map(placed.count, range(3))) <= 45


def test_a_short_prefix_is_not_worth_a_long_queue():
    ranks = Ranks()
    assert ranks.send([7] * 64 + [1] * 4000) != ranks.send([7] * 64 + [2] * 4000)


def test_what_a_cache_cannot_hold_any_more_is_forgotten_from_the_end():
    ranks, old = Ranks(cache_tokens=512), [1] * 512
    ranks.serve(old, dp_rank=0), ranks.serve(old[:256], dp_rank=1), ranks.serve([2] * 384, dp_rank=0)
    assert ranks.serve(old[:256]) == 1
    ranks.dispatcher.forget(1), ranks.serve([3])
    assert ranks.serve(old) == 0


@pytest.mark.parametrize(
    "method", ["cache_aware", "round_robin", "total_requests", "total_tokens", "follow_bootstrap_room"]
)
def test_an_avoided_rank_gets_only_what_is_pinned_while_there_is_another(method):
    ranks, prompt = Ranks(method), [7] * 640

    def burst():
        return {ranks.serve([room] * 640, kv_transfer=KvTransfer(room=room)) for room in range(7, 13)}

    ranks.serve(prompt, dp_rank=1)
    ranks.dispatcher.avoided = {1}
    assert burst() == {0, 2} and ranks.serve(prompt, dp_rank=1) == 1
    for avoided in ({0, 1, 2}, set()):
        ranks.dispatcher.avoided = avoided
        assert {ranks.serve([5], kv_transfer=KvTransfer(room=room)) for room in range(3)} == {0, 1, 2}


@pytest.mark.parametrize("method", ["cache_aware", "round_robin", "follow_bootstrap_room"])
def test_a_lost_rank_gets_nothing_even_when_the_others_are_avoided(method):
    ranks = Ranks(method)
    ranks.serve([7] * 640, dp_rank=1)
    ranks.dispatcher.live, ranks.dispatcher.avoided = {0, 2}, {0, 2}
    assert 1 not in {ranks.serve([7] * 640, kv_transfer=KvTransfer(room=room)) for room in range(6)}


def test_a_prefill_server_follows_the_room():
    ranks = Ranks(disaggregation_mode="prefill")
    ranks.dispatcher.avoided = {2}  # Decode will look nowhere else.
    assert [ranks.send([1], kv_transfer=KvTransfer(room=room)) for room in (5, 5, 9)] == [2, 2, 0]


@pytest.mark.parametrize(("method", "misses"), [("cache_aware", 3), ("round_robin", 12)])
def test_in_the_simulator_each_prefix_is_computed_once_instead_of_on_every_rank(method, misses):
    trace = [TraceRequest(id, 1100, 5, (id % 3, 10 + id % 3, 100 + id)) for id in range(24)]
    cluster = Cluster(Config(dp_size=4, load_balance_method=method), pool_tokens=8192)
    cluster.replay(trace)
    assert len(cluster.ended_s) == 24 and cluster.cached_tokens == (24 - misses) * 1024

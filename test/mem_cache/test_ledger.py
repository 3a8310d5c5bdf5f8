from array import array

import pytest

from ledgerserve.mem_cache.ledger import Ledger
from ledgerserve.protocol.inputs import Image, Inputs
from ledgerserve.protocol.messages import PoolStats

PAGE = 4


def tokens_of(*pages):
    return array("i", [mark for mark in pages for _ in range(PAGE)])


def compute(ledger, tokens, salt="", images=()):
    prefix = ledger.match(inputs := Inputs(tokens, salt, images), len(tokens))
    lease = ledger.admit(0, prefix, ledger.pages_for(len(tokens)) - prefix.depth)
    assert ledger.grow(lease, len(tokens))
    ledger.publish(lease, inputs, len(tokens), in_use=False)
    return lease


def cached_pages(ledger, tokens, salt="", images=()):
    return ledger.match(Inputs(tokens, salt, images), len(tokens)).depth


def test_a_commitment_lowers_what_is_available_until_it_is_spent_or_released():
    ledger = Ledger(10, PAGE)
    lease = ledger.admit(0, ledger.match(Inputs(tokens_of(1)), 0), 6)
    assert (ledger.available, ledger.stats()) == (4, PoolStats(40, free=40, cached=0, held=0, committed=24))
    assert ledger.grow(lease, 9)
    assert (ledger.available, ledger.stats()) == (4, PoolStats(40, free=28, cached=0, held=12, committed=12))
    ledger.release(lease)
    assert (ledger.available, ledger.stats()) == (10, PoolStats(40, free=40, cached=0, held=0, committed=0))


def test_growing_never_takes_what_another_was_promised():
    ledger = Ledger(10, PAGE)
    first, second = (ledger.admit(owner, ledger.match(Inputs(tokens_of(1)), 0), 4) for owner in (0, 1))
    before = ledger.stats()
    assert not ledger.grow(first, 7 * PAGE) and ledger.stats() == before
    assert ledger.grow(first, 6 * PAGE) and ledger.grow(second, 4 * PAGE)


def test_pinning_is_paid_for_only_by_the_first_to_pin():
    ledger, tokens = Ledger(10, PAGE), tokens_of(1, 2, 3)
    ledger.release(compute(ledger, tokens))
    assert ledger.price(ledger.match(Inputs(tokens), 12), commit=1) == 4
    compute(ledger, tokens_of(1, 2))
    assert ledger.price(ledger.match(Inputs(tokens), 12), commit=1) == 2


def test_a_hit_is_whole_pages_with_the_same_salt():
    ledger = Ledger(10, PAGE)
    ledger.release(compute(ledger, tokens_of(1, 2, 3) + array("i", [4]), "a"))
    assert ledger.cached == 3
    assert cached_pages(ledger, tokens_of(1, 2, 3, 4), "a") == 3
    assert cached_pages(ledger, tokens_of(1) + array("i", [2, 2, 2, 9]), "a") == 1
    assert cached_pages(ledger, tokens_of(1, 2, 3), "b") == 0


def test_only_the_pages_before_an_image_are_shared_with_another():
    def image(position, last_byte=0):
        return Image(position, 1, PAGE, bytes(31) + bytes([last_byte]))

    ledger, tokens, first = Ledger(20, PAGE), tokens_of(1, 1, 1, 1, 1), image(2 * PAGE - 1)  # One token in its page.
    ledger.release(compute(ledger, tokens, images=(first, image(3 * PAGE))))
    assert cached_pages(ledger, tokens, images=(first, image(3 * PAGE))) == 5
    assert cached_pages(ledger, tokens, images=(first, image(3 * PAGE, 1))) == 3
    assert cached_pages(ledger, tokens, images=(image(2 * PAGE - 1, 1), image(3 * PAGE))) == 1
    assert cached_pages(ledger, tokens, images=(image(2 * PAGE - 2),)) == cached_pages(ledger, tokens) == 1
    ledger.release(compute(ledger, tokens))
    assert cached_pages(ledger, tokens, images=(image(4 * PAGE),)) == 4


def test_eviction_takes_the_tail_of_the_least_recently_used_and_no_more():
    ledger, old, new = Ledger(6, PAGE), tokens_of(1, 2, 3), tokens_of(4, 5, 6)
    for tokens in (new, old, new):
        ledger.release(compute(ledger, tokens))
    compute(ledger, tokens_of(7, 8))
    assert (cached_pages(ledger, old), cached_pages(ledger, new)) == (1, 3)


def test_two_that_computed_the_same_tokens_end_up_sharing_one_copy():
    ledger, tokens = Ledger(6, PAGE), tokens_of(1, 2, 3)
    leases = [ledger.admit(owner, ledger.match(Inputs(tokens), 12), 3) for owner in (0, 1)]
    assert all(ledger.grow(lease, 12) for lease in leases)
    assert [ledger.publish(lease, Inputs(tokens), 12, in_use=False) for lease in leases] == [False, True]
    assert leases[0].pages == leases[1].pages and ledger.held == 3


def test_releasing_twice_raises():
    ledger = Ledger(4, PAGE)
    ledger.release(lease := compute(ledger, tokens_of(1)))
    with pytest.raises(AssertionError, match="released twice"):
        ledger.release(lease)

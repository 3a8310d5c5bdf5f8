from support.rig import Rig, prompt

from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import Floor, Resize


def resize(rig, pages, states=0):
    """Tries again where the fake workers fail."""
    while True:
        rig.answers.clear()
        rig.send(Resize(0, PoolSizes(pages, states=states)))
        rig.until(lambda: 0 in rig.answers)
        if rig.answers[0] != "injected":
            return rig.answers[0]


def test_a_shrink_evicts_the_coldest_and_moves_what_stays():
    rig = Rig(1024, depth=2)
    for mark in 1, 2, 3:
        rig.run(prompt(mark, 161), 1)
    rig.submit(prompt(4, 100), 60)
    rig.turn(5)
    assert resize(rig, 20) is None and rig.scheduler.stats().pools["kv"].capacity == 320
    rig.finish()
    assert [rig.cached[rig.run(prompt(mark, 161), 1)] for mark in (3, 1)] == [160, 0]


def test_the_floor_covers_promises_and_the_largest_request_and_a_refusal_changes_nothing():
    rig = Rig(1024, states=8)
    rig.submit(prompt(1, 100), 300)
    rig.turn(3)
    before = rig.scheduler.stats().pools["kv"].capacity
    assert "cannot shrink" in resize(rig, 24, 8) and "cannot shrink" in resize(rig, 25, 0)
    assert rig.floor == Floor(PoolSizes(25, states=1), promised_pages=11, largest_request_pages=25)
    assert rig.scheduler.stats().pools["kv"].capacity == before
    assert resize(rig, 25, 1) is None
    rig.finish()
    assert resize(rig, 200, 3) is None and rig.ended[rig.run(prompt(2, 3000), 1)].reason == "length"

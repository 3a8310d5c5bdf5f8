"""The vision tower's work and results, on the simulator's testbed."""

from itertools import pairwise

import pytest
from support.rig import Rig, prompt

from ledgerserve.protocol.inputs import Image
from ledgerserve.protocol.messages import Abort
from ledgerserve.protocol.step import TowerShape

TOWER = TowerShape(capacity=100, stages=((1, 0),) * 20)  # A stage of 30 tokens takes 0.3 s.


def image(name, position):
    return Image(position, 5, 6, name, pixels=name)


def test_a_second_question_hits_the_cache_and_runs_no_tower_although_the_hit_ends_inside_the_image():
    rig, head = Rig(1024, tower=TOWER), prompt(1, 50)
    rig.run(head + prompt(2, 20), 2, images=(image(b"cat", 20),))
    again = rig.run(head + prompt(3, 20), 2, images=(image(b"cat", 20),))
    other = rig.run(head + prompt(2, 20), 2, images=(image(b"dog", 20),))
    moved = rig.run(prompt(4, 70), 2, images=(image(b"cat", 3),))
    assert [rig.cached[id] for id in (again, other, moved)] == [48, 16, 0]
    assert rig.executor.tower.begun == [b"cat", b"dog"]


def test_a_prompt_may_have_more_images_than_the_pool_holds():
    rig, images = Rig(1024, tower=TOWER), tuple(image(bytes([at]), 31 * at) for at in range(10))
    assert rig.ended[rig.run(prompt(1, 320), 2, images=images)].reason == "length"
    assert (rig.scheduler.stats().pools["image"].cached, len(rig.executor.tower.begun)) == (90, 10)


def test_the_tower_gets_a_share_of_the_time_when_decoding_alone_misses_the_target():
    rig = Rig(4096, tower=TowerShape(100, ((0.001, 0),) * 2000), target_itl_ms=1.0)
    stream = rig.submit(prompt(1, 8), 400)
    rig.turn(3)
    pictured = rig.submit(prompt(2, 40), 1, images=(image(b"cat", 0),))
    rig.finish()
    assert list(rig.ended) == [pictured, stream]


def test_an_abort_ends_the_towers_work():
    rig = Rig(1024, tower=TOWER)
    id = rig.submit(prompt(1, 70), 2, images=(image(b"cat", 0), image(b"dog", 30)))
    rig.turn(3)
    assert rig.scheduler.stats().pools["image"].held == 60
    rig.send(Abort(id))
    rig.finish()
    assert (rig.scheduler.stats().pools["image"].free, rig.executor.tower.begun) == (100, [b"cat"])


@pytest.mark.parametrize("depth", [1, 2])
def test_a_stream_keeps_its_target_while_images_are_encoded_and_text_does_not_wait_for_them(depth):
    rig = Rig(4096, tower=TOWER, depth=depth, target_itl_ms=3000.0, chunked_prefill_size=64)
    stream = rig.submit(prompt(1, 8), 80)
    rig.turn(3)
    pictured = rig.submit(prompt(2, 130), 1, images=tuple(image(bytes([at]), 30 * at) for at in range(4)))
    rig.turn(2)
    text = rig.submit(prompt(3, 80), 1)
    rig.finish()
    assert list(rig.ended) == [text, pictured, stream]
    assert 2.5 < max(later - earlier for earlier, later in pairwise(rig.token_times[stream])) <= 3.05

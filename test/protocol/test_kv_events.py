"""Against vectors taken from SGLang's own definitions."""

import msgspec
from support.rig import Rig

from ledgerserve.config.settings import KvEventsConfig
from ledgerserve.protocol.kv_events import AllBlocksCleared, BlockRemoved, block_hashes, page_digests, root_digest

TOKENS = list(range(1, 9))
BATCH = (
    "93cb3ff80000000000009387a474797065ab426c6f636b53746f726564ac626c6f636b5f68617368657392d3cf97adeedb59e05bcf4ebfa8"
    "a1f3c34151b1706172656e745f626c6f636b5f68617368c0a9746f6b656e5f696473980102030405060708aa626c6f636b5f73697a6504a7"
    "6c6f72615f6964c0a66d656469756da347505583a474797065ac426c6f636b52656d6f766564ac626c6f636b5f68617368657391cf4ebfa8"
    "a1f3c34151a66d656469756da347505581a474797065b0416c6c426c6f636b73436c656172656400"
)


def stored_by_a_tree(salt="", format="default"):
    rig = Rig(64, page_size=4, kv_events_config=KvEventsConfig("zmq", format=format))
    rig.run([*TOKENS, 9], 1, cache_salt=salt)
    cleared, stored = rig.kv_events
    assert cleared == AllBlocksCleared()
    return stored


def test_digests():
    assert [digest.hex() for digest in page_digests(root_digest(""), TOKENS, 4)] == [
        "cf97adeedb59e05bfd73a2b4c2a8885708c4f4f70c84c64b27120e72ab733b72",
        "4ebfa8a1f3c341517621838c6e1b9aa350307e3f00b3cbd1a07ef740f54396d6",
    ]
    assert block_hashes(page_digests(b"", [1, 2], 1)) == [7470307888890966271, -1634645291211865391]


def test_hashes_with_and_without_a_salt():
    assert stored_by_a_tree().block_hashes == [-3488128144981237669, 5674439469042975057]
    assert stored_by_a_tree(format="dynamo").block_hashes == stored_by_a_tree().block_hashes
    assert stored_by_a_tree("a").block_hashes == [7720172050927801512, -3736048991043000424]
    assert stored_by_a_tree("a", "dynamo").block_hashes == [-894654512211833813, 2004406832122135317]
    assert stored_by_a_tree("a").cache_salt == "a"


def test_the_bytes_of_a_batch():
    stored = stored_by_a_tree()
    events = [stored, BlockRemoved(stored.block_hashes[1:], "GPU"), AllBlocksCleared()]
    assert msgspec.msgpack.encode([1.5, events, 0]).hex() == BATCH

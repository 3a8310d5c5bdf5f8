"""Both ends of a rank's channel, in one process."""

import asyncio
import threading

from ledgerserve.protocol.messages import Abort, SequenceRequest, Submit
from ledgerserve.transport.channel import Failed, ParentEnd, RankEnd, messages_of


def test_messages_of_any_length_arrive_whole_and_in_order():
    lengths = [1, 3_000_000, 2, 20_000, 3]

    def echo(rank):
        done = 0
        while done < len(lengths):
            for command in rank.drain(60):
                rank.send(Failed("x" * sum(command.sequence.tokens)))
                done += 1

    async def exchange():
        parent, heard = ParentEnd(), asyncio.Queue()
        parent.listen(heard.put_nowait)
        submits = [Submit(id, SequenceRequest(tokens=[1] * n, max_new_tokens=0)) for id, n in enumerate(lengths)]
        assert all(parent.send(message) for one in submits for message in messages_of([one]))  # Nobody reads yet.
        threading.Thread(target=echo, args=[RankEnd(parent.other_end.detach())], daemon=True).start()
        async with asyncio.timeout(60):
            assert [len((await heard.get()).message) for _ in lengths] == lengths
        parent.close()

    asyncio.run(exchange())


def test_a_rank_does_not_wait_for_the_rest_of_a_message_and_a_parent_notices_that_it_has_gone():
    async def exchange():
        parent = ParentEnd()
        rank = RankEnd(parent.other_end.detach())
        assert parent.send([Abort(1)]) and parent.send([Abort(2**40)] * 1_000_000)
        assert rank.drain(0) == [Abort(1)]
        rank.wake()
        assert rank.drain(None) == []
        parent.close()
        assert not parent.send([Abort(3)])
        parent = ParentEnd()
        parent.other_end.close()
        assert not parent.send([Abort(4)])
        parent.close()

    asyncio.run(exchange())

"""Two front ends on one controller. The second gets only copies of the messages, as it would in another process."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.checkpoints import tiny_checkpoint
from support.server import wait_until

from ledgerserve.config.parse import make_config
from ledgerserve.frontend.body import convert
from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol import control
from ledgerserve.protocol.errors import RequestError, UnavailableError
from ledgerserve.protocol.maintenance import PARTS
from ledgerserve.protocol.messages import Pause
from ledgerserve.runtime.background import Background
from ledgerserve.runtime.stack import running_models
from ledgerserve.server.native.generate import GenerateRequest, start


def copied(value):
    return pickle.loads(pickle.dumps(value))


class Wire:
    def __init__(self, controller):
        self._controller = controller

    def attach(self, receive):
        return self._controller.attach(lambda *message: asyncio.get_running_loop().call_soon(receive, *copied(message)))

    async def submit(self, request):
        return copied(await self._controller.submit(copied(request)))

    def abort(self, command):
        self._controller.abort(copied(command))

    async def admin(self, command):
        return copied(await self._controller.admin(copied(command)))

    def record(self, observation):
        self._controller.record(copied(observation))

    def status(self):
        return copied(self._controller.status())


class Pair:
    def __init__(self, folder):
        settings = {"max_total_tokens": 2048, "max_queued_requests": 3, "cpu_threads": 1, "random_seed": 1}
        self.config = make_config(settings | {"model_path": folder})
        self.background = Background(lambda: running_models([self.config]))
        [(first, self.controller)] = self.background.value
        second = Frontend(first.config, first.spec, first.sampling_defaults, first.tokenizer, Wire(self.controller))
        self.frontends = first, second

    def ask(self, at, rid=None, **params):
        """Gives a future of the reply."""
        params = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True} | params
        body = convert({"input_ids": [5, 6, 7], "rid": rid, "sampling_params": params}, GenerateRequest)

        async def whole():
            return await (await start(self.frontends[at], body)).whole()

        return self.background.submit(whole())

    def admin(self, at, command):
        return self.background.call(self.frontends[at].controller.admin(command))

    def wait_for_waiting(self, count):
        wait_until(lambda: self.admin(0, control.ListTenants())["tenants"][0]["waiting"] == count)

    @property
    def refused(self):
        return self.controller.client.metrics.refused._value.get()


@pytest.fixture(scope="module")
def started(tiny_model):
    pair = Pair(tiny_model)
    yield pair
    pair.background.close()


@pytest.fixture
def pair(started):
    yield started
    started.admin(0, control.PauseGeneration("abort"))
    started.admin(0, control.RestoreMemory(PARTS, None))
    started.admin(0, control.PauseGeneration(None))
    wait_until(lambda: not any(frontend._streams for frontend in started.frontends))
    assert not (
        started.controller._requests or started.controller._by_rid or started.controller.client._sequences.queued
    )


def test_each_gets_its_own_tokens_and_draws_its_own_seeds(pair):
    short, long = pair.ask(0), pair.ask(1, max_new_tokens=20)
    assert short.result()["output_ids"] == long.result()["output_ids"][:8] and len(long.result()["output_ids"]) == 20
    assert len({tuple(pair.ask(at, temperature=5.0).result()["output_ids"]) for at in (0, 1, 0, 1)}) == 4


def test_a_rid_is_taken_and_can_be_aborted_through_either(pair):
    pair.admin(1, control.PauseGeneration("in_place"))
    replies = pair.ask(0, "first"), pair.ask(1, "second")
    pair.wait_for_waiting(2)
    with pytest.raises(RequestError, match="'first' is still running"):
        pair.ask(1, "first").result()
    pair.admin(0, control.AbortByRid("second"))
    assert replies[1].result()["meta_info"]["finish_reason"]["type"] == "abort" and not replies[0].done()
    pair.admin(0, control.PauseGeneration(None))
    assert len(replies[0].result()["output_ids"]) == 8


def test_one_bound_covers_both_and_those_that_wait_for_memory_and_counts_each_refusal(pair):
    pair.admin(0, control.PauseGeneration("in_place"))
    replies, refused = [pair.ask(0), pair.ask(1)], pair.refused
    pair.wait_for_waiting(2)
    pair.admin(1, control.ReleaseMemory(PARTS, None))
    replies.append(pair.ask(1))
    pair.wait_for_waiting(3)
    for at in (0, 1):
        with pytest.raises(UnavailableError, match="3 requests are waiting"):
            pair.ask(at).result()
    assert pair.refused == refused + 2
    pair.admin(0, control.RestoreMemory(PARTS, None))
    pair.admin(1, control.PauseGeneration(None))
    assert len({tuple(reply.result()["output_ids"]) for reply in replies}) == 1


def test_a_caller_that_leaves_while_it_waits_for_memory_leaves_nothing_behind(pair):
    pair.admin(0, control.PauseGeneration("in_place"))
    pair.admin(0, control.ReleaseMemory(PARTS, None))
    reply = pair.ask(1, "gone")
    pair.wait_for_waiting(1)
    reply.cancel()
    pair.wait_for_waiting(0)


def test_both_see_a_smaller_pool_and_new_weights(pair, tiny_model):
    whole = pair.admin(0, control.MemoryBudget())
    pair.admin(0, control.MemoryBudget(whole.floor_bytes))
    with pytest.raises(RequestError, match="16"):
        pair.ask(1, max_new_tokens=100).result()
    pair.admin(1, control.MemoryBudget(whole.budget_bytes))
    pair.admin(0, control.UpdateWeights(str(tiny_model), "2", abort=False, flush=True, keep_pause=False))
    assert pair.ask(1, max_new_tokens=100).result()["meta_info"]["weight_version"] == "2"


def test_an_update_gives_up_on_requests_that_do_not_end_and_lets_those_behind_it_in(pair, tmp_path):
    newer, memory, expected = tiny_checkpoint(tmp_path, seed=1), pair.controller.memory, pair.ask(0).result()
    pair.background.call(memory.client.ask_all(lambda ticket: Pause(ticket, "in_place")))  # As slow as can be.
    slow = pair.ask(0)
    pair.wait_for_waiting(1)
    update = control.UpdateWeights(str(newer), None, abort=False, flush=True, keep_pause=False)
    object.__setattr__(pair.config, "load_timeout", 2.0)
    with ThreadPoolExecutor() as threads:
        updating = threads.submit(pair.admin, 1, update)
        wait_until(lambda: not memory.pending.is_open(1))
        behind = pair.ask(1)
        with pytest.raises(RequestError, match=r"did not end within --load-timeout \(2 s\)"):
            updating.result()
    object.__setattr__(pair.config, "load_timeout", 1800.0)
    pair.admin(0, control.PauseGeneration(None))
    assert slow.result()["output_ids"] == behind.result()["output_ids"] == expected["output_ids"]


@pytest.mark.parametrize("command", [control.ReleaseMemory(PARTS, None), control.PauseGeneration("abort")])
def test_a_health_probe_that_arrives_just_behind_a_pause_is_not_left_waiting(pair, command):
    """The watchdog would take it for stuck work, and end a server that is merely asleep."""
    client = pair.controller.client

    async def race():
        pausing = asyncio.ensure_future(pair.controller.admin(command))
        while not client._ranks[0].tickets:
            await asyncio.sleep(0)
        return await pair.controller.admin(control.ProbeHealth()), await pausing

    assert pair.background.call(race()) == (None, None)
    wait_until(lambda: not client.open_sequences, timeout_s=5)


def test_a_queue_that_is_full_of_requests_waiting_for_memory_does_not_fail_the_health_probe(pair):
    async def probe_behind_a_full_queue():
        with pair.controller.memory.pending.closed():
            replies = [pair.ask(0) for _ in range(3)]
            await asyncio.to_thread(pair.wait_for_waiting, 3)
            return replies, await pair.controller.admin(control.ProbeHealth())

    refused = pair.refused
    replies, problem = pair.background.call(probe_behind_a_full_queue())
    assert (problem, pair.refused) == (None, refused)
    assert all(len(reply.result()["output_ids"]) == 8 for reply in replies)

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.server import wait_until

import ledgerserve
from ledgerserve import Engine, LedgerserveError
from ledgerserve.frontend.limits import MAX_PROMPTS
from ledgerserve.protocol.maintenance import PARTS

GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
LONG = GREEDY | {"max_new_tokens": 4000}


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(tiny_model, max_total_tokens="16k", cpu_threads=1) as engine:
        yield engine


def assert_aborted(engine, steps_before):
    client = engine._frontend.controller.client
    wait_until(lambda: not client.open_sequences)
    assert client.reports[0].stats.pools["kv"].held == 0 and client.reports[0].steps - steps_before < 4000


def test_the_api_is_small_and_importing_it_is_light():
    assert ledgerserve.__all__ == ["Engine", "LedgerserveError"]
    probe = "import sys; from ledgerserve import Engine; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "False\n"


def test_it_answers_as_the_server_does(engine, tiny_server):
    ours, theirs = engine.generate("Hello", GREEDY, return_logprob=True), tiny_server.generate("Hello", **GREEDY)
    assert ours["text"] == theirs["text"]
    assert json.dumps(ours["meta_info"]["output_token_logprobs"]) == json.dumps(
        theirs["meta_info"]["output_token_logprobs"]
    )


def test_only_an_operator_puts_paused_requests_to_sleep_since_nothing_else_would_wake_them(engine):
    memory, call = engine._frontend.controller.memory, engine._background.call
    call(memory.jobs.pause("admin", "in_place"))
    replies = engine.generate("Hello", GREEDY, stream=True)
    with pytest.raises(LedgerserveError, match="1 requests are open"):
        call(memory.release(PARTS, by_admin=False))
    call(memory.jobs.unpause("admin"))
    assert list(replies)[-1]["meta_info"]["completion_tokens"] == 12


def test_a_batch_beyond_the_server_s_limits_comes_back_in_order_with_a_bar(engine, capsys):
    lengths = [3 - at % 3 for at in range(MAX_PROMPTS + 1)]
    params = [GREEDY | {"max_new_tokens": length} for length in lengths]
    replies = engine.generate(input_ids=[[5]] * len(lengths), sampling_params=params, progress=True)
    assert [len(reply["output_ids"]) for reply in replies] == lengths and "index" not in replies[0]
    assert f"{len(lengths)}/{len(lengths)}" in capsys.readouterr().err


def test_streams_threads_and_coroutines_agree(engine):
    whole = engine.generate("Hello", GREEDY)["output_ids"]

    async def both():
        stream = await engine.async_generate("Hello", GREEDY, stream=True)
        return [[reply async for reply in stream][-1], await engine.async_generate("Hello", GREEDY)]

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(engine.generate, ["Hello"] * 3, [GREEDY] * 3))
    replies += [list(engine.generate("Hello", GREEDY, stream=True))[-1], *asyncio.run(both())]
    assert [reply["output_ids"] for reply in replies] == [whole] * 6


def test_leaving_a_stream_or_cancelling_aborts(engine):
    steps = engine._frontend.controller.client.reports[0].steps
    stream = engine.generate("Hello", LONG, stream=True)
    next(stream), stream.close()
    assert_aborted(engine, steps)

    async def close_unread():
        await (await engine.async_generate("Hello", LONG, stream=True)).aclose()

    for leave in lambda: engine.generate("Hello", LONG, stream=True).close(), lambda: asyncio.run(close_unread()):
        steps = engine._frontend.controller.client.reports[0].steps
        leave()
        assert_aborted(engine, steps)

    async def cancelled():
        task = asyncio.create_task(engine.async_generate("Hello", LONG))
        while not engine._frontend.controller.client.open_sequences:
            await asyncio.sleep(0)
        task.cancel()

    steps = engine._frontend.controller.client.reports[0].steps
    asyncio.run(cancelled())
    assert_aborted(engine, steps)


def test_mistakes_are_named(engine):
    with pytest.raises(LedgerserveError, match="temperature"):
        engine.generate("Hello", {"temperature": -1})
    with pytest.raises(TypeError, match="temprature"):
        engine.generate("Hello", {"temprature": 0})
    with pytest.raises(TypeError, match="strem"):
        engine.generate("Hello", strem=True)
    with pytest.raises(LedgerserveError, match="did you mean page_size"):
        Engine("m", page_sise=4)
    with pytest.raises(LedgerserveError, match="port is a setting of the HTTP server"):
        Engine("m", port=1)
    with pytest.raises(LedgerserveError, match="There is no folder"):
        Engine("/no/such")


def test_shutdown_ends_the_child_and_open_requests(tiny_model):
    before = set(psutil.Process().children())
    with ThreadPoolExecutor() as pool:
        with Engine(tiny_model, cpu_threads=1, max_running_requests=1) as engine:
            reply = pool.submit(engine.generate, ["Hello"] * 100, LONG)
            wait_until(lambda: engine._frontend.controller.client.open_sequences)
        with pytest.raises(LedgerserveError, match="shutting down"):
            reply.result()
    assert set(psutil.Process().children()) <= before
    with pytest.raises(LedgerserveError, match="shut down"):
        engine.generate("Hello")

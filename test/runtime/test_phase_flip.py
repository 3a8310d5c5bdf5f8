"""Real servers whose ranks flip after every step."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.browser import open_browser
from support.checkpoints import tiny_checkpoint
from support.elastic import budget, cached, post, set_budget
from support.flips import flipping_while_there_is
from support.ranks import assert_mirrored, event_flags, mirrors_of
from support.same_bits import assert_same, bits, make_load, together
from support.server import wait_until


def phase(server):
    return server.http.get("/server_info").json()["phase"][0]


def flip(server, direction, status=200):
    return post(server, "/phase_flip", status, direction=direction)


def with_flips(server, load):
    """Beside a stream that is aborted on the way."""
    before, params = phase(server)["flips"], {"max_new_tokens": 100, "ignore_eos": True}
    server.switch.touch()
    try:
        stream = server.events("/generate", {"input_ids": [5] * 30, "sampling_params": params})
        next(stream)
        stream.close()
        server.assert_balanced()
        return together(server, load), phase(server)["flips"] - before
    finally:
        server.switch.unlink()


def start(launch, folder, *flags, **options):
    flags += "--enable-phase-flip", "--cpu-threads", 1, "--chunked-prefill-size", 48
    server = launch(*flags, env=flipping_while_there_is(folder / "switch"), **options)
    server.switch = folder / "switch"
    return server


@pytest.fixture(scope="module")
def hybrid(launch_for_module, tmp_path_factory):
    """With uneven shares, and a pool so small that requests are retracted."""
    folder, heads = tmp_path_factory.mktemp("hybrid"), {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    model = tiny_checkpoint(folder / "model", "qwen3_next", mtp="trained", **heads)
    flags = "--tp", 2, "--rank-tp-ratio", "3,1", "--speculative-algorithm", "NEXTN", "--speculative-num-steps", 2
    return start(launch_for_module, folder, *flags, "--max-total-tokens", 480, *event_flags(1), model=model)


def test_the_real_model_on_three_ranks(launch, tmp_path):
    server = start(launch, tmp_path, "--tp", 3, "--speculative-algorithm", "NGRAM", "--max-total-tokens", 1024)
    load = [(prompt[-40:] * 2, params | {"max_new_tokens": 6}) for prompt, params in make_load()[1::2]]
    expected = together(server, load)
    assert phase(server)["flips"] == 0
    server.http.post("/flush_cache").raise_for_status()
    replies, flips = with_flips(server, load)
    assert_same(replies, expected)
    assert flips >= 8


def test_a_hybrid_with_speculation_grammars_penalties_aborts_and_retractions(hybrid):
    load, info = make_load(), hybrid.http.get("/server_info").json()
    assert (info["tp_shards"], info["shards_by_rank"]) == (4, [3, 1]) and "TP 2 (3 + 1 shards), flipping" in hybrid.log
    expected = together(hybrid, load)
    hybrid.http.post("/flush_cache").raise_for_status()
    with mirrors_of(hybrid) as mirrors:
        retractions = hybrid.stats()["retractions"]
        replies, flips = with_flips(hybrid, load)
        assert_mirrored(hybrid, mirrors)
    assert_same(replies, expected)
    assert flips > 100 and hybrid.stats()["retractions"] > retractions
    assert any(reply["meta_info"]["spec_verify_ct"] for reply in replies)


def test_a_hundred_flips_take_no_memory_and_keep_the_cache(hybrid):
    def peaks():
        texts = (Path(f"/proc/{hybrid.rank(number).pid}/status").read_text() for number in range(2))
        return [int(re.search(r"VmHWM:\s*(\d+)", text)[1]) * 1024 for text in texts]

    expected = hybrid.generate([7] * 400, max_new_tokens=3)
    flip(hybrid, "tp_to_pp"), flip(hybrid, "pp_to_tp")
    for number in range(2):
        Path(f"/proc/{hybrid.rank(number).pid}/clear_refs").write_text("5")  # Resets the peak.
    before, flips = peaks(), phase(hybrid)["flips"]
    for direction in ("tp_to_pp", "pp_to_tp") * 50:
        flip(hybrid, direction)
    assert phase(hybrid)["flips"] == flips + 100 and peaks() == pytest.approx(before, abs=2**20)
    assert budget(hybrid)["resident_bytes"] <= budget(hybrid)["budget_bytes"]
    again = hybrid.generate([7] * 400, max_new_tokens=3)
    assert bits(again) == bits(expected) and cached(again) > 300


def test_the_layout_shows_everywhere_and_the_budget_moves_in_either(hybrid):
    expected, whole = bits(hybrid.generate([8] * 60, max_new_tokens=9)), budget(hybrid)["budget_bytes"]
    assert flip(hybrid, "tp_to_pp")["layout"] == flip(hybrid, "tp_to_pp")["layout"] == phase(hybrid)["layout"] == "pp"
    stats, metrics = phase(hybrid), hybrid.http.get("/metrics").text
    for name, value in ("pipelined", 1), ("flips_total", stats["flips"]), ("flip_seconds_total", stats["seconds"]):
        assert float(re.search(rf"^ledgerserve:phase_{name}\S* (\S+)", metrics, re.MULTILINE)[1]) == value > 0
    if browser := open_browser():
        with browser:
            browser.get(hybrid.url)
            wait_until(
                lambda: f"Flips: {stats['flips']}, in" in browser.page_source and "Layout: " in browser.page_source
            )
    set_budget(hybrid, (whole + budget(hybrid)["floor_bytes"]) // 2)
    flip(hybrid, "pp_to_tp"), flip(hybrid, "tp_to_pp"), set_budget(hybrid, whole)
    assert bits(hybrid.generate([8] * 60, max_new_tokens=9)) == expected


def test_a_sleep_flips_back_first_and_then_no_rank_flips(hybrid):
    expected = bits(hybrid.generate([9] * 60, max_new_tokens=9))
    flip(hybrid, "tp_to_pp"), post(hybrid, "/release_memory_occupation")
    assert "Wake it" in flip(hybrid, "tp_to_pp", 409)["error"]["message"]
    assert (phase(hybrid)["layout"], phase(hybrid)["refusals"]) == ("tp", 1)
    post(hybrid, "/resume_memory_occupation"), flip(hybrid, "tp_to_pp")
    assert bits(hybrid.generate([9] * 60, max_new_tokens=9)) == expected


def test_all_wait_for_a_rank_that_is_late(hybrid):
    expected = bits(hybrid.generate([6] * 60, max_new_tokens=9))
    flip(hybrid, "pp_to_tp")
    with ThreadPoolExecutor() as pool:
        hybrid.rank(1).suspend()
        try:
            wait_until(lambda: hybrid.rank(1).status() == "stopped")
            flipped = pool.submit(flip, hybrid, "tp_to_pp")
            wait_until(lambda: phase(hybrid)["flipping"])
            reply = pool.submit(hybrid.generate, [6] * 60, max_new_tokens=9)
            time.sleep(0.3)
            assert not (flipped.done() or reply.done())
        finally:
            hybrid.rank(1).resume()
        assert flipped.result()["layout"] == "pp" and bits(reply.result()) == expected
    hybrid.assert_balanced()
    assert "Traceback" not in hybrid.log


def test_a_server_without_the_flag_says_so(tiny_server):
    assert "--enable-phase-flip" in flip(tiny_server, "tp_to_pp", 400)["error"]["message"]
    assert flip(tiny_server, "sideways", 400)["error"]["param"] == "direction"

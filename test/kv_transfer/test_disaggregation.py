"""A prefill and a decode server in this process, which talk over real sockets."""

import socket
import sys

import httpx
import msgspec
import pytest
import torch
from support.local import DECODE, PREFILL, hand_over, new_kv_transfer
from support.server import wait_until
from support.workers import random_tokens

from ledgerserve.config.hosts import AllowedHosts
from ledgerserve.kv_transfer.disaggregation import nixl_backend
from ledgerserve.kv_transfer.disaggregation.bootstrap import decline, look_up
from ledgerserve.kv_transfer.disaggregation.link import Ask, End, connect
from ledgerserve.kv_transfer.records import CopyError, Span
from ledgerserve.model_executor.copies.copier import DevicePool
from ledgerserve.model_executor.copies.ports import Port
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import Abort

PROMPT = random_tokens(150)
ANYWHERE = AllowedHosts(None)


@pytest.fixture
def pair(local):
    servers = local(**PREFILL), local(**DECODE)
    yield servers
    for server in servers:
        server.assert_balanced()


def test_prefill_holds_nothing_until_decode_has_committed_its_memory(pair):
    prefill, decode = pair
    decode.pause()
    first, reply = hand_over(prefill, decode, PROMPT)
    wait_until(lambda: prefill.report.blocked.get("peer", 0) == prefill.report.stats.waiting == 1)
    assert prefill.report.stats.pools["kv"].committed == prefill.report.steps == 0
    decode.resume()
    assert reply.bits[0][:1] == first.bits[0]
    decode.assert_balanced()
    assert decode.report.computed_tokens == 150 - 144 + 11
    assert [done.pages for done in prefill.copied] == [3, 3, 3]  # As each chunk was done.


def test_a_wait_for_the_other_side_is_excused_by_name(pair):
    for server in pair:
        reply = server.submit(PROMPT, 1, kv_transfer=new_kv_transfer(pair[0]))
        wait_until(lambda server=server, reply=reply: server.report.excused == [reply.id])
        server.post(Abort(reply.id))


@pytest.mark.parametrize("model", ["llama", "qwen3_5_text"])
def test_a_late_hand_off_follows_its_pages_and_state_through_resizes(local, model):
    prefill, decode, alone = local(model, **PREFILL), local(model, **DECODE), local(model)
    pools, kv_transfer = decode.worker.info.pools, new_kv_transfer(prefill)
    fillers = [decode.submit(random_tokens(150, seed), kv_transfer=new_kv_transfer(prefill)) for seed in (1, 2)]
    late = decode.submit(PROMPT, kv_transfer=kv_transfer)
    for left, filler in zip((2, 1), fillers, strict=True):
        decode.post(Abort(filler.id))
        filler.wait()
        wait_until(lambda left=left: decode.report.copying == {"receive": left})
        decode.resize(PoolSizes(11 * left, states=left))
    decode.resize(pools)
    assert hand_over(prefill, decode, other := random_tokens(150, 3))[1].bits == alone.generate(other).bits
    prefill.submit(PROMPT, 1, kv_transfer=kv_transfer)
    assert late.bits == alone.generate(PROMPT).bits


def test_opposite_orders_of_arrival_cannot_deadlock(local):
    prefill, decode = local(max_total_tokens=176, **PREFILL), local(max_total_tokens=176, **DECODE)
    requests = [(random_tokens(150, seed), new_kv_transfer(prefill)) for seed in range(6)]
    replies = [prefill.submit(prompt, 1, kv_transfer=kv_transfer) for prompt, kv_transfer in requests]
    replies += [decode.submit(prompt, kv_transfer=kv_transfer) for prompt, kv_transfer in reversed(requests)]
    assert [len(reply.bits[0]) for reply in replies] == [1] * 6 + [12] * 6


@pytest.mark.parametrize("model", ["llama", "qwen3_5_text"])
def test_decode_asks_only_for_what_its_cache_lacks(local, model):
    prefill, decode = local(model, **PREFILL), local(model, disaggregation_decode_enable_radix_cache=True, **DECODE)
    alone, longer = local(model), PROMPT + random_tokens(50, 1)
    for prompt in (PROMPT, PROMPT, longer):
        first, reply = hand_over(prefill, decode, prompt, 2)
        assert reply.bits == alone.generate(prompt, 2).bits and first.bits
        decode.assert_balanced()
    assert [done.pages for done in decode.copied] == [9, 0, 3]


@pytest.mark.parametrize("model", ["llama", "qwen3_5_text"])
def test_a_hand_off_that_never_comes_holds_up_no_request_with_its_prefix(local, model):
    prefill, decode = local(model, **PREFILL), local(model, disaggregation_decode_enable_radix_cache=True, **DECODE)
    kv_transfer = new_kv_transfer(prefill)
    late = decode.submit(PROMPT, kv_transfer=kv_transfer)
    expected = hand_over(prefill, decode, PROMPT)[1].bits
    prefill.submit(PROMPT, 1, kv_transfer=kv_transfer)
    assert late.bits == expected
    decode.assert_balanced()


def test_a_request_retracted_on_decode_recomputes_there(local):
    alone, prefill, decode = local(), local(**PREFILL), local(max_total_tokens=512, **DECODE)
    prompts = [random_tokens(40, seed) for seed in range(3)]
    prefill.pause()
    replies = [hand_over(prefill, decode, prompt, 400)[1] for prompt in prompts]
    wait_until(lambda: decode.report.copying.get("receive", 0) > 1)
    prefill.resume()
    assert [reply.bits for reply in replies] == [alone.generate(prompt, 400).bits for prompt in prompts]
    assert sum(reply.finished.retractions for reply in replies) > 0
    assert decode.pages_moved("receive") == 3 * 2


@pytest.mark.parametrize("model", ["llama", "qwen3_5_text"])
def test_prefill_reuses_the_answer_that_decode_offloads(local, disk, model):
    prefill = local(model, **PREFILL, **disk)
    decode = local(model, disaggregation_decode_enable_offload_kvcache=True, **DECODE, **disk)
    turn = PROMPT + hand_over(prefill, decode, PROMPT, 300)[1].bits[0] + random_tokens(20, 1)
    decode.assert_balanced()
    first, reply = hand_over(prefill, decode, turn)
    assert reply.bits == local(model).generate(turn).bits
    assert first.wait().started.from_storage >= 256
    assert reply.started.cached_tokens == first.started.cached_tokens


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (
            {"kv_cache_dtype": "fp8_e4m3"},
            "kv_cache_dtype (--kv-cache-dtype) is float32 on prefill and fp8_e4m3 on decode",
        ),
        ({"page_size": 32}, "page_size (--page-size) is 16 on prefill and 32 on decode"),
        ({"dtype": "bfloat16"}, "dtype (--dtype) is float32 on prefill and bfloat16 on decode"),
        ({"kernel_backend": "reference"}, "(--kernel-backend) is cpu on prefill and reference on decode"),
        ({"load_format": "dummy"}, "on prefill and dummy with seed 0 on decode"),
        ({"json_model_override_args": {"rope_theta": 6000.0}}, "the digest of the model's configuration is"),
    ],
)
def test_a_mismatch_is_named_before_any_transfer(local, settings, named):
    prefill, decode = local(**PREFILL), local(**settings, **DECODE)
    assert named in decode.submit(PROMPT, kv_transfer=new_kv_transfer(prefill)).error
    decode.assert_balanced()
    assert [done.in_bootstrap for done in decode.copied] == [True] and prefill.report.steps == 0


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_auto_agrees_with_the_type_that_it_stands_for(local, backend, dtype):
    prefill = local(kernel_backend=backend, dtype=dtype, **PREFILL)
    decode = local(kernel_backend=backend, dtype=dtype, kv_cache_dtype=prefill.worker.info.kv_cache_dtype, **DECODE)
    assert hand_over(prefill, decode, PROMPT[:20], 2)[1].bits


@pytest.mark.parametrize("model", ["llama", "qwen3_5_text"])
def test_fp8_kv_crosses_with_the_same_bits(local, model):
    alone, prefill, decode = (local(model, kv_cache_dtype="fp8_e4m3", **side) for side in ({}, PREFILL, DECODE))
    assert hand_over(prefill, decode, PROMPT)[1].bits == alone.generate(PROMPT).bits


def test_the_bootstrap_server_rejects_a_rank_that_disagrees(local):
    prefill = local(**PREFILL)
    url = f"http://127.0.0.1:{prefill.config.disaggregation_bootstrap_port}"
    route = httpx.get(f"{url}/route", params={"prefill_dp_rank": -1}).json()
    assert (route["kv_cache_dtype"], route["page_size"], route["dp_size"]) == ("float32", 16, 1)
    rank = route["ranks"][0] | {"rank_port": 1}
    for change, status, named in [
        ({"kv_cache_dtype": "fp8_e4m3"}, 400, "(--kv-cache-dtype) is fp8_e4m3 on this rank and float32 on the others"),
        ({"page_size": 1}, 400, "(--page-size) is 1 on this rank and 16 on the others"),
        ({"model": rank["model"] | {"the weights' digest": "x"}}, 400, "the weights' digest is x on this rank"),
        ({"attn_tp_size": 2, "attn_tp_rank": 1}, 400, "(1, 1, 2) on this rank and (1, 1, 1) on the others"),
        ({"pp_rank": 1}, 400, "no rank (0, 1, 0)"),
        ({"page_size": "big"}, 400, "$.page_size"),
        ({"generation": 2**64}, 400, "$.generation"),
        ({"layout": {"page": [["kv", 0, -1, 4]]}}, 400, "$.layout.page[0][2]"),
        ({"layout": {"state": [["kv", 0, 1, 2**64]]}}, 400, "$.layout.state[0][3]"),
        ({}, 409, "registered already"),
    ]:
        reply = httpx.put(f"{url}/route", json=rank | change)
        assert (reply.status_code, named in reply.text) == (status, True), reply.text
    assert httpx.get(f"{url}/route").json() == route
    assert httpx.get(f"{url}/route", params={"prefill_dp_rank": 1}).status_code == 404
    assert httpx.get(f"{url}/health").text == "OK"
    with pytest.raises(ConfigError, match="--disaggregation-bootstrap-port"):
        local(**PREFILL | {"disaggregation_bootstrap_port": prefill.config.disaggregation_bootstrap_port})


@pytest.mark.parametrize("other", [{"tokens": [7, *PROMPT[1:]]}, {"tokens": PROMPT[:144]}, {"cache_salt": "x"}])
def test_two_prompts_in_one_room_are_an_error_on_both_sides(pair, other):
    prefill, decode = pair
    kv_transfer = new_kv_transfer(prefill)
    replies = (
        prefill.submit(**{"tokens": PROMPT} | other, kv_transfer=kv_transfer),
        decode.submit(PROMPT, kv_transfer=kv_transfer),
    )
    assert all("different prompts" in reply.error for reply in replies)


def test_a_room_serves_one_request_at_a_time_and_may_then_be_used_again(pair):
    prefill, decode = pair
    kv_transfer = new_kv_transfer(prefill)
    for prompt in (PROMPT, PROMPT[::-1]):
        first = prefill.submit(prompt, 1, kv_transfer=kv_transfer)
        assert "Another request is using" in prefill.submit(prompt, 1, kv_transfer=kv_transfer).error
        assert decode.submit(prompt, kv_transfer=kv_transfer).bits[0][:1] == first.bits[0]


@pytest.mark.parametrize("admitted", [False, True])
def test_decode_hears_at_once_that_prefill_has_ended_the_request(pair, admitted):
    prefill, decode = pair
    (prefill if admitted else decode).pause()
    first, reply = hand_over(prefill, decode, PROMPT)
    wait_until(lambda: prefill.report.stats.waiting == 1 and prefill.report.blocked.get("peer", 0) == (not admitted))
    prefill.post(Abort(first.id))
    assert first.wait().finished.reason == "abort"
    decode.resume()
    assert "The prefill server ended the request" in reply.error


def test_prefill_hears_at_once_that_decode_has_ended_the_request(pair):
    prefill, decode = pair
    prefill.pause()
    first, reply = hand_over(prefill, decode, PROMPT)
    wait_until(lambda: prefill.report.stats.waiting == 1 and not prefill.report.blocked.get("peer", 0))
    decode.post(Abort(reply.id))
    assert "The decode server ended the request" in first.error


def test_a_declined_room_ends_whatever_is_in_it_or_comes_to_it(pair):
    prefill, decode = pair
    early, late, asked = (new_kv_transfer(prefill) for _ in range(3))
    replies = [prefill.submit(PROMPT, 1, kv_transfer=early), decode.submit(PROMPT, kv_transfer=asked)]
    for kv_transfer in (early, late, asked):
        prefill.run(decline(kv_transfer, ANYWHERE, "No."))
    replies.append(prefill.submit(PROMPT, 1, kv_transfer=late))
    assert [reply.error for reply in replies] == ["No."] * 3


def test_each_side_gives_up_on_a_clock_though_nothing_runs(local):
    prefill, decode = local(disaggregation_timeout=0.2, **PREFILL), local(disaggregation_timeout=0.1, **DECODE)
    firsts = [prefill.submit(PROMPT, 1, kv_transfer=new_kv_transfer(prefill)) for _ in range(2)]
    assert "--disaggregation-timeout" in decode.submit(PROMPT, kv_transfer=new_kv_transfer(prefill)).error
    assert all("No decode server asked for this prompt within" in first.error for first in firsts)
    prefill.assert_balanced()
    decode.assert_balanced()
    assert prefill.unmet == 2


@pytest.mark.parametrize("model", ["llama", "qwen3_5_text"])
def test_aborts_at_any_moment_leak_nothing_and_spoil_nobody(local, model):
    sides = [local(model, max_total_tokens=768, **side) for side in (PREFILL, DECODE)]
    alone, prompts = local(model), [random_tokens(200, seed) for seed in range(4)]
    expected = [alone.generate(prompt, 4).bits for prompt in prompts]
    for turn in range(12):
        sides[0].flush()
        before = sides[0].report.steps
        pairs = [hand_over(*sides, prompt, 4) for prompt in prompts]
        while sides[0].report.steps < before + turn // 2 and not pairs[-1][1].ended.wait(0.0002):
            pass
        for side in (0, 1):  # As a router does, when its client hangs up.
            for replies in pairs[:2]:
                sides[side ^ turn % 2].post(Abort(replies[side ^ turn % 2].id))
        assert [reply.bits for _, reply in pairs[2:]] == expected[2:]
        for (_, reply), (tokens, _) in zip(pairs[:2], expected, strict=False):
            assert reply.wait().tokens == tokens[: len(reply.tokens)]
        for server in sides:
            server.assert_balanced()


def test_an_outdated_or_unsound_ask_gets_nothing(pair):
    prefill, _ = pair

    async def ask(**change):
        (rank,) = await look_up(new_kv_transfer(prefill), ANYWHERE)
        fields = {"room": 1, "ticket": 1, "generation": rank.generation, "first_page": 0, "end_page": 1, "prefix": b""}
        fields |= {"receiver": 0, "receivers": 1, "at_once": [1] * 3, "spans": [[]] * 3}
        link = await connect(rank.rank_ip, rank.rank_port)
        try:
            await link.say(Ask(**fields | change))
            await link.hear(End)
        finally:
            link.close()

    with pytest.raises(CopyError, match="has restarted or has new weights"):
        prefill.run(ask(generation=1))
    for change in ({"spans": [[Span(-4, 0, 8)], [], []]}, {"spans": [[], [], [Span(0, 0, 1)]]}, {"first_page": 2}):
        with pytest.raises(CopyError, match="does not follow the protocol"):
            prefill.run(ask(**change))
    (rank,) = prefill.run(look_up(new_kv_transfer(prefill), ANYWHERE))
    for noise in (b"GET / HTTP/1.1\r\n\r\n", b"\x02\0\0\0\xc1\xc1", b"\x09"):
        with socket.create_connection((rank.rank_ip, rank.rank_port)) as stranger:
            stranger.sendall(noise)
    assert hand_over(*pair, PROMPT)[1].bits


def test_decode_dials_only_the_ranks_that_it_may(local):
    prefill, decode = local(**PREFILL), local(disaggregation_allowed_hosts="localhost", **DECODE)
    assert (
        "'127.0.0.1', which --disaggregation-allowed-hosts"
        in decode.submit(PROMPT, kv_transfer=new_kv_transfer(prefill)).error
    )
    kv_transfer = msgspec.structs.replace(new_kv_transfer(prefill), host="localhost")
    prefill.submit(PROMPT, 1, kv_transfer=kv_transfer)
    assert decode.submit(PROMPT, kv_transfer=kv_transfer).bits


def test_a_prefill_server_that_has_gone_is_an_error(local):
    prefill, decode = local(**PREFILL), local(**DECODE)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        kv_transfer = msgspec.structs.replace(new_kv_transfer(prefill), port=unused.getsockname()[1])
        assert "No bootstrap server answers at 127.0.0.1" in decode.submit(PROMPT, kv_transfer=kv_transfer).error


@pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")
def test_nixl_gives_the_same_bits_and_notices_a_mismatch_and_an_abort(local, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr(nixl_backend, "STAGING_BYTES", 0)  # So that hand-offs wait for slots, and take several.
    monkeypatch.setattr(nixl_backend, "SLOT_BYTES", 10_000)
    nixl, model = {"disaggregation_transfer_backend": "nixl"}, "qwen3_5_text"
    alone, prefill, decode = local(model), local(model, **nixl, **PREFILL), local(model, **nixl, **DECODE)
    prompts = [random_tokens(length, length) for length in (200, 150, 1, 33, 150)]
    pairs = [hand_over(prefill, decode, prompt) for prompt in prompts]
    wait_until(lambda: prefill.report.steps)
    for server, reply in zip((prefill, decode), pairs[0], strict=True):
        server.post(Abort(reply.id))
    assert [reply.bits for _, reply in pairs[1:]] == [alone.generate(prompt).bits for prompt in prompts[1:]]
    prefill.assert_balanced()
    decode.assert_balanced()
    error = local(model, **DECODE).submit(PROMPT, kv_transfer=new_kv_transfer(prefill)).error
    assert "(--disaggregation-transfer-backend) is nixl on prefill and tcp on decode" in error


@pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")
@pytest.mark.parametrize("kind", ["DRAM", "VRAM"], ids=["that works", "that cannot be registered"])
def test_nixl_tries_a_devices_memory(monkeypatch, kind):
    def staging(port, size, on_device):
        memory = of_the_host(port, size, on_device=False)
        return memory._replace(kind=kind, bytes=torch.from_numpy(memory.bytes)) if on_device else memory

    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr(nixl_backend, "STAGING_BYTES", 0)
    monkeypatch.setattr(nixl_backend, "SLOT_BYTES", 10_000)
    of_the_host = Port.staging
    monkeypatch.setattr(Port, "staging", staging)
    pool = DevicePool(lambda: [torch.zeros(1, 8, dtype=torch.uint8)], Port(), None, None)
    taken, failed = nixl_backend.NixlBackend([pool], on_device=True).fast_paths()
    assert (taken, {*failed}) == (({"device_transfer"}, set()) if kind == "DRAM" else (set(), {"device_transfer"}))

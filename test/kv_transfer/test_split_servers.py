"""Tiers and hand-offs of a hybrid and its MTP head on servers with several ranks, whose splits differ."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.local import DECODE, PREFILL
from support.workers import random_tokens

from ledgerserve.protocol.copies import KvTransfer

PROMPT = random_tokens(150)
SAMPLING = {"temperature": 1.0, "sampling_seed": 0, "max_new_tokens": 12, "ignore_eos": True}
SMALL = "--cpu-threads", 1, "--chunked-prefill-size", 48, "--max-total-tokens", 256, "--max-mamba-cache-size", 6
SMALL += "--speculative-algorithm", "NEXTN", "--speculative-num-steps", 2
MTP = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 2}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_5_text", mtp="random")


@pytest.fixture(scope="module")
def prefill(launch_for_module, model, tmp_path_factory):
    tiers = "--enable-hierarchical-cache", "--hicache-ratio", 8, "--hicache-storage-backend", "file"
    side = "--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", 0, "--dp", 2, "--tp", 2
    folder = tmp_path_factory.mktemp("kv")
    return launch_for_module(*SMALL, *side, *tiers, "--hicache-storage-dir", folder, model=model)


@pytest.fixture(scope="module")
def decode(launch_for_module, model):
    return launch_for_module(*SMALL, "--disaggregation-mode", "decode", "--tp", 2, "--pp", 2, model=model)


def port_of(prefill):
    return prefill.http.get("/server_info").json()["disaggregation_bootstrap_port"]


def ask(server, port, room, prompt=PROMPT, host="127.0.0.1", **fields):
    fields |= {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room, "return_logprob": True}
    reply = server.http.post("/generate", json={"input_ids": prompt, "sampling_params": SAMPLING, **fields})
    assert reply.status_code == 200, reply.text
    server.assert_balanced()
    return reply.json()


def bits(reply):
    return reply["output_ids"], [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]


def assert_close(got, expected):
    """Another TP size sums in another order."""
    assert got[0] == expected[0] and got[1] == pytest.approx(expected[1], abs=1e-3)


def test_two_ranks_hand_over_to_one(prefill, local, model):
    decode, alone, port = local(model, **MTP, **DECODE), local(model, **MTP), port_of(prefill)
    expected = alone.generate(PROMPT)
    for room, fields in [(10, {}), (11, {}), (12, {"disagg_prefill_dp_rank": 1})]:
        kv_transfer = KvTransfer(
            room=room, host="127.0.0.1", port=port, prefill_rank=fields.get("disagg_prefill_dp_rank")
        )
        reply = decode.submit(PROMPT, kv_transfer=kv_transfer)
        assert ask(prefill, port, room, **fields)["meta_info"]["dp_rank"] == (room > 10)
        assert_close(reply.bits, expected.bits)
    for (ours, _), (theirs, _) in zip(
        decode.worker.beside_kv().values(), alone.worker.beside_kv().values(), strict=True
    ):
        pages = [pool[:64].flatten(1).view(torch.float32).nan_to_num() for pool in (ours, theirs)]
        assert (torch.cdist(*pages, p=torch.inf).min(0).values[pages[1].any(1)] < 1e-3).sum() >= 144 // 16


def test_one_rank_hands_over_to_a_pipeline_of_pairs(decode, local, model):
    prefill = local(model, **MTP, **PREFILL)
    prefill.submit(PROMPT, 1, kv_transfer=KvTransfer(room=20))
    reply = ask(decode, prefill.config.disaggregation_bootstrap_port, 20)
    assert_close(bits(reply), local(model).generate(PROMPT).bits)


@pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")
@pytest.mark.parametrize("split_side", ["prefill", "decode"])
def test_nixl_reads_each_ranks_heads_from_whole_records(launch, local, checkpoint, monkeypatch, split_side):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    model, nixl = checkpoint("qwen3_5_text"), {"disaggregation_transfer_backend": "nixl"}
    flags = "--disaggregation-mode", split_side, "--disaggregation-transfer-backend", "nixl", "--tp", 2
    if split_side == "prefill":
        prefill = launch(*flags, "--disaggregation-bootstrap-port", 0, model=model)
        kv_transfer = KvTransfer(room=1, host="127.0.0.1", port=port_of(prefill))
        reply = local(model, **nixl, **DECODE).submit(PROMPT, kv_transfer=kv_transfer)
        ask(prefill, kv_transfer.port, 1)
        got = reply.bits
    else:
        prefill = local(model, **nixl, **PREFILL)
        prefill.submit(PROMPT, 1, kv_transfer=KvTransfer(room=1))
        got = bits(ask(launch(*flags, model=model), prefill.config.disaggregation_bootstrap_port, 1))
    assert_close(got, local(model).generate(PROMPT).bits)


def test_with_equal_tp_sizes_every_tier_gives_the_same_bits(prefill, decode):
    port, prompt = port_of(prefill), random_tokens(150, 9)

    def hand_over(room, prompt=prompt):
        with ThreadPoolExecutor() as threads:
            first, reply = threads.map(lambda server: ask(server, port, room, prompt), (prefill, decode))
        return bits(reply), first["meta_info"]["cached_tokens_details"]

    def source(name):
        return {"device": 0, "host": 0, "storage": 0, "storage_backend": "file"} | {name: 144}

    expected = bits(ask(decode, port, 0, prompt, host="2.2.2.2"))  # It serves this one alone.
    assert hand_over(30) == (expected, None)
    assert hand_over(32) == (expected, source("device"))
    assert hand_over(31) == (expected, source("storage"))  # The other replica.
    for seed in range(6):
        hand_over(34 + 2 * seed, random_tokens(100, seed + 10))
    assert hand_over(50) == (expected, source("host"))
    body = {"prompt": prompt, "return_cached_tokens_details": True, "bootstrap_host": "2.2.2.2", "bootstrap_room": 0}
    reply = prefill.http.post("/v1/completions", json=body | {"routed_dp_rank": 0}).json()
    assert reply["sglext"] == {"cached_tokens_details": source("device")}


def test_a_prefill_request_cannot_be_forced_onto_a_rank_where_decode_will_not_look(prefill):
    for fields in ({"routed_dp_rank": 1}, {"disagg_prefill_dp_rank": 2}):
        refusal = prefill.http.post("/generate", json={"input_ids": PROMPT, "bootstrap_room": 60, **fields})
        assert refusal.status_code == 400 and next(iter(fields)) in refusal.text

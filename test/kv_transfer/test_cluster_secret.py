"""Who may use the bootstrap port and a prefill rank's port."""

import asyncio
import socket

import httpx
import pytest
from support.local import DECODE, PREFILL, hand_over, new_kv_transfer
from support.workers import random_tokens

from ledgerserve.config.hosts import AllowedHosts
from ledgerserve.kv_transfer.disaggregation import sender
from ledgerserve.kv_transfer.disaggregation.bootstrap import decline, look_up
from ledgerserve.kv_transfer.disaggregation.link import Decline, End, connect
from ledgerserve.kv_transfer.disaggregation.signing import SCHEME, Reply, Verifier, call_signed
from ledgerserve.kv_transfer.records import CopyError
from ledgerserve.transport import handshake
from ledgerserve.transport.handshake import SecretError

PROMPT, ANYWHERE = random_tokens(50), AllowedHosts(None)


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        ("sesame", "barley", "The secrets of the decode server and the prefill server differ"),
        ("sesame", None, "There is a secret on the prefill server, and none on the decode server"),
        (None, "sesame", "There is a secret on the decode server, and none on the prefill server"),
    ],
)
def test_the_client_and_both_logs_name_a_wrong_secret(local, caplog, monkeypatch, ours, theirs, said):
    monkeypatch.setattr(handshake, "LOG_INTERVAL_S", 0)
    prefill, decode = local(cluster_secret=ours, **PREFILL), local(cluster_secret=theirs, **DECODE)
    assert said in decode.submit(PROMPT, kv_transfer=new_kv_transfer(prefill)).error
    assert f"on the bootstrap port. {said}" in caplog.text and f"cannot be used. {said}" in caplog.text
    assert "sesame" not in caplog.text
    decode.assert_balanced()


def test_strangers_can_neither_end_a_transfer_nor_keep_it_from_starting(local, monkeypatch):
    monkeypatch.setattr(sender, "MAX_STRANGERS", 4)
    prefill, decode = local(cluster_secret="sesame", **PREFILL), local(cluster_secret="sesame", **DECODE)
    first = prefill.submit(PROMPT, 1, kv_transfer=(kv_transfer := new_kv_transfer(prefill)))
    (rank,) = prefill.run(look_up(kv_transfer, ANYWHERE, "sesame"))

    async def end_it(secret):
        link = await connect(rank.rank_ip, rank.rank_port, secret)
        try:
            await link.say(Decline(kv_transfer.room, "No."))
            await link.hear(End)
        finally:
            link.close()

    for secret in (None, "barley"):
        with pytest.raises(CopyError, match="--cluster-secret"):
            prefill.run(end_it(secret))
    crowd = [socket.create_connection((rank.rank_ip, rank.rank_port), timeout=20) for _ in range(10)]
    assert [stranger.recv(1) for stranger in crowd[:6]] == [b""] * 6
    reply = decode.submit(PROMPT, kv_transfer=kv_transfer)
    assert reply.bits == local().generate(PROMPT).bits and first.bits
    for stranger in crowd:
        stranger.close()

    first = prefill.submit(PROMPT, 1, kv_transfer=(kv_transfer := new_kv_transfer(prefill)))
    prefill.run(decline(kv_transfer, ANYWHERE, "No.", "sesame"))
    assert first.error == "No." and hand_over(prefill, decode, PROMPT)[1].bits


@pytest.mark.parametrize("secret", [None, "sesame"])
def test_the_bootstrap_port_has_the_limits_of_the_main_one(local, secret):
    port = local(cluster_secret=secret, **PREFILL).config.disaggregation_bootstrap_port
    with httpx.Client(base_url=f"http://127.0.0.1:{port}") as http:
        assert http.get("/health").text == "OK"
        assert http.get("/health", headers={"X": "a" * 2**20}).status_code == 431
        assert http.get("/health?" + "a" * 60_000).status_code == 414
        assert http.get("/route").status_code == (401 if secret else 200)
        assert http.put("/route", content=b"{").status_code == (401 if secret else 400)
        assert http.put("/route", content=bytes(2**21)).status_code == (401 if secret else 413)
        for junk in (b" ", b" \xff \xff \xff", b" a b c d"):
            assert http.get("/route", headers={"Authorization": SCHEME.encode() + junk + b"."}).is_client_error


def test_a_signature_covers_the_request_and_the_reply():
    verifier, offers = Verifier("sesame"), []

    def call(body):
        async def send(authorization):
            if verifier.wants_challenge(authorization):
                return Reply(401, b"", verifier.challenge())
            offers.append(authorization)
            return verifier.signed(authorization, Reply(200, b"ranks"))._replace(body=body)

        return asyncio.run(call_signed("sesame", send, "PUT ", b"rank"))

    assert call(b"ranks").body == b"ranks" and "sesame" not in offers[0]
    verifier.check_request(offers[0], "PUT ")
    verifier.check_body(offers[0], b"rank")
    for forgery in (
        lambda: call(b"other ranks"),
        lambda: verifier.check_request(offers[0], "GET "),
        lambda: verifier.check_body(offers[0], b"another rank"),
        lambda: Verifier("sesame").check_request(offers[0], "PUT "),  # After a restart.
    ):
        with pytest.raises(SecretError):
            forgery()

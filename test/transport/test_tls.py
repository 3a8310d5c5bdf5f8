"""Certificates: loading, reloading and those of clients. test_http_server.py has the limits under TLS."""

import contextlib
import socket

import httpx
import pytest
from starlette.responses import PlainTextResponse
from support.certificates import make_certificate, trusting
from support.server import wait_until

from ledgerserve.config.parse import make_config
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.runtime.background import Background
from ledgerserve.transport.http import server
from ledgerserve.transport.http.tls import Certificates


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(server, "TICK_S", 0.02)

    def serve(**settings):
        port = server.HttpServer(PlainTextResponse("OK"), 64, certificates=Certificates(make_config(settings)))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.enter_context(contextlib.closing(Background(lambda: port.serving(listener))))
        return f"https://127.0.0.1:{listener.getsockname()[1]}"

    with contextlib.ExitStack() as stack:
        yield serve


def answers(url, context):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, verify=context).text == "OK"
    return False


def test_new_files_are_taken_once_they_fit_and_open_connections_go_on(serve, tmp_path, caplog):
    old, new = (make_certificate(tmp_path / f"{name}.pem", tmp_path / f"{name}.key") for name in ("old", "new"))

    def link(name, target):
        (tmp_path / "next").symlink_to(target)
        return (tmp_path / "next").replace(tmp_path / name)

    files = {"ssl_certfile": link("tls.crt", old), "ssl_keyfile": link("tls.key", "old.key")}
    url, fixed = serve(**files, enable_ssl_refresh=True), serve(**files)
    with httpx.Client(verify=trusting(old)) as kept:
        assert kept.get(url).text == "OK"
        link("tls.crt", new)
        wait_until(lambda: "The old certificate stays in use" in caplog.text and "mismatch" in caplog.text)
        assert answers(url, trusting(old)) and not answers(url, trusting(new))
        link("tls.key", "new.key")
        wait_until(lambda: answers(url, trusting(new)))
        assert kept.get(url).text == "OK"
    assert answers(fixed, trusting(old))


@pytest.mark.parametrize(("demand", "let_in"), [(1, [True, True, False]), (2, [False, True, False])])
def test_clients_certificates_are_checked(serve, tmp_path, demand, let_in):
    own, known, stranger = (make_certificate(tmp_path / f"{name}.pem") for name in ("own", "known", "stranger"))
    url, contexts = serve(ssl_certfile=own, ssl_ca_certs=known, ssl_cert_reqs=demand), [trusting(own) for _ in let_in]
    contexts[1].load_cert_chain(known)
    contexts[2].load_cert_chain(stranger)
    assert [answers(url, context) for context in contexts] == let_in


def test_files_that_cannot_work_are_refused_by_name(serve, tmp_path):
    locked = {"ssl_keyfile": tmp_path / "a.key"}
    locked["ssl_certfile"] = make_certificate(tmp_path / "a.pem", tmp_path / "a.key", "sesame")
    other = make_certificate(tmp_path / "b.pem")
    for settings, words in (
        (locked, "--ssl-keyfile-password"),
        (locked | {"ssl_keyfile_password": "sesame2"}, "--ssl-keyfile-password"),
        (locked | {"ssl_keyfile": other}, "mismatch"),
        (locked | {"ssl_keyfile": tmp_path}, "--ssl-keyfile .* is no file"),
        ({"ssl_certfile": locked["ssl_certfile"]}, "the key in it"),
        ({"ssl_certfile": other, "ssl_ca_certs": tmp_path / "a.key", "ssl_cert_reqs": 2}, "--ssl-ca-certs"),
        ({"ssl_certfile": other, "ssl_cert_reqs": 2}, "without --ssl-ca-certs"),
        ({"ssl_keyfile": other}, "without --ssl-certfile"),
    ):
        with pytest.raises(ConfigError, match=words) as refusal:
            serve(**settings)
        assert "sesame" not in str(refusal.value)
    assert answers(serve(**locked, ssl_keyfile_password="sesame"), trusting(locked["ssl_certfile"]))

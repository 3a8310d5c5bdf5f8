"""The limits on fetching and decoding images. Nothing here connects to anything but the test's own web server."""

import asyncio
import ipaddress
import signal
import socket
from contextlib import closing

import psutil
import pytest
from support.images import file_of, picture, seeing_checkpoint, vision_of
from support.web import web_server

from ledgerserve.config.settings import Config
from ledgerserve.frontend import limits
from ledgerserve.frontend.images.files import _Resolver, read_file
from ledgerserve.frontend.images.marks import ImageSource
from ledgerserve.frontend.images.pictures import Pictures
from ledgerserve.protocol.errors import RequestError, UnavailableError

CAT = file_of(picture())


@pytest.fixture
def host():
    with web_server(CAT) as server:
        yield server


def fetch(url):
    return asyncio.run(read_file(ImageSource(url, "image"), Config(allowed_media_domains=["localhost"])))


def test_a_signed_url_is_sent_as_it_was_written(host):
    query = "credential=a%2Fb%3Ac&signature=x%2By%3D%7E"
    assert fetch(f"{host.url.upper()}/moved?{query}&name=a b#part") == CAT
    assert host.asked == [f"{path}?{query}&name=a%20b" for path in ("/moved", "/cat")]


def test_the_deadline_is_for_the_whole_file(host, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_FETCH_S", 0.3)
    with pytest.raises(RequestError, match=r"did not come within 0\.3 s"):
        fetch(f"{host.url}/trickle")


def test_a_refused_address_is_not_asked(host, monkeypatch):
    monkeypatch.setattr(ipaddress.IPv4Address, "is_link_local", True)  # So loopback stands in for one.
    with pytest.raises(RequestError, match="localhost has a link-local address"):
        fetch(f"{host.url}/cat")
    assert not host.asked


@pytest.mark.parametrize("address", ["169.254.7.7", "::ffff:169.254.7.7", "fe80::7"])
def test_one_link_local_address_among_a_names_is_enough(monkeypatch, address):
    def found(text):
        family, place = (socket.AF_INET6, (text, 80, 0, 0)) if ":" in text else (socket.AF_INET, (text, 80))
        return family, socket.SOCK_STREAM, 0, "", place

    async def resolve():
        return await _Resolver().resolve("pictures.invalid", 80)

    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [found("127.0.0.1"), found(address)])
    with pytest.raises(ValueError, match="link-local"):
        asyncio.run(resolve())


def test_a_decoder_that_hangs_is_ended_and_replaced(tmp_path, monkeypatch):
    def decode(seed):
        return asyncio.run(pictures.decode(file_of(picture(seed=seed)), ImageSource("", "image")))

    others = set(psutil.Process().children())
    with closing(Pictures(vision_of(seeing_checkpoint(tmp_path, "idefics3")))) as pictures:
        assert decode(0).tiles
        [decoder] = set(psutil.Process().children()) - others
        decoder.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="It has 1 s for one"):
            patch.setattr(limits, "MAX_IMAGE_DECODE_S", 1)
            decode(1)
        assert not decoder.is_running() and decode(1).tiles

"""Messages between ranks, on a port that others can reach too."""

import socket

import msgspec
import pytest
import zmq

from ledgerserve.transport.mesh import Mesh


def connect_to(mesh):
    return socket.create_connection(("127.0.0.1", int(mesh.address.endpoint.rpartition(":")[2])), timeout=20)


def test_what_does_not_come_from_a_rank_is_dropped():
    mesh, other = Mesh[int]("127.0.0.1", int), Mesh[int]("127.0.0.1", int)
    mesh.addresses, other.addresses = [mesh.address], [mesh.address._replace(key=other.address.key)]
    other.send([0], -1)
    with connect_to(mesh) as browser, zmq.Context.instance().socket(zmq.PUSH) as stranger:
        browser.sendall(b"GET / HTTP/1.1\r\nAccept: " + b"text/html, " * 40 + b"\r\n\r\n")
        stranger.linger = 0
        stranger.connect(mesh.address.endpoint)
        stranger.send(msgspec.msgpack.encode(-1))
        for number in range(200):
            mesh.send([0], number)
            assert mesh.receive() == number


@pytest.mark.parametrize(
    "greeting",
    [b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0") + b"\x06", b"\x01\x00\xff"],
    ids=["ZMTP 3", "ZMTP 1"],
)
def test_a_stranger_cannot_send_a_large_frame_but_a_rank_can_send_a_large_message(greeting):
    mesh = Mesh[bytes]("127.0.0.1", bytes)
    mesh.addresses = [mesh.address]
    with connect_to(mesh) as stranger, pytest.raises(ConnectionError):
        stranger.sendall(greeting + (2**26).to_bytes(8) + bytes(2**25))
    for size in (2**16 - 3, 2**16 - 2, 2**20):
        mesh.send([0], data := bytes(range(256)) * (size // 256) + bytes(size % 256))
        assert mesh.receive() == data

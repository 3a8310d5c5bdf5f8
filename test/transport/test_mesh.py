"""Messages between ranks, on a port that others can reach too."""

import socket

import msgspec
import zmq

from ledgerserve.transport.mesh import Mesh


def test_what_does_not_come_from_a_rank_is_dropped():
    mesh = Mesh[int]("127.0.0.1", int)
    mesh.addresses = [mesh.address]
    with socket.create_connection(("127.0.0.1", int(mesh.address.endpoint.rpartition(":")[2]))) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\nAccept: " + b"text/html, " * 40 + b"\r\n\r\n")
        with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
            stranger.connect(mesh.address.endpoint)
            for data in b"", b"junk", msgspec.msgpack.encode(-1), bytes(16) + msgspec.msgpack.encode(-1):
                stranger.send(data)
        for number in range(20):
            mesh.send([0], number)
            assert mesh.receive() == number

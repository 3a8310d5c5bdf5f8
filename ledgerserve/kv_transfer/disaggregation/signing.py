"""--cluster-secret on the bootstrap port: a challenge, a signed request and a signed reply."""

import hashlib
import hmac
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ledgerserve.transport.handshake import SecretError, proof

SCHEME = "Ledgerserve"
CHALLENGE_S = 60  # A challenge is good for one or two of these.
CALLER, LISTENER = "the decode server", "the prefill server"


class Reply(NamedTuple):
    status: int
    body: bytes
    authentication: str = ""  # The challenge of a 401, or else the reply's signature. It begins with `SCHEME`.


async def call_signed(secret: str | None, send: Callable[[str], Awaitable[Reply]], request: str, body: bytes) -> Reply:
    """`send` makes the call with this Authorization header. `request` is its method and query."""
    reply = await send("" if secret is None else SCHEME)
    challenged = reply.status == 401 and reply.authentication.startswith(f"{SCHEME} ")
    if secret is None:
        if challenged:
            raise SecretError.one_sided(LISTENER, CALLER)
        return reply
    if reply.status == 403:
        raise SecretError.one_sided(CALLER, LISTENER)
    if not challenged:  # This is no bootstrap server, and what it says must not be believed.
        return Reply(404, b"Something else answers on the bootstrap port.")
    offer = f"{SCHEME} {secrets.token_hex(16)} {_digest(body)}"
    authorization = f"{offer} {_signature(secret, 'request', reply.authentication, offer, request)}"
    reply = await send(authorization)
    if not _equal(reply.authentication, _reply_signature(secret, authorization, reply)):
        raise SecretError.mismatch(CALLER, LISTENER)
    return reply


class Verifier:
    """The server's side. It remembers nothing about callers, so strangers cannot fill it."""

    def __init__(self, secret: str | None) -> None:
        self._secret, self._start = secret, secrets.token_hex(16)
        self.has_secret = secret is not None

    def challenge(self, age: int = 0) -> str:
        return f"{SCHEME} {self._start}-{int(time.monotonic() / CHALLENGE_S) - age}"

    def wants_challenge(self, authorization: str) -> bool:
        return self.has_secret and authorization == SCHEME

    def check_request(self, authorization: str, request: str) -> None:
        """Needs no body."""
        if self._secret is None:
            if authorization.startswith(SCHEME):
                raise SecretError.one_sided(CALLER, LISTENER)
            return
        if not authorization.startswith(SCHEME):
            raise SecretError.one_sided(LISTENER, CALLER)
        offer, _, given = authorization.rpartition(" ")
        expected = (_signature(self._secret, "request", self.challenge(age), offer, request) for age in (0, 1))
        if not any(_equal(given, signature) for signature in expected):
            raise SecretError.mismatch(CALLER, LISTENER)

    def check_body(self, authorization: str, body: bytes) -> None:
        if self._secret is not None and authorization.split()[-2] != _digest(body):
            raise SecretError.mismatch(CALLER, LISTENER)

    def signed(self, authorization: str, reply: Reply) -> Reply:
        if self._secret is None:
            return reply
        return reply._replace(authentication=_reply_signature(self._secret, authorization, reply))


def _reply_signature(secret: str, authorization: str, reply: Reply) -> str:
    return f"{SCHEME} {_signature(secret, 'reply', authorization, str(reply.status), _digest(reply.body))}"


def _signature(secret: str, *parts: str) -> str:
    return proof(secret, *(part.encode(errors="replace") for part in parts)).hex()


def _digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def _equal(given: str, expected: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, expected)

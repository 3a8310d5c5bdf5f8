"""How two of our processes show each other that they have --cluster-secret, without sending it."""

import hmac
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable

from ledgerserve.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

MAGIC = b"\xffLS\xff"  # In place of a message's length, and in either byte order too large for one.
NONCE_BYTES = PROOF_BYTES = 32
LOG_INTERVAL_S = 10
_logged_s: dict[str, float] = {}  # By message, of which there are few.

Read = Callable[[int], Awaitable[bytes]]
Write = Callable[[bytes], Awaitable[None]]


class SecretError(ConfigError):
    """Its text is true on both sides, so one may pass it on to the other."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}. Give both the same --cluster-secret.")

    @classmethod
    def one_sided(cls, has: str, lacks: str) -> "SecretError":
        return cls(f"There is a secret on {has}, and none on {lacks}")

    @classmethod
    def mismatch(cls, one: str, other: str) -> "SecretError":
        return cls(f"The secrets of {one} and {other} differ")

    def log(self, event: str) -> None:
        """Only now and then, so that strangers cannot flood the log."""
        if time.monotonic() > _logged_s.get(str(self), -math.inf) + LOG_INTERVAL_S:
            _logged_s[str(self)] = time.monotonic()
            logger.warning("%s. %s", event, self)


def proof(secret: str, *parts: bytes) -> bytes:
    return hmac.digest(secret.encode(), b"".join(len(part).to_bytes(8) + part for part in parts), "sha256")


async def prove(secret: str, read: Read, write: Write, caller: str, listener: str) -> None:
    """The caller's part. It proves first, so that a stranger who connects gets nothing to test guesses on."""
    await write(MAGIC + (own := secrets.token_bytes(NONCE_BYTES)))
    if await read(len(MAGIC)) != MAGIC:
        raise SecretError.one_sided(caller, listener)
    nonces = own, await read(NONCE_BYTES)
    await write(proof(secret, b"caller", *nonces))
    if not hmac.compare_digest(await read(PROOF_BYTES), proof(secret, b"listener", *nonces)):
        raise SecretError.mismatch(caller, listener)


async def demand_proof(secret: str, read: Read, write: Write, caller: str, listener: str) -> None:
    """The listener's part. It reads 68 bytes at most."""
    if await read(len(MAGIC)) != MAGIC:
        raise SecretError.one_sided(listener, caller)
    nonces = await read(NONCE_BYTES), secrets.token_bytes(NONCE_BYTES)
    await write(MAGIC + nonces[1])
    if not hmac.compare_digest(await read(PROOF_BYTES), proof(secret, b"caller", *nonces)):
        await write(bytes(PROOF_BYTES))
        raise SecretError.mismatch(caller, listener)
    await write(proof(secret, b"listener", *nonces))

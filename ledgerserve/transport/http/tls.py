"""TLS inside a connection. The event loop's own would hide a connection from our limits until after its handshake."""

import logging
import os
import ssl
from contextlib import suppress
from pathlib import Path

import uvicorn
from uvicorn.server import ServerState

from ledgerserve.config.settings import Config, flag_of
from ledgerserve.protocol.errors import ConfigError, RequestError
from ledgerserve.transport.http.capacity import Capacity
from ledgerserve.transport.http.connection import ErrorFormat, HttpConnection

logger = logging.getLogger(__name__)

_RECORD_BYTES = 2**14  # OpenSSL's buffers never shrink, so they get no more than this at once.


class Certificates:
    """`context` is for new connections. Open ones keep theirs."""

    def __init__(self, config: Config) -> None:
        given = {name: vars(config)[name] for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")}
        self._config, self._files = config, {name: Path(path).expanduser() for name, path in given.items() if path}
        self._seen = self._versions()
        self.context = self._load()

    def refresh(self) -> None:
        """A certificate and its key are seldom replaced at once, so files that do not load leave the old in use."""
        if not self._config.enable_ssl_refresh or (versions := self._versions()) == self._seen:
            return
        self._seen = versions
        try:
            self.context = self._load()
        except ConfigError as error:
            logger.warning("The old certificate stays in use. %s", error)
        else:
            logger.info("Loaded the new certificate in %s.", self._config.ssl_certfile)

    def _versions(self) -> dict[Path, tuple[int, int, int]]:
        """Through symbolic links, which is how Kubernetes replaces a secret."""
        versions = {}
        for path in self._files.values():
            with suppress(OSError):
                found = os.stat(path)
                versions[path] = found.st_ino, found.st_ctime_ns, found.st_size
        return versions

    def _load(self) -> ssl.SSLContext:
        files, context = self._files, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.verify_mode = ssl.VerifyMode(self._config.ssl_cert_reqs)
        context.set_alpn_protocols(["http/1.1"])
        for name, path in files.items():
            if not (path.is_file() and os.access(path, os.R_OK)):
                raise ConfigError(f"{flag_of(name)} {path} is no file that can be read.")
        try:
            # Without a password, OpenSSL would ask for one on the terminal.
            password = self._config.ssl_keyfile_password or ""
            context.load_cert_chain(files["ssl_certfile"], files.get("ssl_keyfile"), password)
        except (OSError, ValueError) as error:
            raise ConfigError(_why_unusable(files, error)) from None
        try:
            if "ssl_ca_certs" in files:
                context.load_verify_locations(files["ssl_ca_certs"])
        except OSError:
            raise ConfigError(f"--ssl-ca-certs {files['ssl_ca_certs']} must hold certificates in PEM.") from None
        return context


def _why_unusable(files: dict[str, Path], error: Exception) -> str:
    certificate = f"--ssl-certfile {files['ssl_certfile']}"
    key = f"--ssl-keyfile {files['ssl_keyfile']}" if "ssl_keyfile" in files else "the key in it"
    if isinstance(error, ssl.SSLError) and error.reason:
        return f"{certificate} cannot be used with {key}: {error.reason.lower().replace('_', ' ')}."
    return (
        f"{certificate} cannot be used with {key}. Give the certificate and its key in PEM, and for an encrypted key "
        "the right --ssl-keyfile-password."
    )


class TlsConnection(HttpConnection):
    """The handshake counts as part of the first request's headers, in time and in memory."""

    def __init__(
        self,
        config: uvicorn.Config,
        state: ServerState,
        capacity: Capacity,
        errors: ErrorFormat,
        context: ssl.SSLContext,
    ) -> None:
        super().__init__(config, state, capacity, errors)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls: ssl.SSLObject | None = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._handshake_bytes: int | None = 0  # Until it is complete.

    def data_received(self, data: bytes) -> None:
        if self._tls is None:  # It is closing, or the client has sent plain text.
            return
        try:
            plain, has_ended = self._decrypt(self._tls, data)
        except ssl.SSLError as error:
            self._fail(error)
            return
        self._flush()
        if self._handshake_bytes is not None:
            self._handshake_bytes = None if self._tls.version() else self._handshake_bytes + len(data)
            self._capacity.note_held(self, self._handshake_bytes or 0)
            self._capacity.make_room()
        if plain:
            super().data_received(plain)
        if has_ended:
            self._send_eof()
            self.transport.close()

    def _decrypt(self, tls: ssl.SSLObject, data: bytes) -> tuple[bytes, bool]:
        """Also gives whether the client has closed. Reading drives the handshake."""
        pieces = []
        for start in range(0, len(data), _RECORD_BYTES):
            self._incoming.write(data[start : start + _RECORD_BYTES])
            with suppress(ssl.SSLWantReadError):
                while piece := tls.read(_RECORD_BYTES):
                    pieces.append(piece)
                return b"".join(pieces), True
        return b"".join(pieces), False

    def _fail(self, error: ssl.SSLError) -> None:
        self._tls = None
        if error.reason == "HTTP_REQUEST":
            self.transport.write(self._reply_to("", RequestError("This port speaks TLS. Use https://.")))
        else:
            logger.warning("TLS with %s failed: %s.", self.client[0] if self.client else "a client", error.reason)
            self._flush()  # The alert that tells the client why.
        self.close()

    def _send(self, data: bytes) -> None:
        if self._tls is None or self._handshake_bytes is not None:
            return
        for start in range(0, len(data), _RECORD_BYTES):
            self._tls.write(data[start : start + _RECORD_BYTES])
            self._flush()

    def _send_eof(self) -> None:
        tls, self._tls = self._tls, None
        if tls is not None and self._handshake_bytes is None:
            with suppress(ssl.SSLError):  # It raises because the client's own notice is still to come.
                tls.unwrap()
            self._flush()
        super()._send_eof()

    def _flush(self) -> None:
        if self._outgoing.pending and not self.transport.is_closing():
            self.transport.write(self._outgoing.read())

"""Self-signed certificates for loopback, made by the openssl program."""

import shlex
import ssl
import subprocess


def make_certificate(path, key=None, password=None):
    """The key goes into the same file, unless `key` names another."""
    command = shlex.split("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2 -keyout - -out -")
    command += "-subj", f"/CN={path.stem}", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"
    command += ("-passout", f"pass:{password}") if password else ("-nodes",)
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    if key:
        at = text.index("-----BEGIN CERTIFICATE")
        key.write_text(text[:at])
        text = text[at:]
    path.write_text(text)
    return path


def trusting(certificate):
    return ssl.create_default_context(cafile=certificate)

"""Where the request log and the traces go. A mistake here should not wait for the model to load."""

import os
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from urllib.parse import urlsplit

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

_PROTOCOL_VARIABLES = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
_EXPORTERS = {
    "grpc": "opentelemetry-exporter-otlp-proto-grpc",
    "http/protobuf": "opentelemetry-exporter-otlp-proto-http",
}


def check_observability(config: Config) -> Config:
    """Gives it with what its flags imply: vLLM traces as soon as it has an endpoint."""
    for target in (one for one in config.log_requests_target or () if one.lower() != "stdout"):
        folder = Path(os.path.abspath(os.path.expanduser(target)))
        nearest = next(filter(os.path.exists, (folder, *folder.parents)))
        if not (target.strip() and nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise ConfigError(f"--log-requests-target {target!r} must be stdout, or a folder that can be written to.")
    if not config.enable_trace and config.otlp_traces_endpoint is None:
        if config.otlp_service_name is not None:
            raise ConfigError("--otlp-service-name does nothing without --enable-trace. Add that, or drop it.")
        return config
    try:
        version(_EXPORTERS[collector_of(config)[0]])
    except PackageNotFoundError:
        raise ConfigError('--enable-trace needs OpenTelemetry. Run `pip install ".[tracing]"` in a clone.') from None
    return replace(config, enable_trace=True)


def collector_of(config: Config) -> tuple[str, str | None]:
    """Its protocol and its URL. Without a URL, OpenTelemetry's variables and defaults hold."""
    variable = next(filter(os.environ.get, _PROTOCOL_VARIABLES), "")
    if (protocol := os.environ.get(variable, "grpc")) not in _EXPORTERS:
        raise ConfigError(f"{variable} cannot be {protocol!r}. Choose from {', '.join(_EXPORTERS)}.")
    if (given := config.otlp_traces_endpoint) is None:
        return protocol, None
    try:
        url = urlsplit(given if "://" in given else f"http://{given}")
        is_sound = url.scheme in ("http", "https", "grpc") and url.hostname and url.port != 0 and "@" not in url.netloc
    except ValueError:
        is_sound = False
    if not is_sound:
        raise ConfigError(
            "--otlp-traces-endpoint must be HOST:PORT or an http or https URL. A password belongs in "
            "OTEL_EXPORTER_OTLP_HEADERS."
        )
    path = "" if protocol == "grpc" else url.path.rstrip("/") or "/v1/traces"
    return protocol, f"{'https' if url.scheme == 'https' else 'http'}://{url.netloc}{path}"

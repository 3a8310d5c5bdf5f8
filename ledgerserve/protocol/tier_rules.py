"""The flags of the cache tiers and of disaggregation that cannot go together, or alone."""

import ipaddress
import re
from typing import TYPE_CHECKING

from ledgerserve.protocol.errors import ConfigError

if TYPE_CHECKING:
    from ledgerserve.protocol.config import Config

_HOST_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]*", re.ASCII)
_HOST, _DISK = "--enable-hierarchical-cache", "--hicache-storage-backend file"
_PREFILL, _DECODE = "--disaggregation-mode prefill", "--disaggregation-mode decode"
_DECODE_CACHE, _OFFLOAD = "--disaggregation-decode-enable-radix-cache", "--disaggregation-decode-enable-offload-kvcache"


def uses_copies(config: "Config") -> bool:
    tiers = config.enable_hierarchical_cache or config.hicache_storage_backend is not None
    return tiers or config.disaggregation_mode != "null"


def check_tier_flags(config: "Config") -> None:
    _check_lone_flags(config)
    mode = config.disaggregation_mode
    if config.hicache_ratio is not None and config.hicache_size:
        raise ConfigError("--hicache-ratio and --hicache-size both size the host tier. Give only one.")
    for flag, given in (
        (_HOST, config.enable_hierarchical_cache),
        (_DISK, config.hicache_storage_backend and not config.disaggregation_decode_enable_offload_kvcache),
        (_DECODE_CACHE, config.disaggregation_decode_enable_radix_cache),
    ):
        if given and config.disable_radix_cache:
            raise ConfigError(f"{flag} needs the cache that --disable-radix-cache turns off. Drop one.")
        if given and not config.uses_radix_cache:
            raise ConfigError(f"{flag} does nothing with {_DECODE} alone. Drop it, or add {_DECODE_CACHE}.")
    if mode == "prefill" and config.load_balance_method not in ("auto", "follow_bootstrap_room"):
        raise ConfigError(
            f"--load-balance-method {config.load_balance_method} cannot go with {_PREFILL}: decode finds a request's "
            "rank by its room. Drop it."
        )
    AllowedHosts(config.disaggregation_allowed_hosts)


def _check_lone_flags(config: "Config") -> None:
    mode, defaults = config.disaggregation_mode, type(config)
    has = {
        _HOST: config.enable_hierarchical_cache,
        _DISK: config.hicache_storage_backend is not None,
        _DECODE: mode == "decode",
        "--disaggregation-mode": mode != "null",
    }
    for field, needed in (
        ("hicache_ratio", _HOST),
        ("hicache_size", _HOST),
        ("hicache_storage_dir", _DISK),
        ("hicache_storage_size", _DISK),
        ("disaggregation_bootstrap_port", "--disaggregation-mode"),
        ("disaggregation_transfer_backend", "--disaggregation-mode"),
        ("disaggregation_timeout", "--disaggregation-mode"),
        ("disaggregation_allowed_hosts", _DECODE),
        ("disaggregation_decode_enable_radix_cache", _DECODE),
        ("disaggregation_decode_enable_offload_kvcache", _DECODE),
        ("disaggregation_decode_enable_offload_kvcache", _DISK),
    ):
        if vars(config)[field] != vars(defaults)[field] and not has[needed]:
            raise ConfigError(f"--{field.replace('_', '-')} does nothing without {needed}. Add that, or drop it.")


def plain_host(host: str) -> str | None:
    """An address or a name in one spelling. None for anything else, such as a host with a path or a user."""
    try:
        return None if "%" in host else str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))
    except ValueError:
        return host.lower() if len(host) <= 253 and _HOST_NAME.fullmatch(host.lower()) else None


class AllowedHosts:
    """A name is allowed only if it is listed, so that whoever controls a name cannot point it at a listed network."""

    def __init__(self, listed: str | None) -> None:
        self._all = listed is None
        self._names: set[str] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for entry in [] if listed is None else map(str.strip, listed.split(",")):
            name = plain_host(entry)
            try:
                self._networks.append(ipaddress.ip_network(name or entry, strict=False))
            except ValueError:
                if name is None:
                    raise ConfigError(
                        f"--disaggregation-allowed-hosts lists {entry!r}. Give names, addresses or networks, as in "
                        "prefill-0,10.0.0.0/24."
                    ) from None
                self._names.add(name)

    def __contains__(self, host: str) -> bool:
        if (name := plain_host(host)) is None:
            return False
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return self._all or name in self._names
        return self._all or any(address in network for network in self._networks)

"""The hosts that the server may connect to: prefill servers, trainers, and those that have images."""

import ipaddress
import re

from ledgerserve.protocol.errors import ConfigError

_HOST_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]*", re.ASCII)


def plain_host(host: str) -> str | None:
    """An address or a name in one spelling. None for anything else, such as a host with a path or a user."""
    try:
        return None if "%" in host else str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))
    except ValueError:
        return host.lower() if len(host) <= 253 and _HOST_NAME.fullmatch(host.lower()) else None


def media_hosts(listed: list[str] | None) -> frozenset[str]:
    """--allowed-media-domains. Only these very hosts are allowed, and none below them."""
    hosts = set()
    for entry in (entry.strip() for entries in listed or () for entry in entries.split(",")):
        if (host := plain_host(entry)) is None:
            raise ConfigError(
                f"--allowed-media-domains lists {entry!r}. Give whole names or addresses, with no scheme, port or "
                "wildcard, as in images.example.com."
            )
        hosts.add(host)
    return frozenset(hosts)


class AllowedHosts:
    """A name is allowed only if it is listed, so that whoever controls a name cannot point it at a listed network."""

    def __init__(self, listed: str | None, flag: str = "--disaggregation-allowed-hosts") -> None:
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
                        f"{flag} lists {entry!r}. Give names, addresses or networks, as in node-0,10.0.0.0/24."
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


def trainer_hosts(listed: str | None) -> AllowedHosts:
    return AllowedHosts(",".join(filter(None, ["localhost,127.0.0.0/8,::1", listed])), "--weight-update-allowed-hosts")

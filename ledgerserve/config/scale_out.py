"""The scale-out flags that cannot go together, and what those mean that are no part of the topology."""

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import Topology
from ledgerserve.protocol.errors import ConfigError

MAX_RANKS = 1024


def check_scale_out(config: Config) -> None:
    _check_partition(config)
    _check_groups(config, config.topology)
    _check_nodes(config, config.topology)


def balance_method(config: Config) -> str:
    if config.load_balance_method != "auto":
        return config.load_balance_method
    if config.disaggregation_mode == "prefill":
        return "follow_bootstrap_room"
    return "cache_aware" if config.uses_radix_cache else "total_tokens"


def meeting_address(config: Config) -> tuple[str, int]:
    host, _, port = (config.dist_init_addr or "").removeprefix("tcp://").rpartition(":")
    if not (host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16):
        raise ConfigError(
            f"--nnodes {config.nnodes} needs --dist-init-addr HOST:PORT, an address of node 0 that all nodes can reach."
        )
    return host.strip("[]"), int(port)


def _check_partition(config: Config) -> None:
    if config.pp_layer_partition is None:
        return
    parts = [part.strip() for part in config.pp_layer_partition.split(",")]
    if len(parts) != config.pp_size or not all(part.isdecimal() and len(part) < 6 and int(part) for part in parts):
        raise ConfigError(
            f"--pp-layer-partition {config.pp_layer_partition[:100]!r} does not suit --pp-size {config.pp_size}. "
            "Give each stage's number of layers, at least 1, with commas between them."
        )


def _check_groups(config: Config, topology: Topology) -> None:
    groups = topology.attention_groups
    flag = (
        f"--enable-dp-attention with --dp-size {groups}" if config.enable_dp_attention else f"--attn-dp-size {groups}"
    )
    if groups > 1 and topology.replicas > 1:
        raise ConfigError(f"--attn-dp-size {groups} cannot go with --dp-size {config.dp_size}. Give one of them.")
    if config.tp_size % groups:
        raise ConfigError(f"{flag} cannot split --tp-size {config.tp_size}. Make --tp-size a multiple of {groups}.")
    if config.tp_size % config.ep_size:
        raise ConfigError(
            f"--ep-size {config.ep_size} cannot split --tp-size {config.tp_size}, whose ranks it shares the experts "
            f"among. Make --tp-size a multiple of {config.ep_size}."
        )
    if groups > 1 and config.pp_size > 1:
        raise ConfigError(f"{flag} cannot go with --pp-size {config.pp_size}. Drop one.")
    if topology.ranks > MAX_RANKS:
        raise ConfigError(f"--dp-size, --tp-size and --pp-size make {topology.ranks} ranks. The most is {MAX_RANKS}.")
    if config.load_balance_method == "follow_bootstrap_room" and config.disaggregation_mode == "null":
        raise ConfigError("--load-balance-method follow_bootstrap_room needs --disaggregation-mode. Choose another.")
    if config.load_balance_method == "cache_aware" and not config.uses_radix_cache:
        raise ConfigError(
            "--load-balance-method cache_aware needs the prefix cache, which --disable-radix-cache and "
            "--disaggregation-mode decode turn off. Choose another method."
        )


def _check_nodes(config: Config, topology: Topology) -> None:
    if config.node_rank >= config.nnodes:
        raise ConfigError(f"--node-rank {config.node_rank} must be less than --nnodes {config.nnodes}.")
    if topology.ranks % config.nnodes:
        raise ConfigError(
            f"--nnodes {config.nnodes} cannot share evenly the {topology.ranks} rank{'s' * (topology.ranks > 1)} that "
            "--dp-size, --tp-size and --pp-size make. Change one of them."
        )
    if config.nnodes > 1:
        meeting_address(config)

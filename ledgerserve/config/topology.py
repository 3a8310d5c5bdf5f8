"""Which rank does what, on which node, as the scale-out flags have it."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
MAX_RANKS = 1024


class Gather(Protocol):
    def __call__(self, value: T, kind: type[T], /) -> list[T]:
        """The value of every rank of the server, by rank. Only at start, and all ranks call it in the same order."""


@dataclass(frozen=True)
class RankInfo:
    """One rank. Those with the same `dp_rank` are a group: they have one scheduler and one cache."""

    rank: int
    node: int
    local: int  # Among the ranks of its node.
    replica: int
    stage: int
    tp_rank: int
    dp_rank: int
    attention_rank: int  # Among the ranks of its group and stage.

    @property
    def leads(self) -> bool:
        """Whether its process holds the group's scheduler."""
        return self.stage == self.attention_rank == 0


@dataclass(frozen=True)
class Topology:
    """Ranks are numbered by replica, then by stage, then within the stage. Each node takes the next equal share."""

    replicas: int
    stages: int
    tp_size: int
    attention_groups: int  # In each replica.
    nodes: int

    @classmethod
    def of(cls, config: Config) -> "Topology":
        """Raises ConfigError for flags that cannot go together."""
        replicas, groups = config.dp_size, config.attn_dp_size
        if config.enable_dp_attention and groups in (1, replicas):
            replicas, groups = 1, replicas
        topology = cls(replicas, config.pp_size, config.tp_size, groups, config.nnodes)
        _check_groups(config, topology)
        given_partition(config)
        _check_nodes(config, topology)
        return topology

    @property
    def ranks(self) -> int:
        return self.replicas * self.stages * self.tp_size

    @property
    def dp_ranks(self) -> int:
        """The schedulers."""
        return self.replicas * self.attention_groups

    @property
    def attention_tp_size(self) -> int:
        return self.tp_size // self.attention_groups

    @property
    def rank_infos(self) -> list[RankInfo]:
        return [self.rank_info(rank) for rank in range(self.ranks)]

    def rank_info(self, rank: int) -> RankInfo:
        node, local = divmod(rank, self.ranks // self.nodes)
        replica, within = divmod(rank, self.stages * self.tp_size)
        stage, tp_rank = divmod(within, self.tp_size)
        group, attention_rank = divmod(tp_rank, self.attention_tp_size)
        return RankInfo(
            rank, node, local, replica, stage, tp_rank, replica * self.attention_groups + group, attention_rank
        )

    def group(self, dp_rank: int) -> list[RankInfo]:
        """The one with the scheduler first."""
        return [rank_info for rank_info in self.rank_infos if rank_info.dp_rank == dp_rank]

    def describe(self, rank: int) -> str:
        """For the start of a sentence."""
        if self.ranks == 1:
            return "The scheduler process"
        return f"Rank {rank} on node {self.rank_info(rank).node}" if self.nodes > 1 else f"Rank {rank}"


def balance_method(config: Config) -> str:
    if config.load_balance_method != "auto":
        return config.load_balance_method
    if config.disaggregation_mode == "prefill":
        return "follow_bootstrap_room"
    return "cache_aware" if config.uses_radix_cache else "total_tokens"


def given_partition(config: Config) -> list[int] | None:
    if config.pp_layer_partition is None:
        return None
    parts = [part.strip() for part in config.pp_layer_partition.split(",")]
    if len(parts) != config.pp_size or not all(part.isdecimal() and len(part) < 6 and int(part) for part in parts):
        raise ConfigError(
            f"--pp-layer-partition {config.pp_layer_partition[:100]!r} does not suit --pp-size {config.pp_size}. "
            "Give each stage's number of layers, at least 1, with commas between them."
        )
    return list(map(int, parts))


def meeting_address(config: Config) -> tuple[str, int]:
    host, _, port = (config.dist_init_addr or "").removeprefix("tcp://").rpartition(":")
    if not (host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16):
        raise ConfigError(
            f"--nnodes {config.nnodes} needs --dist-init-addr HOST:PORT, an address of node 0 that all nodes can reach."
        )
    return host.strip("[]"), int(port)


def _check_groups(config: Config, topology: Topology) -> None:
    groups = topology.attention_groups
    flag = (
        f"--enable-dp-attention with --dp-size {groups}" if config.enable_dp_attention else f"--attn-dp-size {groups}"
    )
    if groups > 1 and topology.replicas > 1:
        raise ConfigError(f"--attn-dp-size {groups} cannot go with --dp-size {config.dp_size}. Give one of them.")
    if config.enable_dp_attention and groups == 1:
        raise ConfigError("--enable-dp-attention needs --dp-size 2 or more, the number of attention groups.")
    if config.tp_size % groups:
        raise ConfigError(f"{flag} cannot split --tp-size {config.tp_size}. Make --tp-size a multiple of {groups}.")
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
    elif config.dist_init_addr is not None:
        raise ConfigError("--dist-init-addr is where several nodes meet. Give --nnodes too, or drop it.")

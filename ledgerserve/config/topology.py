"""Which rank does what, on which node. `Config.topology` is the one that the flags ask for."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")

LOOPBACK = "127.0.0.1"


def numbers_in(text: str | None) -> tuple[int, ...]:
    """Of a flag that has a number for each rank or stage."""
    return tuple(map(int, text.split(","))) if text else ()


class Gather(Protocol):
    def __call__(self, value: T, kind: type[T], /, *, once: bool = False) -> list[T]:
        """The value of every rank of the server, by rank. Only at start, and all ranks call it in the same order.

        A replica that restarts gets what the others gave at their last start. For a reading that is taken `once`, such
        as of the memory that is free before anyone has loaded, it gets its own first value too.
        """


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


@dataclass(frozen=True, kw_only=True)
class Topology:
    """Ranks are numbered by replica, then by stage, then within the stage. Each node takes the next equal share."""

    replicas: int = 1
    stages: int = 1
    tp_size: int = 1
    attention_groups: int = 1  # In each replica.
    expert_groups: int = 1  # In each stage. One holds a share of the experts, and its ranks a part of each of those.
    nodes: int = 1
    stage_layers: tuple[int, ...] = ()  # If they are given, and not to be planned.
    shards: int = 0  # If they are given. Otherwise there is one for each TP rank, or as many as suit --rank-tp-ratio.
    flips: bool = False  # Whether the TP ranks are at times the stages of a pipeline.

    @property
    def ranks(self) -> int:
        return self.replicas * self.replica_size

    @property
    def replica_size(self) -> int:
        return self.stages * self.tp_size

    @property
    def pipeline_length(self) -> int:
        """Whenever it runs as one."""
        return self.tp_size if self.flips else self.stages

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
        replica, within = divmod(rank, self.replica_size)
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

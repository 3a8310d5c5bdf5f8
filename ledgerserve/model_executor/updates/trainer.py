"""Does a rank's part of the jobs that bring tensors from a trainer."""

import os

import torch

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import RankInfo
from ledgerserve.model_executor.updates.group import AGAIN, TrainerGroup
from ledgerserve.model_executor.updates.keeper import WeightKeeper
from ledgerserve.model_executor.updates.names import NamedTensors, tensor_of
from ledgerserve.model_executor.updates.receiver import Join
from ledgerserve.protocol import updates
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.updates import Rendezvous, TrainerJob

_DISCARD_PATIENCE_S = 3.0  # Whoever sent a bad request may never broadcast, and should hear of it soon.
# As it was before the rank chose the interface for its own groups, which need not reach the trainer.
_ENVIRONMENT = dict(os.environ)


class TrainerLink:
    """Refusals are ConfigErrors."""

    def __init__(self, config: Config, rank_info: RankInfo, keeper: WeightKeeper) -> None:
        self._config, self._rank_info, self._keeper = config, rank_info, keeper
        self._groups: dict[str, TrainerGroup | None] = {}  # None for that of another stage.
        self._discarding = False
        self._refusal: ConfigError | None = None

    def is_busy(self, job: TrainerJob) -> bool:
        group = self._groups.get(job.group) if isinstance(job, updates.AwaitTrainer) else None
        return group is not None and group.busy

    def do(self, job: TrainerJob) -> None:
        match job:
            case updates.JoinGroup():
                self._join(job.group)
            case updates.LeaveGroup():
                self._leave(job.group)
            case updates.CheckTensors():
                if job.group is not None:
                    self._open_group(job.group)
                self._keeper.check_tensors(job.tensors)
            case updates.ReceiveTensors():
                if group := self._open_group(job.group):
                    self._discarding, patience_s = job.discard, self._config.dist_timeout
                    patience_s = min(patience_s, _DISCARD_PATIENCE_S) if job.discard else patience_s
                    group.expect(job.tensors, flattened=job.flattened, patience_s=patience_s)
            case updates.AwaitTrainer():
                if group := self._group(job.group):
                    group.advance(self._take, job.wait_s)
                refusal, self._refusal = self._refusal, None
                if refusal:
                    raise refusal
            case updates.WriteTensors():
                data = (torch.frombuffer(bytearray(one or b"\0"), dtype=torch.uint8)[: len(one)] for one in job.data)
                specs = zip(job.tensors, data, strict=True)
                self._keeper.take([(spec.name, tensor_of(spec, one)) for spec, one in specs])

    def free_buffers(self) -> None:
        for group in filter(None, self._groups.values()):
            group.free_buffers()

    def _join(self, group: Rendezvous) -> None:
        self._leave(group.name)
        config, own = self._config, self._rank_info
        self._groups[group.name] = None
        if group.stage in (None, own.stage):
            number = own.rank if group.stage is None else own.replica * config.topology.tp_size + own.tp_rank
            join = Join(group, group.rank_offset + number, config.gpu_of(own), config.dist_timeout)
            self._groups[group.name] = TrainerGroup(join, _ENVIRONMENT)

    def _leave(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def _group(self, name: str) -> TrainerGroup | None:
        if name not in self._groups:
            raise ConfigError(f"{self._config.topology.describe(self._rank_info.rank)} is not in {name!r}. {AGAIN}")
        return self._groups[name]

    def _open_group(self, name: str) -> TrainerGroup | None:
        if (group := self._group(name)) and not group.is_open:
            raise ConfigError(f"The group {name!r} has ended: its trainer has gone, or a broadcast failed. {AGAIN}")
        return group

    def _take(self, tensors: NamedTensors) -> None:
        """After a refusal the rest is still received, so that the group stays in step."""
        try:
            if not self._discarding:
                self._keeper.take(tensors)
        except ConfigError as error:
            self._discarding, self._refusal = True, error

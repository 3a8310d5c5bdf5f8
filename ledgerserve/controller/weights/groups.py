"""The trainers' process groups that a model's ranks are in. The ranks wait for a trainer only in short turns."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from ledgerserve.config.hosts import plain_host, trainer_hosts
from ledgerserve.controller.model_memory import ModelMemory
from ledgerserve.protocol.control import Broadcasts
from ledgerserve.protocol.errors import RequestError
from ledgerserve.protocol.maintenance import Job, Outcome
from ledgerserve.protocol.updates import AwaitTrainer, CheckTensors, JoinGroup, LeaveGroup, ReceiveTensors, Rendezvous

MAX_GROUPS = 64
_TURN_S, _POLL_S = 0.5, 0.02


class TrainerGroups:
    """Refusals are RequestErrors."""

    def __init__(self, memory: ModelMemory, run: Callable[[Job], Awaitable[Outcome]]) -> None:
        self._config, self._client, self._run = memory.config, memory.client, run
        self._allowed = trainer_hosts(memory.config.weight_update_allowed_hosts)
        self._joined: set[str] = set()
        self._joining: set[str] = set()

    async def join(self, group: Rendezvous) -> None:
        """The model serves meanwhile. If the caller goes, it gives up."""
        self._check(group)
        name = group.name
        if name in self._joining or (name in self._joined and not await self.fault_of(name)):
            raise RequestError(f"There is a group {name!r} already. Destroy it first, or choose another `group_name`.")
        if len((self._joined | self._joining) - {name}) >= MAX_GROUPS:
            raise RequestError(f"The server is in {MAX_GROUPS} groups, which is the limit. Destroy some.")
        self._joined.discard(name)
        self._joining.add(name)
        try:
            job = JoinGroup(replace(group, host=plain_host(group.host)))
            if refusal := (await self._run(job)).refusal or await self._finish(name, paused=False):
                raise RequestError(refusal)
            self._joined.add(name)
        finally:
            self._joining.remove(name)
            if name not in self._joined:
                await asyncio.shield(self._run(LeaveGroup(name)))

    async def leave(self, name: str) -> None:
        """It also ends a wait for that group's trainer."""
        if name not in self._joining:
            self.check_known(name)
        self._joined.discard(name)
        await self._run(LeaveGroup(name))

    def check_known(self, name: str) -> None:
        if name not in self._joined:
            raise RequestError(f"There is no group {name!r}. Call /init_weights_update_group first.")

    async def fault_of(self, name: str) -> str | None:
        """Why a group that we have not left is of no use any more, if so."""
        return (await self._run(CheckTensors([], name))).refusal if name in self._joined else None

    async def receive(self, source: Broadcasts) -> None:
        """Only while no step can run."""
        job = ReceiveTensors(source.group, source.tensors, source.flattened, discard=False)
        refusal = (await self._run(job)).refusal
        if refusal := await self._finish(source.group, paused=True) or refusal:
            raise RequestError(refusal)

    async def discard(self, source: Broadcasts) -> str | None:
        """The trainer broadcasts before it hears of a refusal, and would hang. Gives why the group has ended, if so."""
        if (await self._run(ReceiveTensors(source.group, source.tensors, source.flattened, discard=True))).refusal:
            await self.leave(source.group)
        elif await self._finish(source.group, paused=False):
            return "No such broadcasts came, so the group has ended. Call /init_weights_update_group again."
        return None

    async def _finish(self, name: str, *, paused: bool) -> str | None:
        """Gives the first refusal."""
        refusal = None
        while True:
            outcome = await self._run(AwaitTrainer(name, _TURN_S * paused))
            refusal = refusal or outcome.refusal
            if not outcome.tally.busy:
                return refusal
            if not paused:
                await asyncio.sleep(_POLL_S)

    def _check(self, group: Rendezvous) -> None:
        topology = self._config.topology
        if group.host not in self._allowed:
            raise RequestError(
                f"`master_address` is {group.host!r}, which is not loopback. Start the server with it in "
                "--weight-update-allowed-hosts."
            )
        if group.backend == "nccl" and self._client.worker.device != "cuda":
            raise RequestError('This server runs on CPUs, and NCCL needs GPUs. Use the `backend` "gloo".')
        if (group.stage or 0) >= topology.stages:
            raise RequestError(f"`pp_rank` must be below {topology.stages}, this server's pipeline stages.")
        ranks = topology.ranks if group.stage is None else topology.ranks // topology.stages
        if group.rank_offset + ranks > group.world_size:
            raise RequestError(
                f"This server joins with {ranks} ranks from `rank_offset` on, so `world_size` must be at least "
                f"{group.rank_offset + ranks}."
            )
        if lost := next(iter(self._client.lost.values()), None):
            raise RequestError(f"Not all ranks could join. {lost}")

"""The front end's part in disaggregation: which KV transfer each sequence belongs to."""

import asyncio
import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from ledgerserve.config.hosts import AllowedHosts, plain_host
from ledgerserve.config.settings import Config
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.stream import Stream
from ledgerserve.kv_transfer.disaggregation.bootstrap import decline, own_host
from ledgerserve.kv_transfer.records import CopyError
from ledgerserve.protocol.copies import KvTransfer
from ledgerserve.protocol.errors import RequestError

logger = logging.getLogger(__name__)

T = TypeVar("T")

NO_TRANSFER = "2.2.2.2"  # SGLang's marker for a request that one side serves alone. It is never contacted.
MAX_DECLINING = 64


class Disaggregation:
    def __init__(self, config: Config) -> None:
        self._config, self._dp_ranks = config, config.topology.dp_ranks
        self._prefills = config.disaggregation_mode == "prefill"
        self._allowed = AllowedHosts(config.disaggregation_allowed_hosts)
        self._declining: set[asyncio.Task[None]] = set()

    def pair(self, requests: Sequence[Generation]) -> list[Generation]:
        """The prompts of one request, each with a KV transfer for each choice."""
        given, counts = requests[0].bootstrap, [request.n for request in requests]
        if given.room is None:
            raise RequestError(
                f"This is a {self._config.disaggregation_mode} server, and the request has no `bootstrap_room`. "
                "Send it to the router.",
                "bootstrap_room",
            )
        rooms = _spread(given.room, counts, "bootstrap_room")
        if not isinstance(given.room, list):
            rooms = [given.room + at for at in range(len(rooms))]
        elif len(given.room) < len(rooms):
            rooms = [room + choice for room, count in zip(given.room, counts, strict=True) for choice in range(count)]
        hosts, ports = _spread(given.host, counts, "bootstrap_host"), _spread(given.port, counts, "bootstrap_port")
        if set(hosts) == {NO_TRANSFER}:
            return [self._shorten(request) for request in requests]
        if len(set(rooms)) < len(rooms):
            raise RequestError("`bootstrap_room` gives two sequences the same room.", "bootstrap_room")
        kv_transfers = iter([self._kv_transfer(*each, requests[0]) for each in zip(rooms, hosts, ports, strict=True)])
        # Decode scores the prompt, if asked to. A router adds prefill's scores only to some kinds of reply.
        if self._prefills:
            requests = [replace(self._shorten(r), score_from=None, dp_rank=given.prefill_rank) for r in requests]
        return [replace(request, kv_transfers=tuple(itertools.islice(kv_transfers, request.n))) for request in requests]

    def decline(self, kv_transfers: Iterable[KvTransfer], why: str) -> None:
        """Tells the other halves at once, which would else wait for the whole of --disaggregation-timeout."""
        message = f"The {self._config.disaggregation_mode} server ended the request. {why}".strip()
        if (kv_transfers := list(kv_transfers)) and len(self._declining) < MAX_DECLINING:
            self._declining.add(task := asyncio.create_task(self._decline(kv_transfers, message)))
            task.add_done_callback(self._declining.discard)

    def decline_unstarted(self, stream: Stream) -> None:
        """Of a request that has ended. Decode may never have asked for these, or failed before it could."""
        if self._prefills:
            return
        kv_transfers = [kv_transfer for prompt in stream.prompts for kv_transfer in prompt.request.kv_transfers]
        unstarted = [
            (h, choice.finish) for h, choice in zip(kv_transfers, stream.choices, strict=False) if not choice.started
        ]
        why = next((finish.message for _, finish in unstarted if finish and finish.message), "")
        self.decline((kv_transfer for kv_transfer, _ in unstarted), why)

    async def _decline(self, kv_transfers: list[KvTransfer], message: str) -> None:
        try:
            for kv_transfer in kv_transfers:
                await decline(kv_transfer, self._allowed, message, self._config.cluster_secret)
        except CopyError as error:
            logger.debug("The prefill side could not be told: %s", error)

    def _shorten(self, request: Generation) -> Generation:
        if not self._prefills:
            return request
        return replace(request, max_tokens=int(request.max_tokens != 0), min_tokens=None)

    def _kv_transfer(self, room: int, host: str | None, port: int | None, request: Generation) -> KvTransfer:
        config, rank = self._config, request.bootstrap.prefill_rank
        if self._prefills:
            rank = room % self._dp_ranks if rank is None else rank
            if rank >= self._dp_ranks:
                param = "disagg_prefill_dp_rank"
                raise RequestError(f"`{param}` is {rank}, but this server has {self._dp_ranks} DP ranks.", param)
            if request.dp_rank not in (None, rank):
                param = request.name("dp_rank")
                raise RequestError(
                    f"`{param}` is {request.dp_rank}, but decode will look for this request on rank {rank}. "
                    "Give both servers `disagg_prefill_dp_rank` instead.",
                    param,
                )
            return KvTransfer(
                room=room, host=own_host(config), port=config.disaggregation_bootstrap_port, prefill_rank=rank
            )
        if (name := plain_host(host or "")) in (None, NO_TRANSFER):
            raise RequestError("`bootstrap_host` must be the prefill server's name or address.", "bootstrap_host")
        if name not in self._allowed:
            raise RequestError(
                f"`bootstrap_host` is {name}, which this server's --disaggregation-allowed-hosts does not list.",
                "bootstrap_host",
            )
        return KvTransfer(room=room, host=name, port=port or config.disaggregation_bootstrap_port, prefill_rank=rank)


def _spread(given: T | list[T], counts: list[int], param: str) -> list[T]:
    """A value for each sequence, from one for all, for each prompt, or for each sequence."""
    if not isinstance(given, list):
        return [given] * sum(counts)
    if len(given) == sum(counts):
        return given
    if len(given) == len(counts):
        return [value for value, count in zip(given, counts, strict=True) for _ in range(count)]
    raise RequestError(
        f"`{param}` holds {len(given)} values for {len(counts)} prompts and {sum(counts)} choices.", param
    )

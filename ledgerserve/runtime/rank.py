"""Wires one rank: its worker, its group and, if it leads that, the scheduler and the publisher of its KV events."""

import gc
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.distributed.context import ParallelContext
from ledgerserve.model_executor.distributed.group_executor import GroupExecutor
from ledgerserve.model_executor.distributed.start import LoadedRank, start_rank
from ledgerserve.model_executor.flip.flipper import Flipper
from ledgerserve.model_executor.maintainer import WorkerMaintainer
from ledgerserve.model_executor.model_source import Folders
from ledgerserve.model_executor.profiler import Profiler
from ledgerserve.model_executor.sampling.grammar_unblocker import GrammarUnblocker
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.groups import PoolSizes
from ledgerserve.protocol.messages import BlockReason, Loading, Ready, Unblocker
from ledgerserve.protocol.step import Executor
from ledgerserve.runtime.launch import Launch
from ledgerserve.runtime.mailbox import ChannelMailbox
from ledgerserve.scheduler.loop import StepLoop
from ledgerserve.scheduler.pacing import measure_step_cost
from ledgerserve.scheduler.phase.costs import FlipCost
from ledgerserve.scheduler.phase.start import settle_in_tp
from ledgerserve.scheduler.phase.state import Phase
from ledgerserve.scheduler.scheduler import Scheduler
from ledgerserve.scheduler.split import Split
from ledgerserve.transport.channel import RankEnd
from ledgerserve.transport.event_publisher import Publisher


def run_rank(launch: Launch, number: int, channel: RankEnd) -> NoReturn:
    config, rank_info = launch.config, launch.config.topology.rank_info(number)
    # Before the model loads, so that a busy port costs no wait, and subscribers have time to connect.
    publisher = Publisher(config.kv_events, rank_info.dp_rank) if config.kv_events and rank_info.leads else None
    rank = _load(launch, number, channel)
    config, folder = replace(config, chunked_prefill_size=rank.info.chunked_prefill_size), Path(launch.model_folder)
    mailbox, group_worker, tiers = ChannelMailbox(channel, publisher), rank.group_worker, None
    unblockers: dict[BlockReason, Unblocker] = {"grammar": GrammarUnblocker(rank.worker.grammars, mailbox.post)}
    if config.uses_copies:
        from ledgerserve.runtime.tiers import RankTiers  # Its imports would slow every other start.

        models = launch.models, launch.earlier_models
        tiers = RankTiers(config, rank, folder, rank_info, launch.host, channel.gather, mailbox.post, *models)
        unblockers |= tiers.unblockers
        rank.info.warnings += tiers.warnings
    own = WorkerMaintainer(config, rank.spec, folder, rank.worker, rank.info.pools, tiers, number)
    flips = group_worker and config.topology.flips
    maintainer = Profiler(rank.worker, number, Flipper(group_worker.shard, own) if group_worker and flips else own)
    gc.freeze()  # A full collection would otherwise walk all of torch's objects in the middle of a step.
    if group_worker:
        group_worker.copier, group_worker.maintainer = tiers, maintainer
        if not rank_info.leads:
            group_worker.follow()

    group = GroupExecutor(group_worker, config.dist_timeout, mailbox.post, channel.wake) if group_worker else None
    executor = group or rank.worker
    cost, policy = FlipCost(rank.info.weight_bytes, rank.info.unit_bytes(config.page_size)), None
    if group and flips:
        policy = settle_in_tp(config, group, group, time.monotonic, cost, *_probe_sizes(config, rank))
    scheduler = _scheduler(config, rank, executor, rank_info.dp_rank, tiers.host if tiers else None)
    depth, copier = rank.info.steps_in_flight, group or tiers
    loop = StepLoop(
        scheduler,
        executor,
        mailbox,
        time.monotonic,
        depth,
        copier=copier,
        maintainer=group or maintainer,
        unblockers=unblockers,
        split=Split.of(config, scheduler, rank.info.exchange),
        phase=Phase(scheduler, group, config.topology.tp_size, cost, policy) if group and flips else None,
    )
    report = scheduler.report()
    if publisher:
        publisher.publish(report.kv_events)
    channel.send(Ready(rank.info, report))
    while True:
        loop.turn()
        if group:
            group.tend(idle=loop.idle)


def _load(launch: Launch, number: int, channel: RankEnd) -> LoadedRank:
    draft = Path(launch.draft_folder) if launch.draft_folder else None
    folders = Folders(Path(launch.model_folder), Path(launch.tokenizer_folder), draft)

    def progress(done_bytes: int, total_bytes: int) -> None:
        channel.send(Loading(done_bytes, total_bytes))

    def load(config: Config, spec: ModelSpec, parallel: ParallelContext) -> Worker:
        return Worker(config, spec, folders.model, folders.tokenizer, progress, parallel=parallel, draft_folder=draft)

    return start_rank(
        launch.config, launch.config.topology, launch.spec, folders, number, launch.host, channel.gather, load
    )


def _probe_sizes(config: Config, rank: LoadedRank) -> tuple[int, int]:
    """The longest sequence, and a chunk."""
    context = rank.spec.context_length
    return min(context, rank.info.kv_pages * config.page_size), config.chunk_tokens(context)


def _scheduler(config: Config, rank: LoadedRank, executor: Executor, dp_rank: int, host: PoolSizes | None) -> Scheduler:
    info, context, cost = rank.info, rank.spec.context_length, None
    if config.target_itl_ms is not None:
        max_tokens, chunk_tokens = _probe_sizes(config, rank)
        cost = measure_step_cost(executor, max_tokens=max_tokens, chunk_tokens=chunk_tokens, page_size=config.page_size)
    return Scheduler(
        config,
        info.pools,
        context,
        cost,
        host=host,
        window=info.window,
        tower=info.tower,
        dp_rank=dp_rank,
        stages=config.topology.stages,
    )

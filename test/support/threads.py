"""A server's ranks as threads of the test's own process, with real process groups."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from unittest import mock

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.topology import LOOPBACK
from ledgerserve.model_executor.distributed.group_executor import GroupExecutor
from ledgerserve.model_executor.distributed.messages import PassWanted
from ledgerserve.model_executor.distributed.start import start_rank
from ledgerserve.model_executor.model_source import Folders
from ledgerserve.model_executor.worker import Worker


def start_ranks(threads, config, topology, folder):
    barrier, offers, spec = Barrier(topology.ranks, timeout=60), {}, read_model_spec(folder, config)
    draft = config.speculative_draft_model_path and Path(config.speculative_draft_model_path)

    def load(config, spec, parallel):
        return Worker(config, spec, folder, folder, lambda done, total: None, parallel=parallel, draft_folder=draft)

    def start_one(rank):
        def gather(value, kind, once=False):
            offers[rank] = value
            barrier.wait()
            values = [offers[other] for other in range(topology.ranks)]
            barrier.wait()
            return values

        return start_rank(config, topology, spec, Folders(folder, folder, draft), rank, LOOPBACK, gather, load)

    with mock.patch.dict(os.environ):  # The ranks name their network interface there.
        return list(threads.map(start_one, range(topology.ranks)))


@contextlib.contextmanager
def group_of_threads(config, folder):
    """Gives the ranks, and the executor of all."""
    with ThreadPoolExecutor(config.topology.ranks) as threads:
        first, *others = ranks = start_ranks(threads, config, config.topology, folder)
        following = [threads.submit(rank.group_worker.follow) for rank in others]
        try:
            yield ranks, GroupExecutor(first.group_worker, config.dist_timeout, None, None)
        finally:
            first.group_worker.mesh.send(range(1, len(ranks)), PassWanted(0))
            assert all("cannot obey a PassWanted" in str(one.exception()) for one in following), following
        list(threads.map(lambda rank: rank.group_worker.shard.close(), ranks))

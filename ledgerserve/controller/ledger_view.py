"""A scheduler's report as people and /ledger see it."""

from typing import Any

import msgspec

from ledgerserve.protocol.messages import LedgerStats, PoolStats, Report, WaitReason, WorkerInfo

_SENTENCES: dict[WaitReason, str] = {
    "slots": "slots: --max-running-requests are running",
    "adapter": "adapter: the next request needs a slot, and all {0} of --max-loras-per-batch are held",
    "prefix": "prefix: a running request is computing the next request's prefix",
    "kv": "kv: the next request needs {0} tokens, {1} are available",
    "kv_release": "kv: running requests need the pages that are coming free",
    "window": "window: the next request needs {0} tokens, {1} are available",
    "state": "state: the next request needs a slot, and all {2} are held",
    "compute": "compute: {0} prompt tokens are ahead of the next request",
    "maintenance": "maintenance: the pools or the weights are about to change",
    "pause": "pause: generation is paused",
    "grammar": "grammar: the next request's grammar is being compiled",
    "peer": "decode: it has not yet asked for these prompts",
}


def describe_wait(stats: LedgerStats) -> str | None:
    return _SENTENCES[stats.wait.reason].format(*stats.wait.numbers) if stats.wait else None


def real_pools(stats: LedgerStats, worker: WorkerInfo) -> dict[str, PoolStats]:
    """A model without attention has pages only as the tree's unit of length."""
    return {name: pool for name, pool in stats.pools.items() if worker.has_kv or name.endswith(("state", "adapter"))}


def ledger_row(report: Report, worker: WorkerInfo) -> dict[str, Any]:
    """One rank of `GET /ledger`."""
    stats = report.stats
    row = msgspec.structs.asdict(stats) | {"pools": real_pools(stats, worker), "waiting_for": describe_wait(stats)}
    del row["wait"]
    return row | ({"phase": msgspec.structs.asdict(report.phase)} if report.phase else {})

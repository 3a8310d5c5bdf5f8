"""The kinds of cache that a model may have beside its full pages."""

from ledgerserve.config.settings import Config
from ledgerserve.mem_cache.group import Group
from ledgerserve.mem_cache.state import StateGroup
from ledgerserve.mem_cache.window import WindowGroup
from ledgerserve.protocol.groups import STATE, WINDOW, PoolSizes, Window


def make_groups(config: Config, sizes: PoolSizes, window: Window | None, prefill_lead: int) -> dict[int, Group]:
    """`prefill_lead` is how many tokens of one prompt the steps in flight may hold."""
    groups: dict[int, Group] = {}
    if window:
        groups[WINDOW] = WindowGroup(sizes.window_pages, config.page_size, window, config.decode_lead, prefill_lead)
    if sizes.states:
        groups[STATE] = StateGroup(sizes.states, config.page_size, keeps_snapshots=config.keeps_snapshots)
    return groups

"""Where later requests are likely to resume a prompt. A cache group that keeps only some positions keeps these."""

from collections.abc import Iterable

from ledgerserve.mem_cache.node import shared_pages
from ledgerserve.scheduler.request import Request, Run


def marks(request: Request, matched_pages: int, prefilling: Iterable[Run], page_size: int) -> list[int]:
    """The depths where the prompt leaves those before it, and of the last boundary before its end, for a repeat."""
    tokens = request.tokens
    last, branch = (len(tokens) - 1) // page_size, matched_pages
    for run in prefilling:
        if most := min(run.request.inputs.alike_until(request.inputs) // page_size, last):
            branch = max(branch, shared_pages(tokens, run.request.tokens, 0, most, page_size))
    return sorted({branch, (request.prompt_len - 1) // page_size, last})

"""What the scheduler and its workers say to each other.

A worker keeps a fixed slot for each admitted sequence, with its tokens and its page table. It appends what it samples
to the slot itself, so a plan carries only positions and can be made before the step before it has finished.
"""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from ledgerserve.protocol.adapters import AdapterRef
from ledgerserve.protocol.errors import Failure
from ledgerserve.protocol.groups import FULL
from ledgerserve.protocol.inputs import Image, Inputs
from ledgerserve.protocol.packing import Packed
from ledgerserve.protocol.sampling import ExpertChoices, Logprobs, Pool, Sampling


class NewSequence(msgspec.Struct, gc=False):
    """Puts a sequence into an empty slot.

    If its adapter slot holds another digest or none, the worker first loads its adapter there. No other sequence is
    using that slot then. If the load fails, so does the sequence's row in this step, and the slot is left empty.
    """

    slot: int
    tokens: Sequence[int]  # The prompt, then any output from before a retraction.
    prompt_len: int
    sampling: Sampling
    score_from: int  # Prompt tokens from this position (at least 1) on get logprobs; `prompt_len` or more for none.
    state: int | None = None  # Where its recurrent state lives. A row that starts at position 0 starts from zeros.
    salt: str = ""
    pool: Pool | None = None
    images: tuple[Image, ...] = ()
    adapter: AdapterRef | None = None
    adapter_slot: int | None = None  # From 0 to --max-loras-per-batch - 1. The base model needs none.
    packed: Packed | None = None  # Only on its way to another process.

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.tokens, self.salt, self.images, self.adapter)


class PageRun(msgspec.Struct, array_like=True, gc=False):
    """Overwrites a slot's page table from `index` on. Page ids run from 0 to the pool's size - 1."""

    slot: int
    index: int
    pages: list[int]
    group: int = FULL


class StateCopy(msgspec.Struct, array_like=True, gc=False):
    source: int
    target: int


class Draft(msgspec.Struct, array_like=True, gc=False):
    """A drafter's part in one row.

    A standalone draft model first computes its own KV for `count` known tokens from `start`. Other drafters have no
    cursor of their own, and get 0 for both. Then up to `depth` proposals extend the row, whose pages cover them.
    """

    row: int
    start: int
    count: int
    depth: int


class TowerShape(msgspec.Struct, frozen=True):
    """What a scheduler knows of the vision tower."""

    capacity: int  # The tokens of all the results that a worker may keep. No image has more.
    stages: tuple[tuple[int, int], ...]  # Each one's relative cost for a token of the image, and for a pair of them.
    whole: bool = False  # The tokens of an image see each other, so no row may end inside one.

    def work(self, stage: int, tokens: int) -> int:
        each, pair = self.stages[stage]
        return tokens * (each + tokens * pair)


class Encode(msgspec.Struct, array_like=True, gc=False):
    """Takes an image through some of the tower's stages. After the last, rows of later steps may read the result."""

    image: Image  # With its pixels if `first` is 0. Otherwise it is the image of the `Encode` before.
    first: int
    end: int


class StepPlan(msgspec.Struct, gc=False):
    """One mixed batch. Row i computes positions `starts[i]` to `starts[i] + counts[i] - 1` of `slots[i]`.

    It may have no rows.
    """

    new_sequences: list[NewSequence]  # Applied first,
    page_runs: list[PageRun]  # then these, in order. Either may be about a slot that has no row in this step.
    slots: list[int]
    starts: list[int]
    counts: list[int]
    samples: list[bool]  # Whether the row reaches the slot's last token and samples the next.
    restores: list[StateCopy] = []  # Before the forward pass, one after the other, even if the step then fails.
    snapshots: list[StateCopy] = []  # After it.
    # By row: only this many tokens advance the recurrent state. Elsewhere all of `counts` do, and proposals never.
    kept: dict[int, int] = {}
    drafts: list[Draft] = []
    dropped_images: list[bytes] = []  # By digest: what is kept of these is forgotten first. There may be nothing.
    encodes: list[Encode] = []  # After the rows.


def advances(plan: StepPlan) -> list[int]:
    """How far each row moves its cursor, apart from accepted proposals."""
    return [plan.kept.get(row, count) for row, count in enumerate(plan.counts)] if plan.kept else plan.counts


class Verdict(msgspec.Struct, array_like=True, gc=False):
    """What became of a row's proposals. Each accepted one lets the position after it be sampled."""

    proposed: int
    tokens: list[int]  # One for each accepted proposal. They follow the row's token in `StepResult.tokens`.
    logprobs: list[Logprobs]  # Of these tokens; empty unless the sequence wants them.


class StepResult(msgspec.Struct, gc=False):
    """The dictionaries are keyed by row."""

    tokens: list[int]  # One for each row. Meaningless where the row did not sample, or failed.
    seconds: float  # How long the device worked.
    logprobs: dict[int, Logprobs] = {}
    # For the prompt tokens at positions start + 1 to start + count, from `score_from` on.
    prompt_logprobs: dict[int, list[Logprobs]] = {}
    failures: dict[int, Failure] = {}  # These rows' pages hold nothing usable. A step that fails whole lists all.
    verdicts: dict[int, Verdict] = {}  # For each row with a depth that did not fail.
    draft_seconds: float = 0.0  # The drafter's part of `seconds`.
    pooled: dict[int, bytes] = {}  # For each row that ends a prompt with a `Pool`, and did not fail.
    encode_seconds: float = 0.0  # Beside `seconds`.
    encode_failure: Failure | None = None  # Of all the step's `encodes`.
    experts: dict[int, ExpertChoices] = {}  # For the sequences that want them. A first row has the cached ones too.

    def drawn(self, row: int) -> list[int]:
        """All of a row's new tokens."""
        return [self.tokens[row], *(self.verdicts[row].tokens if row in self.verdicts else ())]


class PendingStep(Protocol):
    def wait(self) -> StepResult: ...


class Executor(Protocol):
    """Runs steps in the order of their launch."""

    def launch(self, plan: StepPlan) -> PendingStep: ...

    def free_slots(self, slots: list[int]) -> None:
        """Forgets the sequences in these slots. No step in flight uses them."""

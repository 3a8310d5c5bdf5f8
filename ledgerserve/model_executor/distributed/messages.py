"""What a group's executor and its workers say to each other."""

import msgspec

from ledgerserve.protocol.copies import Copy, CopyDone
from ledgerserve.protocol.maintenance import Job, Outcome
from ledgerserve.protocol.step import StepPlan, StepResult


class RunStep(msgspec.Struct, tag=True):
    plan: StepPlan


class Collect(msgspec.Struct, tag=True):
    """Asks for the result of the oldest step. The stages of a pipeline give theirs unasked."""


class EmptyPass(msgspec.Struct, tag=True):
    """Under DP attention: another group has a step, and needs this one's part of the MLPs."""


class EndStep(msgspec.Struct, tag=True):
    """What a pipeline's last stage has sampled in the oldest step with rows, by row. For those with the drafter."""

    sampled: dict[int, list[int]]


class FreeSlots(msgspec.Struct, tag=True):
    slots: list[int]


class StartCopy(msgspec.Struct, tag=True):
    copy: Copy


class CancelCopy(msgspec.Struct, tag=True):
    id: int


class DoJob(msgspec.Struct, tag=True):
    job: Job


Order = RunStep | Collect | EmptyPass | EndStep | FreeSlots | StartCopy | CancelCopy | DoJob


class Stepped(msgspec.Struct, tag=True):
    rank: int
    result: StepResult


class JobDone(msgspec.Struct, tag=True):
    rank: int
    outcome: Outcome


class PassWanted(msgspec.Struct, tag=True):
    """Under DP attention, from one group's executor to the others. Passes are numbered from 1."""

    number: int


Message = Order | Stepped | JobDone | CopyDone | PassWanted

"""Each drafter on each back end: the output stays the same, and a model accepts its own proposals."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ledgerserve.model_executor.doctor.context import DENSE, HYBRID, DoctorContext, Finding, Setup, same_bits
from ledgerserve.model_executor.doctor.driver import Generated, GenerationJob, generate, judged_by, plans, record
from ledgerserve.model_executor.worker import Worker
from ledgerserve.protocol.messages import Acceptance
from ledgerserve.protocol.sampling import Sampling, pack_biases
from ledgerserve.protocol.step import Draft, StepPlan

DEPTH = 2
_HEAD = {
    "num_hidden_layers": 1,
    "draft_vocab_size": 400,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]},
}
# The second can say only two tokens, so its prompt always has something to propose, rightly or not.
_JOBS = [
    GenerationJob(
        list(range(20, 37)), 5, Sampling(logprobs=True, temperature=1.0, top_k=20, repetition_penalty=0.7, seed=1)
    ),
    GenerationJob(
        [7, 7, 8, 8, 7, 7, 8, 7, 8, 8, 8, 7, 7],
        8,
        Sampling(logprobs=True, temperature=1, logit_bias=pack_biases({7: 99, 8: 99})),
    ),
]


class Case(NamedTuple):
    name: str
    algorithm: str
    target: dict[str, Any]
    draft: dict[str, Any] | None = None


CASES = (
    Case("n-grams on a hybrid", "NGRAM", HYBRID),
    Case("its own draft", "STANDALONE", DENSE, DENSE),
    Case("an EAGLE3 head", "EAGLE3", DENSE | {"num_hidden_layers": 3}, DENSE | _HEAD),
    Case("a hybrid's own head", "NEXTN", HYBRID),
)


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in doctor.setups:
        for case in CASES:
            for finding in check_case(doctor, setup, case):
                yield finding._replace(subject=f"{setup.name}: {case.name}, {finding.subject}")


def check_case(doctor: DoctorContext, setup: Setup, case: Case) -> Iterator[Finding]:
    # The interpreter multiplies with numpy, where a row's bits depend on its place in the tile.
    if setup.config.attention_backend == "triton" and setup.config.device != "cpu":
        setup = setup.but(enable_deterministic_inference=True)
    worker = drafting_worker(doctor, setup, case)
    answers, acceptance = _speculate(worker, _JOBS, catches_up=case.algorithm == "STANDALONE")
    exact, wide = worker.info.deterministic, worker.info.dtype == "float32"
    if exact:
        yield same_bits("against no speculation", answers == generate(doctor.worker(setup, case.target), _JOBS))
    else:
        yield judged_by(doctor.worker(setup.reference, case.target), "against reference", _JOBS, answers)
    share = 0.0 if case.draft != case.target else 1.0 if exact or wide else 0.5
    text = f"{acceptance.accepted} of {acceptance.proposed} accepted"
    yield Finding("proposals", text, acceptance.proposed > 0 and acceptance.accepted >= share * acceptance.proposed)


def drafting_worker(doctor: DoctorContext, setup: Setup, case: Case) -> Worker:
    draft = str(doctor.folder(case.draft)) if case.draft else None
    setup = setup.but(speculative_algorithm=case.algorithm, speculative_draft_model_path=draft)
    return doctor.worker(setup.but(speculative_num_steps=DEPTH), case.target)


def _speculate(worker: Worker, jobs: list[GenerationJob], *, catches_up: bool) -> tuple[list[Generated], Acceptance]:
    """Plain steps, which overlap, until all prompts are done; then steps with drafts."""
    answers, acceptance, recurrent = [Generated() for _ in jobs], Acceptance(), worker.info.state_slots > 0
    launched = []
    for plan in plans(jobs, 16, states=recurrent):
        launched.append((plan, worker.launch(plan)))
        if all(plan.samples):
            break
    for plan, step in launched:
        record(answers, plan, step.wait())

    def known(slot: int) -> int:
        return len(jobs[slot].prompt) + len(answers[slot].tokens)

    computed, drafted = [known(slot) - 1 for slot in range(len(jobs))], [0] * len(jobs)
    while slots := [slot for slot, job in enumerate(jobs) if len(answers[slot].tokens) < job.new_tokens]:
        ends, starts = [known(slot) for slot in slots], [computed[slot] for slot in slots]
        plan = StepPlan([], [], slots, starts, [known(slot) - computed[slot] for slot in slots], [True] * len(slots))
        for row, slot in enumerate(slots):
            if depth := min(DEPTH, jobs[slot].new_tokens - len(answers[slot].tokens) - 1):
                plan.drafts.append(Draft(row, drafted[slot], known(slot) - drafted[slot] if catches_up else 0, depth))
        result = worker.launch(plan).wait()
        record(answers, plan, result)
        for slot, end in zip(slots, ends, strict=True):
            computed[slot], drafted[slot] = end if recurrent else known(slot) - 1, end if catches_up else 0
        for verdict in result.verdicts.values():
            acceptance = acceptance.plus(verdict.proposed, len(verdict.tokens))
    return answers, acceptance

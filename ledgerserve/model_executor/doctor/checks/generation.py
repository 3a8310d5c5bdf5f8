"""A short generation on each back end. On cuda, also graphs against eager, and overlap against none."""

from collections.abc import Iterator
from typing import Any

from ledgerserve.model_executor.doctor.context import DENSE, HYBRID, DoctorContext, Finding, Setup
from ledgerserve.model_executor.doctor.driver import disagreement, generate, mixed_jobs


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in doctor.setups:
        for name, model in (("dense", DENSE), ("hybrid", HYBRID)):
            for finding in check_model(doctor, setup, model):
                yield finding._replace(subject=f"{setup.name}: {name}, {finding.subject}")


def check_model(doctor: DoctorContext, setup: Setup, model: dict[str, Any]) -> Iterator[Finding]:
    jobs, worker = mixed_jobs(), doctor.worker(setup, model)
    answers = generate(worker, jobs)

    def judged_by(judge: Setup, subject: str) -> Finding:
        distance = disagreement(doctor.worker(judge, model), jobs, answers)
        limit = 1e-4 if worker.info.dtype == "float32" else 0.05
        return Finding(subject, f"logprobs differ by {distance:.1e} on average; {limit:g} is allowed", distance < limit)

    yield judged_by(setup.reference, "against reference")
    if setup.config.kernel_backend != "cuda":
        return
    # Padding changes the order of cuBLAS's and FlashInfer's sums, so here the bits may differ.
    yield judged_by(setup.but(disable_cuda_graph=True), "graphs against eager")
    yield _same_bits("overlap against none", generate(worker, jobs, depth=2) == answers)
    # The interpreter multiplies with numpy, where a row's bits depend on its place in the tile.
    if setup.config.attention_backend == "triton" and setup.config.device != "cpu":
        yield check_determinism(doctor, setup, model)


def check_determinism(doctor: DoctorContext, setup: Setup, model: dict[str, Any]) -> Finding:
    jobs, exact = mixed_jobs(), setup.but(enable_deterministic_inference=True)
    crowded = generate(doctor.worker(exact, model), jobs, depth=2)
    eager = doctor.worker(exact.but(disable_cuda_graph=True), model)
    reordered = generate(eager, jobs[::-1], chunk=512)[::-1]
    return _same_bits("deterministic, in graphs against eager with other batches", crowded == reordered)


def _same_bits(subject: str, same: bool) -> Finding:
    return Finding(subject, "the same bits" if same else "tokens or logprobs differ", same)

"""A short generation on each back end. On cuda, also graphs against eager, and overlap against none."""

from collections.abc import Iterator
from typing import Any

from ledgerserve.model_executor.doctor.context import DoctorContext, Finding, Setup, given_up, same_bits
from ledgerserve.model_executor.doctor.driver import generate, judged_by, mixed_jobs


def check(doctor: DoctorContext) -> Iterator[Finding]:
    return doctor.each_model(check_model)


def check_model(doctor: DoctorContext, setup: Setup, model: dict[str, Any]) -> Iterator[Finding]:
    jobs, worker = mixed_jobs(), doctor.worker(setup, model)
    answers = generate(worker, jobs)
    yield from filter(None, [given_up("fast paths", worker.info.failed_fast_paths)])
    yield judged_by(doctor.worker(setup.reference, model), "against reference", jobs, answers)
    if setup.config.kernel_backend != "cuda":
        return
    # Padding changes the order of cuBLAS's and FlashInfer's sums, so here the bits may differ.
    yield judged_by(doctor.worker(setup.but(disable_cuda_graph=True), model), "graphs against eager", jobs, answers)
    yield same_bits("overlap against none", generate(worker, jobs, depth=2) == answers)
    # The interpreter multiplies with numpy, where a row's bits depend on its place in the tile.
    if setup.config.attention_backend == "triton" and setup.config.device != "cpu":
        yield check_determinism(doctor, setup, model)


def check_determinism(doctor: DoctorContext, setup: Setup, model: dict[str, Any]) -> Finding:
    jobs, exact = mixed_jobs(), setup.but(enable_deterministic_inference=True)
    crowded = generate(doctor.worker(exact, model), jobs, depth=2)
    eager = doctor.worker(exact.but(disable_cuda_graph=True), model)
    reordered = generate(eager, jobs[::-1], chunk=512)[::-1]
    return same_bits("deterministic, in graphs against eager with other batches", crowded == reordered)

"""Each back end's operations against the reference's, on the same inputs."""

from collections.abc import Iterator

from ledgerserve.model_executor.backends.trials.operations import OPERATIONS
from ledgerserve.model_executor.doctor.context import DoctorContext, Finding


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in doctor.setups:
        for name, operation in OPERATIONS.items():
            yield doctor.compare(setup, operation)._replace(subject=f"{setup.name}: {name}")

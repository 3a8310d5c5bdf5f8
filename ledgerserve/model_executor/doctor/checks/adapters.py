"""Each back end's adapters against the reference's."""

from collections.abc import Iterator

from ledgerserve.model_executor.backends.trials.adapters import SETTINGS, adapted_layers
from ledgerserve.model_executor.doctor.context import DoctorContext, Finding


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in doctor.setups:
        yield doctor.compare(setup.but(**SETTINGS), adapted_layers)._replace(subject=f"{setup.name}: adapters")

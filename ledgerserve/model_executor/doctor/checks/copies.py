"""Pages and states go to the host and come back unchanged. On a GPU, that is by pinned memory and a second stream."""

from collections.abc import Iterator

from ledgerserve.kv_transfer.records import CopyError
from ledgerserve.model_executor.copies.check import MOST_PAGES, check_copies
from ledgerserve.model_executor.doctor.context import HYBRID, DoctorContext, Finding


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in doctor.setups:
        backend, subject = doctor.backend(setup, HYBRID), f"{setup.name}: copies of pages and states"
        backend.allocate_kv(3 * MOST_PAGES)
        backend.allocate_states(3)
        try:
            yield Finding(subject, check_copies(backend, 3 * MOST_PAGES, 3), True)
        except CopyError as error:
            yield Finding(subject, str(error), False)

import pytest
from support.workers import BACKENDS, load_worker


@pytest.fixture(scope="session", params=BACKENDS)
def worker(request, tiny_model):
    """`tiny_model` on each back end. A test leaves its slots empty."""
    return load_worker(tiny_model, request.param)

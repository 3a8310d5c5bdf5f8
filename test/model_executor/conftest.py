import dataclasses
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from support.workers import BACKENDS, load_worker

from ledgerserve.model_executor.doctor.context import DoctorContext

collect_ignore_glob = [] if find_spec("triton") else ["*/test_cuda_*.py"]  # Triton exists only for Linux.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no NVIDIA GPU")


@pytest.fixture(scope="session", params=BACKENDS)
def worker(request, tiny_model):
    """`tiny_model` on each back end. A test leaves its slots empty."""
    return load_worker(tiny_model, request.param)


@pytest.fixture(scope="session")
def doctor(tmp_path_factory):
    """The doctor's models and back ends."""
    if find_spec("triton"):
        from triton.runtime.interpreter import interpreter_builder as builder

        # The interpreter spends half its time on overflow checks whose outcome it ignores.
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    return DoctorContext(tmp_path_factory.mktemp("doctor"), [])


@pytest.fixture
def even_products(monkeypatch):
    from triton.runtime import interpreter

    def dot(builder, a, b, total, *_):
        """As on a card, and unlike in numpy's float32 product, every row of a tile is treated alike."""
        product = a.data.astype(np.float64) @ b.data.astype(np.float64)
        return interpreter.TensorHandle(product.astype(np.float32) + total.data, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)

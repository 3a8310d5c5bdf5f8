"""Servers to test against. After each test, every shared server that it used must have balanced books."""

import itertools
import os
from pathlib import Path

import pytest
from support.server import MODEL, Server

# Two test workers share the cores, and idle BLAS and OpenMP threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in ("API_KEY", "ADMIN_API_KEY", "CLUSTER_SECRET"):
    os.environ.pop(f"LEDGERSERVE_{name}", None)
# Triton reads this when it is first imported, which transformers may do while tests are collected.
if not Path("/dev/nvidiactl").exists() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def _start(tmp_path_factory):
    logs, numbers = tmp_path_factory.mktemp("logs"), itertools.count()
    return lambda model, *flags, **options: Server(logs / f"{next(numbers)}.log", model, *flags, **options)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random float32 Llama with a byte-level tokenizer and a chat template."""
    from support.checkpoints import tiny_checkpoint

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def tiny_adapters(tmp_path_factory, tiny_model):
    """The folders of three adapters for `tiny_model`, by name. Only `c` is of rank 8, and changes the MLPs."""
    from support.adapters import LINEAR, random_adapter

    folder, small = tmp_path_factory.mktemp("adapters"), {"target_modules": LINEAR[:4]}
    options = {"a": small, "b": small, "c": {"r": 8}}
    return {name: random_adapter(folder / name, tiny_model, seed=ord(name), **options[name]) for name in options}


@pytest.fixture(scope="session")
def server(_start):
    """The real model, with default flags."""
    server = _start(MODEL)
    yield server
    server.stop()


@pytest.fixture(scope="session")
def tiny_server(_start, tiny_model):
    """`tiny_model`, with default flags. Thousands of tokens a second."""
    server = _start(tiny_model, "--max-total-tokens", "64k", "--cpu-threads", "1")
    yield server
    server.stop()


def _launcher(start):
    started = []

    def launch(*flags, model=MODEL, **options):
        started.append(start(model, *flags, **options))
        return started[-1]

    yield launch
    for server in started:
        server.stop()


@pytest.fixture
def launch(_start):
    """launch(*flags, model=...) gives a server that ends with the test."""
    yield from _launcher(_start)


@pytest.fixture(scope="module")
def launch_for_module(_start):
    """The same, for fixtures that a module shares."""
    yield from _launcher(_start)


@pytest.fixture(autouse=True)
def _leave_servers_sound(request):
    used = [request.getfixturevalue(name) for name in ("server", "tiny_server") if name in request.fixturenames]
    yield
    for server in used:
        server.assert_balanced()
        assert server.http.get("/health").status_code == 200
        assert "Traceback" not in server.log

import functools

import pytest
from support.checkpoints import tiny_checkpoint
from support.local import Local


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(architecture, seed=0, **config) gives a folder that the tests share."""

    @functools.cache
    def checkpoint(name="llama", seed=0, **config):
        return tiny_checkpoint(tmp_path_factory.mktemp(name), name, seed=seed, **config)

    return checkpoint


@pytest.fixture
def local(checkpoint):
    """local(architecture or folder, **settings) gives a server in this process, which ends with the test."""
    started = []

    def start(model="llama", **settings):
        started.append(Local(checkpoint(model) if isinstance(model, str) else model, **settings))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def disk(tmp_path):
    return {"hicache_storage_backend": "file", "hicache_storage_dir": str(tmp_path / "kv")}

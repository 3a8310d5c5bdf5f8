"""The tiny hybrids really depend on their state, and nothing but its own state reaches a sequence."""

import pytest
import torch
from support.checkpoints import HYBRIDS, tiny_checkpoint
from support.passes import Pass
from support.workers import BACKENDS, random_tokens

PROMPTS = [random_tokens(30, seed=1), random_tokens(30, seed=2)]
SEQUELS = [random_tokens(20, seed=3)] * 2


@pytest.fixture(scope="module", params=HYBRIDS)
def folder(request, tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), request.param)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_swapped_state_changes_the_output(folder, backend):
    run = Pass(folder, backend)
    run(PROMPTS)
    run.backend.copy_state(0, 2)
    run.backend.copy_state(1, 3)
    right, swapped = run(SEQUELS, 30), run(SEQUELS, 30, states=[3, 2])
    assert (right - swapped).abs().amax(1).min() > 0.1  # At every position, by a hundred times the tolerance.
    assert (right.argmax(1) != swapped.argmax(1)).float().mean() > 0.3


@pytest.mark.parametrize("backend", BACKENDS)
def test_free_states_and_pages_full_of_nan_change_nothing(folder, backend):
    clean, dirty = Pass(folder, backend), Pass(folder, backend)
    for pool in dirty.backend.state_pools() + dirty.backend.kv_pools():
        pool.fill_(0xFF)
    assert torch.equal(dirty(PROMPTS, states=[3, 1]), clean(PROMPTS))
    assert torch.equal(dirty(SEQUELS, 30, states=[3, 1]), clean(SEQUELS, 30))
    assert dirty(SEQUELS, 30, states=[0, 2]).isnan().all()

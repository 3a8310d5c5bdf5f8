import pytest
from support.checkpoints import tiny_checkpoint
from support.speculation import blurred_copy, tiny_head


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("target"), num_hidden_layers=3)


@pytest.fixture(scope="session")
def drafts(target, tmp_path_factory):
    """By algorithm. Each fits any tiny checkpoint of three layers."""
    return {
        "NGRAM": None,
        "STANDALONE": blurred_copy(target, tmp_path_factory.mktemp("draft")),
        "EAGLE3": tiny_head(tmp_path_factory.mktemp("head"), layer_ids=[-1, 0, 1]),
    }

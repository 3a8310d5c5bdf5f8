import pytest

from ledgerserve.config.parse import make_config
from ledgerserve.protocol.errors import ConfigError

HUB = "https://huggingface.co"


@pytest.mark.parametrize(
    ("given", "name", "revision"),
    [
        (f"{HUB}/owner/name", "owner/name", None),
        (f" {HUB}/owner/name/?library=transformers#usage\r\n", "owner/name", None),
        ("huggingface.co/owner/name/discussions/3", "owner/name", None),
        ("https://hf.co/gpt2", "gpt2", None),
        (f"{HUB}/owner/name/tree/main", "owner/name", None),
        (f"{HUB}/owner/name/tree/refs%2Fpr%2F2", "owner/name", "refs/pr/2"),
        (f"{HUB}/owner/name/blob/v2/config.json", "owner/name", "v2"),
        (f"{HUB}/owner/name/resolve/main/Q8/m-Q8.gguf?download=true", "owner/name/Q8/m-Q8.gguf", None),
        (f"{HUB}/owner/name/m.gguf", "owner/name/m.gguf", None),
        (f"{HUB}/owner/name/tree/main/Q4_K_M", "owner/name:Q4_K_M", None),
        (f"{HUB}/owner/name:Q4_K_M", "owner/name:Q4_K_M", None),
        ("hf.co/owner/name", "hf.co/owner/name", None),
    ],
)
def test_a_page_of_the_hub_names_its_model(given, name, revision):
    config = make_config({"model_path": given, "tokenizer_path": f"{HUB}/other/tokenizer"})
    assert (config.model_name, config.revision, config.tokenizer_path) == (name, revision, "other/tokenizer")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_path": f"{HUB}/datasets/owner/name"}, "not the page of a model"),
        ({"model_path": f"{HUB}/owner/name/tree/v2", "revision": "v3"}, "--revision is v3"),
        ({"tokenizer_path": f"{HUB}/owner/name/tree/v2"}, "--tokenizer-path takes only the main branch"),
    ],
)
def test_what_names_no_one_model_is_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        make_config(settings)

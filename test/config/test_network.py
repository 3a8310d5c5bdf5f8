import pytest

from ledgerserve.config.parse import make_config
from ledgerserve.protocol.errors import ConfigError


@pytest.mark.parametrize(
    "given",
    [
        ['["https://a.example", "http://b.example:8080"]'],
        '["https://a.example", "http://b.example:8080"]',
        ["https://A.example:443/", "http://b.example:8080"],
        "https://a.example,http://b.example:8080",
    ],
)
def test_origins_are_spelled_as_a_browser_sends_them(given):
    assert make_config({"allowed_origins": given}).allowed_origins == ["https://a.example", "http://b.example:8080"]


def test_a_root_path_has_one_spelling():
    paths = [make_config({"fastapi_root_path": given}).fastapi_root_path for given in ("a/b", "/a/b/", "/")]
    assert paths == ["/a/b", "/a/b", ""]


@pytest.mark.parametrize(
    "settings",
    [
        *({"allowed_origins": given} for given in ("a.example", "https://*.example", "https://a.example/app", "[*]")),
        {"allow_credentials": True},
        {"allowed_headers": "a:b", "allowed_origins": "*"},
        {"fastapi_root_path": "https://a.example/llm"},
    ],
)
def test_what_could_never_match_is_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings)).replace("_", "-")):
        make_config(settings)

"""A key that went missing never means an open server, and no error shows a key."""

import pytest

from ledgerserve.commands.flags import Parser, add_model, add_settings, configs_from_flags
from ledgerserve.config.secrets import SECRETS, variable_of
from ledgerserve.config.settings import flag_of
from ledgerserve.protocol.errors import ConfigError

each_secret = pytest.mark.parametrize("name", SECRETS)


@pytest.fixture
def parse(tmp_path):
    def parse(*argv, yaml=None, mode="decode"):
        parser = Parser("serve", "")
        add_model(parser, several=True)
        add_settings(parser)
        if yaml is not None:
            (tmp_path / "c.yaml").write_text(yaml)
            argv += "--config", tmp_path / "c.yaml"
        return configs_from_flags(parser.parse(["m", *map(str, argv), "--disaggregation-mode", mode]))[-1]

    return parse


@pytest.mark.parametrize(
    "name", [*SECRETS, *(f"{name}_file" for name in SECRETS), "disaggregation_allowed_hosts", "ssl_certfile"]
)
def test_a_protective_setting_without_a_value_is_refused(parse, monkeypatch, name):
    monkeypatch.setenv(variable_of(name.removesuffix("_file")), "not a stand-in")
    for nothing in ("", "null", "~", "''", '" \\t"', "# a comment", "!!null x", "|"):
        with pytest.raises(ConfigError, match=flag_of(name)):
            parse(yaml=f"{flag_of(name)[2:]}: {nothing}\n")
    for nothing in ("", " \n"):
        with pytest.raises(ConfigError, match=flag_of(name)):
            parse(flag_of(name), nothing)


def test_another_setting_without_a_value_keeps_its_default_and_says_so(parse, caplog):
    assert parse(yaml="revision: null\nport:\n").port == 30000
    assert [message.partition(", ")[2] for message in caplog.messages] == [
        "line 2: port has no value, so its default holds."
    ]
    with pytest.raises(ConfigError, match="--config cannot be empty"):
        parse("--config", "")


@each_secret
@pytest.mark.parametrize("nothing", ["", " \r\n", "${KEY}"])
def test_an_empty_file_or_variable_is_refused(parse, tmp_path, monkeypatch, name, nothing):
    (path := tmp_path / "key").write_text(nothing, encoding="utf-8-sig")
    with pytest.raises(ConfigError, match=f"{flag_of(name)}-file"):
        parse(f"{flag_of(name)}-file", path)
    monkeypatch.setenv(variable_of(name), nothing)
    with pytest.raises(ConfigError, match=variable_of(name)):
        parse()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["sésame 1", "sésame 1\n", "\r\n sésame 1 \r\n\r\n"])
def test_a_key_file_is_read_as_saved(parse, tmp_path, encoding, text):
    (path := tmp_path / "key").write_bytes(text.encode(encoding))
    config = parse(*(word for name in SECRETS for word in (f"{flag_of(name)}-file", path)))
    assert [getattr(config, name) for name in SECRETS] == ["sésame 1"] * 3
    assert "sésame" not in repr(config)


@each_secret
def test_the_command_line_wins_then_the_config_file_then_the_environment(parse, tmp_path, monkeypatch, name):
    flag = flag_of(name)
    (path := tmp_path / "key").write_text("file")
    monkeypatch.setenv(variable_of(name), "variable\n")
    configs = (
        parse(),
        parse(yaml=f"{name}: yaml"),
        parse(f"{flag}-file", path, yaml=f"{name}:"),
        parse(flag, "flag", yaml=f"{name}_file: {path}"),
    )
    assert [getattr(config, name) for config in configs] == ["variable", "yaml", "file", "flag"]
    with pytest.raises(ConfigError, match="Keep one"):
        parse(flag, "flag", f"{flag}-file", path)


def test_a_server_without_peers_has_no_cluster_secret_and_several_models_share_the_keys(parse, monkeypatch):
    for name in SECRETS:
        monkeypatch.setenv(variable_of(name), name)
    config = parse("another", "--memory-budget", "1GiB", mode="null")
    assert [getattr(config, name) for name in SECRETS] == ["api_key", "admin_api_key", None]
    with pytest.raises(ConfigError, match="--cluster-secret does nothing without --nnodes"):
        parse("--cluster-secret", "s", mode="null")


@pytest.mark.parametrize("value", ["[sesame]", "{a: sesame}", "sesame: 1", "*sesame", "!sesame", '"sesame', "@sesame"])
def test_an_error_in_the_config_file_does_not_show_the_key(parse, value):
    with pytest.raises(ConfigError, match=r"--api-key must be text|line \d") as refusal:
        parse(yaml=f"api-key: {value}\n")
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize("data", [b"sesame\nother", b"sesame\xff", b"sesame" * 3000, None], ids=range(4))
def test_a_file_that_holds_no_key_is_refused_without_being_shown(parse, tmp_path, data):
    if data is not None:
        (tmp_path / "key").write_bytes(data)
    with pytest.raises(ConfigError, match=r"--api-key-file .*(one line|cannot be read)") as refusal:
        parse("--api-key-file", tmp_path / "key")
    assert "sesame" not in str(refusal.value)

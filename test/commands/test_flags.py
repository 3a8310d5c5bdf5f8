import dataclasses
import os

import pytest

from ledgerserve.commands.flags import Parser, add_model, add_settings, config_from_flags, configs_from_flags
from ledgerserve.commands.main import dispatch
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError


def parse(*argv):
    parser = Parser("serve", "")
    add_model(parser)
    add_settings(parser)
    return config_from_flags(parser.parse([str(word) for word in argv]))


def test_sizes_take_suffixes():
    config = parse("m", "--memory-budget", "1.5GiB", "--max-total-tokens", "32k", "--context-length", "2Ki")
    assert (config.memory_budget, config.max_total_tokens, config.context_length) == (3 * 2**29, 32000, 2048)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_is_read_as_saved_and_the_command_line_wins(tmp_path, encoding, newline):
    lines = ["", "# ours", "model: modèle", "port: 1", "api-key: 007", "disable_radix_cache: true", ""]
    lines += ["json-model-override-args: {num_hidden_layers: 2}", "memory-budget: 2GiB", ""]
    (path := tmp_path / "c.yaml").write_bytes(newline.join(lines).encode(encoding))
    assert parse("--config", path, "--port", 2) == Config(
        model_path="modèle",
        port=2,
        api_key="007",
        disable_radix_cache=True,
        json_model_override_args={"num_hidden_layers": 2},
        memory_budget=2**31,
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("port: 1\npage-sise: 2", "line 2.*did you mean page-size"),
        ("port: 1\nport: 2", "line 2: port is set twice"),
        ("- port", "flag-name: value"),
        ("port: [1", "not valid YAML"),
        ("port: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("port: many", "--port cannot be 'many'"),
        ("enable-metrics: false", "always on"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(tmp_path, text, said):
    (path := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=said):
        parse("m", "--config", path)


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ("", "Name a model"),
        ("a --model-path b", "Two models"),
        ("m --config /no/such.yaml", "cannot be read"),
        ("m --page-sise 4", "did you mean --page-size"),
        ("m --dtype int3", "Choose from auto, bfloat16"),
        ("m --memory-budget lots", "like 4GiB"),
        ("m --watchdog-timeout nan", "--watchdog-timeout cannot be"),
        ("m --chunked-prefill-size 0", "never compute"),
        ("m --max-total-tokens 8", "--max-total-tokens 8 .* --page-size 16"),
        ("m --memory-budget 1GiB --mem-fraction-static 0.5", "--memory-budget and --mem-fraction-static"),
        ("m --schedule-policy lpm --disable-radix-cache", "--schedule-policy lpm .* --disable-radix-cache"),
    ],
)
def test_bad_flags_are_refused_with_the_remedy(argv, said):
    with pytest.raises(ConfigError, match=said):
        parse(*argv.split())


def test_help_lists_every_setting_in_groups(capsys):
    with pytest.raises(SystemExit):
        dispatch(["serve", "--help"], "ledgerserve")
    text = capsys.readouterr().out
    assert all("--" + field.name.replace("_", "-") in text for field in dataclasses.fields(Config))
    assert "\nmemory:\n" in text and "\nscheduling:\n" in text


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ("a b", "Give --memory-budget"),
        ("a b a --memory-budget 1GiB", "a is named twice"),
        ("a b --memory-budget 1GiB --served-model-name c", "--served-model-name is for one model"),
        ("a b --memory-budget 1GiB --max-total-tokens 4k", "--max-total-tokens is for one model"),
        ("a --tenant-dwell 1", "--tenant-dwell is for several"),
    ],
)
def test_flags_that_do_not_suit_the_number_of_models_are_refused(argv, said):
    with pytest.raises(ConfigError, match=said):
        dispatch(["serve", *argv.split()], "ledgerserve")


def parse_models(tmp_path, text, *argv):
    (path := tmp_path / "c.yaml").write_text(text)
    parser = Parser("serve", "")
    add_model(parser, several=True)
    add_settings(parser)
    return configs_from_flags(parser.parse([*argv, "--config", str(path)]))


def test_a_listed_model_has_its_own_settings_over_the_files_and_under_the_command_lines(tmp_path):
    text = """
    memory-budget: 1GiB
    context-length: 1k
    models:
      - {model: a, served-model-name: 007, context-length: 2k, page-size: 4}
      - {model-path: a, revision: r}
    """
    reader, writer = os.pipe()
    os.write(writer, b"key")
    os.close(writer)
    configs = parse_models(tmp_path, text, "--page-size", "8", "--api-key-file", f"/dev/fd/{reader}")
    os.close(reader)
    common = {"model_path": "a", "memory_budget": 2**30, "page_size": 8, "api_key": "key"}
    assert [dataclasses.replace(config, api_key_file=None) for config in configs] == [
        Config(**common, served_model_name="007", context_length=2000),
        Config(**common, revision="r", context_length=1000),
    ]
    with pytest.raises(ConfigError, match="lists several models"):
        parse("--config", tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("models", "argv", "said"),
    [
        ("[{model: a, port: 1}]", "", "line 2: port is for the whole server"),
        ("[{model: a, max-queued-image-bytes: 1GiB}]", "", "max-queued-image-bytes is for the whole server"),
        ("[{model: a, api-key: }]", "", "api-key is for the whole server"),
        ("[{model: a, memory_budget: 1GiB}]", "", "memory_budget is for the whole server"),
        ("[{model: a, models: [{model: b}]}]", "", "models is for the whole server"),
        ("[{model: a, name: b}]", "", "did you mean served-model-name"),
        ("[{model: a}, {model: b, dtype: int3}]", "", "For b: --dtype cannot be"),
        ("[{model: a}, {model: b, max-total-tokens: 4k}]", "", "--max-total-tokens is for one model"),
        ("[{model: a}, {model: b, served-model-name: a}]", "", "a is named twice"),
        ("[{model: a, revision: r}, {model: b, revision: r}]", "--revision s", "--revision is for one model"),
        ("[{model: a, revision: r}, {model: b}]\nrevision: s", "", "--revision is for one model"),
        ("[{model: a}]", "b", "b is named beside the `models`"),
        ("[a]", "", "names no model"),
        ("[{dtype: half}]", "", "names no model"),
        ("[]", "", "must be a list"),
        ("{a: {}}", "", "must be a list"),
    ],
)
def test_a_bad_list_of_models_is_refused_with_the_cause(tmp_path, models, argv, said):
    with pytest.raises(ConfigError, match=said):
        parse_models(tmp_path, f"memory-budget: 1GiB\nmodels: {models}", *argv.split())

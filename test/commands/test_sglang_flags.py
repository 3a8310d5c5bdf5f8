"""Launch commands written for SGLang."""

import shlex
from collections import Counter

import pytest

from ledgerserve.commands.flags import SglangParser, add_model, add_settings, configs_from_flags
from ledgerserve.config.parse import make_config
from ledgerserve.config.settings import Config, MediaLimits, flag_of
from ledgerserve.config.sglang import FOREIGN, LISTED, ROWS, completions
from ledgerserve.protocol.errors import ConfigError


def parse(text, *more):
    parser = SglangParser("serve", "")
    add_model(parser, several=True)
    add_settings(parser)
    return configs_from_flags(parser.parse([*shlex.split(text), *map(str, more)]))[0]


def refusal(text, *more):
    with pytest.raises(ConfigError) as raised:
        parse(text, *more)
    return str(raised.value).splitlines()


def test_each_flag_is_in_one_class():
    flags = [*LISTED, *(flag for row in ROWS for flag in row.unlisted)]
    assert [name for name, count in Counter(name for flag in flags for name in flag.names).items() if count > 1] == []


def test_every_foreign_flag_gets_a_notice_or_a_refusal_with_its_counterpart(caplog):
    for row in ROWS:
        flags = [flag for flag in (*row.flags, *row.unlisted) if flag.names[0] in FOREIGN]
        usual = [word for flag in flags for word in (flag_of(flag.names[-1]), "other")[: 1 + (flag.nargs != 0)]]
        listed = [f"{flag_of(flag.names[0])}={flag.values[-1]}" for flag in flags if flag.values]
        accepted, refused = (listed, usual) if row.refused else (usual, listed)
        caplog.clear()
        assert parse("m", *accepted) == Config(model_path="m")
        assert len(caplog.messages) == sum(word.startswith("--") for word in accepted)
        assert all("has no effect" in line and line.endswith(row.instead) for line in caplog.messages)
        if refused:
            [line] = refusal("m", *refused)
            named, _, instead = line.partition(": not supported. ")
            assert (named.count("--"), instead) == (sum(word.startswith("--") for word in refused), row.instead)


def test_a_command_for_gpus_keeps_what_is_ours(caplog):
    config = parse(
        "--model m --tp 8 --trust-remote --mem-frac=0.8 --cuda-graph-bs 1 2 4 --attention-backend fa3 --log-level INFO "
        "--disaggregation-mode prefill --disaggregation-transfer-backend mooncake --cpu-offload-gb 0.0 "
        "--speculative-algo nextn --disable-decode-cuda-graph --language-model-only"
    )
    assert config == Config(
        model_path="m",
        tp_size=8,
        trust_remote_code=True,
        mem_fraction_static=0.8,
        disaggregation_mode="prefill",
        speculative_algorithm="NEXTN",
        disable_cuda_graph=True,
        limit_mm_data_per_request=MediaLimits(image=0),
    )
    assert [line.partition(" is accepted")[0] for line in caplog.messages] == [
        "--cuda-graph-bs",
        "--attention-backend fa3",
        "--disaggregation-transfer-backend mooncake",
        "--cpu-offload-gb 0.0",
    ]


def test_one_message_names_all_that_is_wrong():
    lines = refusal(
        "--model m --enable-lmcache --watermark-config SECRET --kv-cache-dtype fp8_e5m2 --enable-flexkv "
        "--enable-torch-compil3 --dense-as-sparse 1 --cuda-graph-max 8 --memory-bud 1GiB"
    )
    starts = (
        "--enable-lmcache, --enable-flexkv: not supported. No outside cache",
        "--watermark-config: not supported",
        "--kv-cache-dtype cannot be 'fp8_e5m2'",
        "There is no flag --enable-torch-compil3 (did you mean --enable-torch-compile?)",
        "There is no flag --dense-as-sparse.",
        "--cuda-graph-max could be --cuda-graph-max-bs-decode, --cuda-graph-max-bs-prefill",
        "There is no flag --memory-bud (did you mean --memory-budget?)",
    )
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == list(starts)
    assert "SECRET" not in "".join(lines)


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("--mem 0.5", {"mem_fraction_static": 0.5}),  # Our --memory-budget begins so too.
        ("--api k", {"api_key": "k"}),  # And --api-key-file.
        ("--pp-s 2", {"pp_size": 2}),
        ("--tensor-p 2", {"tp_size": 2}),
        ("--dp 2", {"dp_size": 2}),
        ("--served=--mem", {"served_model_name": "--mem"}),
        ("--chunked -1", {"chunked_prefill_size": -1}),
    ],
)
def test_a_beginning_that_sglang_takes_means_the_same(text, settings):
    assert parse(f"m {text}") == Config(model_path="m", **settings)


def test_a_beginning_of_two_spellings_of_one_flag_is_that_flag():
    assert completions("--enable-hi") == ["--enable-hierarchical-cache", "--enable-hisparse"]
    assert completions("--speculative-draft-model-p") == ["--speculative-draft-model-path"]


def test_a_config_file_has_the_same_classes(tmp_path, caplog):
    lines = ["mem-frac: 0.5", "cuda-graph-bs: [1, 2]", "enable_lmcache: false", "weight-cache-mode: off"]
    (path := tmp_path / "c.yaml").write_text("\n".join([*lines, "tokenizer-mode: slow", "dcp-size: 2"]))
    assert [line.partition(":")[0] for line in refusal("m --config", path)] == ["--tokenizer-mode slow", "--dcp-size 2"]
    config = parse("m --tokenizer-mode auto --decode-context-parallel-size 1 --config", path)
    assert config == Config(model_path="m", mem_fraction_static=0.5)
    assert [line.split()[0] for line in caplog.messages] == ["--cuda-graph-bs", "--tokenizer-mode", "--dcp-size"]


def test_several_models_share_a_notice(caplog):
    parse("a b --memory-budget 1GiB --skip-server-warmup")
    assert len(caplog.messages) == 1


def test_keyword_arguments_have_the_same_classes(caplog):
    assert make_config({"cuda_graph_max_bs": 8, "skip_tokenizer_init": False}) == Config()
    assert [line.split()[0] for line in caplog.messages] == ["--cuda-graph-max-bs"]
    with pytest.raises(ConfigError, match=r"--speculative-accept-threshold-acc 0\.0: not supported"):
        make_config({"speculative_accept_threshold_acc": 0.0})

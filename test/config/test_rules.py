import pytest

from ledgerserve.config.hosts import AllowedHosts
from ledgerserve.config.rules import check_config
from ledgerserve.config.settings import Config, flag_of
from ledgerserve.protocol.errors import ConfigError

HOST, DISK = {"enable_hierarchical_cache": True}, {"hicache_storage_backend": "file"}
PREFILL, DECODE = {"disaggregation_mode": "prefill"}, {"disaggregation_mode": "decode"}
MTP = {"model_path": "a/b", "speculative_algorithm": "EAGLE"}
OFFLOAD, CACHE = "disaggregation_decode_enable_offload_kvcache", "disaggregation_decode_enable_radix_cache"


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        ({"hicache_ratio": 3.0}, "--hicache-ratio", "--enable-hierarchical-cache"),
        ({"hicache_size": 1.0}, "--hicache-size", "--enable-hierarchical-cache"),
        ({"hicache_storage_dir": "kv"}, "--hicache-storage-dir", "--hicache-storage-backend"),
        ({"hicache_storage_size": 2**30}, "--hicache-storage-size", "--hicache-storage-backend"),
        (HOST | {"disable_radix_cache": True}, "--enable-hierarchical-cache", "--disable-radix-cache"),
        (DISK | {"disable_radix_cache": True}, "--hicache-storage-backend", "--disable-radix-cache"),
        (DECODE | HOST, "--enable-hierarchical-cache", "--disaggregation-decode-enable-radix-cache"),
        (DECODE | DISK, "--hicache-storage-backend", "--disaggregation-mode decode"),
        (DECODE | {CACHE: True, "disable_radix_cache": True}, "-enable-radix-cache", "--disable-radix-cache"),
        (DECODE | {OFFLOAD: True}, "-enable-offload-kvcache", "--hicache-storage-backend"),
        (PREFILL | DISK | {OFFLOAD: True}, "-enable-offload-kvcache", "--disaggregation-mode decode"),
        (PREFILL | {CACHE: True}, "-enable-radix-cache", "--disaggregation-mode decode"),
        (PREFILL | {"disaggregation_allowed_hosts": "a"}, "-allowed-hosts", "--disaggregation-mode decode"),
        (PREFILL | {"load_balance_method": "total_tokens"}, "--load-balance-method", "--disaggregation-mode prefill"),
        ({"disaggregation_timeout": 5.0}, "--disaggregation-timeout", "--disaggregation-mode"),
        ({"disaggregation_transfer_backend": "nixl"}, "-transfer-backend", "--disaggregation-mode"),
        ({"disaggregation_bootstrap_port": 9000}, "-bootstrap-port", "--disaggregation-mode"),
        (DECODE | {"disaggregation_allowed_hosts": "a,10.0.0.0/99"}, "-allowed-hosts", "10.0.0.0/99"),
        (DECODE | {"disaggregation_allowed_hosts": ""}, "-allowed-hosts", "''"),
        ({"speculative_eagle_topk": 1}, "--speculative-eagle-topk", "--speculative-algorithm"),
        ({"speculative_num_draft_tokens": 4}, "--speculative-num-draft-tokens", "--speculative-algorithm"),
        (MTP | {"speculative_num_draft_tokens": 34}, "-draft-tokens cannot be 34", "33 or less"),
        ({"chat_template": "chatlm"}, "--chat-template chatlm", "Choose from chatml"),
        ({"chat_template": "chatml", "hf_chat_template_name": "rag"}, "--chat-template", "--hf-chat-template-name"),
        (MTP | {"speculative_draft_model_path": "a/c"}, "--speculative-algorithm EAGLE", "-draft-model-path a/c"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_name(settings, first, second):
    with pytest.raises(ConfigError, match=f"{first}.*{second}"):
        check_config(Config(**settings))


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ({}, {"dist_init_addr": "localhost:5000"}),
        ({"tp_size": 2}, {"enable_dp_attention": True}),
        (HOST | {"hicache_size": 1.0}, {"hicache_ratio": 3.0}),
        (PREFILL, {"load_balance_method": "round_robin"}),
        (MTP, {"speculative_eagle_topk": 8, "speculative_num_draft_tokens": 64}),
        (MTP | {"speculative_num_steps": 3}, {"speculative_num_draft_tokens": 8}),
    ],
)
def test_flags_that_launch_scripts_leave_idle_are_dropped_with_a_notice(settings, idle):
    notices = []
    assert check_config(Config(**settings, **idle), notices.append) == check_config(Config(**settings), pytest.fail)
    assert [notice.split()[0] for notice in notices] == [flag_of(name) for name in idle]


def test_the_model_may_be_named_as_its_own_draft_and_the_depth_as_tokens():
    config = check_config(Config(**MTP, speculative_draft_model_path="a/b/", speculative_num_draft_tokens=4))
    assert (config.speculative_draft_model_path, config.speculative_num_steps) == (None, 3)


def test_hosts_are_allowed_by_name_address_or_network():
    allowed = AllowedHosts("Prefill-0, 10.1.0.0/16,[::1],192.0.2.7")
    assert all(host in allowed for host in ("prefill-0", "PREFILL-0", "10.1.2.3", "::1", "[0::1]", "192.0.2.7"))
    others = ("prefill-0.example", "10.2.0.1", "192.0.2.8", "10.1.2.3.example", "012.1.2.3", "::ffff:10.1.2.3", "")
    assert not any(host in allowed for host in others)


@pytest.mark.parametrize("host", ["", "a/b", "a@b", "a:80", "a#", "a b", "a\n", "::1%lo", "http://a", "a" * 254])
def test_only_a_name_or_an_address_is_a_host(host):
    assert host not in AllowedHosts(None)

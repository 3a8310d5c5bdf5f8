"""The flags that cannot go together, or alone."""

from dataclasses import replace
from pathlib import Path

from ledgerserve.config.hosts import AllowedHosts, media_hosts
from ledgerserve.config.scale_out import check_scale_out
from ledgerserve.config.settings import DRAFT_FLAG, Config, flag_of
from ledgerserve.protocol.errors import ConfigError

_HOST, _DISK = "--enable-hierarchical-cache", "--hicache-storage-backend file"
_PREFILL, _DECODE = "--disaggregation-mode prefill", "--disaggregation-mode decode"
_DECODE_CACHE, _OFFLOAD = "--disaggregation-decode-enable-radix-cache", "--disaggregation-decode-enable-offload-kvcache"


def check_config(config: Config) -> Config:
    """Gives it with what its flags imply, or raises ConfigError."""
    if config.chunked_prefill_size == 0:
        raise ConfigError("--chunked-prefill-size 0 would never compute a prompt. Give a positive size, or -1.")
    if config.memory_budget is not None and config.mem_fraction_static is not None:
        raise ConfigError("--memory-budget and --mem-fraction-static both set the budget. Give only one.")
    if config.max_total_tokens is not None and config.max_total_tokens < config.page_size:
        raise ConfigError(
            f"--max-total-tokens {config.max_total_tokens} is less than one page of --page-size {config.page_size}. "
            "Raise the first or lower the second."
        )
    if config.disable_hybrid_swa_memory and config.swa_full_tokens_ratio is not None:
        raise ConfigError("--swa-full-tokens-ratio sizes a pool that --disable-hybrid-swa-memory removes. Drop one.")
    if config.disable_radix_cache and config.schedule_policy == "lpm":
        raise ConfigError("--schedule-policy lpm needs the cache that --disable-radix-cache turns off. Drop one.")
    if config.cluster_secret is not None and not config.has_peers:
        raise ConfigError("--cluster-secret does nothing without --nnodes or --disaggregation-mode. Drop it.")
    media_hosts(config.allowed_media_domains)
    config = _check_speculation(config)
    _check_tiers(config)
    check_scale_out(config)
    return config


def _check_speculation(config: Config) -> Config:
    algorithm, draft = config.speculative_algorithm, config.speculative_draft_model_path
    if algorithm in ("STANDALONE", "EAGLE3") and not draft:
        raise ConfigError(f"--speculative-algorithm {algorithm} needs a {DRAFT_FLAG}. Give one, or use NGRAM.")
    if algorithm in (None, "NGRAM") and draft is not None:
        raise ConfigError(f"{DRAFT_FLAG} needs --speculative-algorithm STANDALONE or EAGLE3. Give one, or drop it.")
    for field in "speculative_num_steps", "speculative_num_draft_tokens", "speculative_eagle_topk":
        if algorithm is None and vars(config)[field] is not None:
            raise ConfigError(f"{flag_of(field)} does nothing without --speculative-algorithm. Add that, or drop it.")
    if config.uses_mtp_head and draft and _place(draft) != _place(config.model_path):
        raise ConfigError(
            f"--speculative-algorithm {algorithm} runs the head inside the model's own checkpoint, and cannot go with "
            f"{DRAFT_FLAG} {draft}. Drop that, or give EAGLE3 for such a head or STANDALONE for a whole model."
        )
    return replace(
        config,
        speculative_draft_model_path=None if config.uses_mtp_head else draft,
        speculative_num_steps=_fixed_depth(config),
    )


def _place(model: str) -> Path:
    return Path(model).expanduser().resolve()


def _fixed_depth(config: Config) -> int | None:
    steps, tokens, topk = (
        config.speculative_num_steps,
        config.speculative_num_draft_tokens,
        config.speculative_eagle_topk,
    )
    if topk not in (None, 1):
        raise ConfigError(f"--speculative-eagle-topk {topk} asks for a tree, and proposals form a chain. Give 1.")
    if steps and tokens and tokens != steps + 1:
        raise ConfigError(
            f"--speculative-num-draft-tokens {tokens} cannot go with --speculative-num-steps {steps}: a chain of that "
            f"many proposals is verified as {steps + 1} tokens. Give {steps + 1}, or drop one."
        )
    return tokens - 1 if tokens else steps


def _check_tiers(config: Config) -> None:
    _check_lone_flags(config)
    mode = config.disaggregation_mode
    if config.hicache_ratio is not None and config.hicache_size:
        raise ConfigError("--hicache-ratio and --hicache-size both size the host tier. Give only one.")
    for flag, given in (
        (_HOST, config.enable_hierarchical_cache),
        (_DISK, config.hicache_storage_backend and not config.disaggregation_decode_enable_offload_kvcache),
        (_DECODE_CACHE, config.disaggregation_decode_enable_radix_cache),
    ):
        if given and config.disable_radix_cache:
            raise ConfigError(f"{flag} needs the cache that --disable-radix-cache turns off. Drop one.")
        if given and not config.uses_radix_cache:
            raise ConfigError(f"{flag} does nothing with {_DECODE} alone. Drop it, or add {_DECODE_CACHE}.")
    if mode == "prefill" and config.load_balance_method not in ("auto", "follow_bootstrap_room"):
        raise ConfigError(
            f"--load-balance-method {config.load_balance_method} cannot go with {_PREFILL}: decode finds a request's "
            "rank by its room. Drop it."
        )
    AllowedHosts(config.disaggregation_allowed_hosts)


def _check_lone_flags(config: Config) -> None:
    mode, defaults = config.disaggregation_mode, type(config)
    has = {
        _HOST: config.enable_hierarchical_cache,
        _DISK: config.hicache_storage_backend is not None,
        _DECODE: mode == "decode",
        "--disaggregation-mode": mode != "null",
    }
    for field, needed in (
        ("hicache_ratio", _HOST),
        ("hicache_size", _HOST),
        ("hicache_storage_dir", _DISK),
        ("hicache_storage_size", _DISK),
        ("disaggregation_bootstrap_port", "--disaggregation-mode"),
        ("disaggregation_transfer_backend", "--disaggregation-mode"),
        ("disaggregation_timeout", "--disaggregation-mode"),
        ("disaggregation_allowed_hosts", _DECODE),
        ("disaggregation_decode_enable_radix_cache", _DECODE),
        ("disaggregation_decode_enable_offload_kvcache", _DECODE),
        ("disaggregation_decode_enable_offload_kvcache", _DISK),
    ):
        if vars(config)[field] != vars(defaults)[field] and not has[needed]:
            raise ConfigError(f"{flag_of(field)} does nothing without {needed}. Add that, or drop it.")

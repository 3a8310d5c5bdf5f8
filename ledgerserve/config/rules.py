"""The flags that cannot go together, or alone."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ledgerserve.config.chat_templates import builtin_template
from ledgerserve.config.hosts import AllowedHosts, media_hosts, trainer_hosts
from ledgerserve.config.lora import check_lora_flags
from ledgerserve.config.network import check_network
from ledgerserve.config.observability import check_observability
from ledgerserve.config.scale_out import check_scale_out
from ledgerserve.config.settings import DRAFT_FLAG, MAX_DRAFT_DEPTH, Config, flag_of
from ledgerserve.config.sglang import notice
from ledgerserve.protocol.errors import ConfigError

_HOST, _DISK = "--enable-hierarchical-cache", "--hicache-storage-backend file"
_PREFILL, _DECODE = "--disaggregation-mode prefill", "--disaggregation-mode decode"
_DECODE_CACHE, _OFFLOAD = "--disaggregation-decode-enable-radix-cache", "--disaggregation-decode-enable-offload-kvcache"


def check_config(config: Config, notify: Callable[[str], None] = lambda _: None) -> Config:
    """Gives it with what its flags imply, or raises ConfigError."""
    config = _without_idle_flags(config, notify)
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
    if config.chat_template is not None and config.hf_chat_template_name is not None:
        raise ConfigError("--chat-template and --hf-chat-template-name both choose the template. Give only one.")
    builtin_template(config.chat_template)
    media_hosts(config.allowed_media_domains)
    config = check_lora_flags(_check_speculation(config))
    _check_tiers(config)
    check_scale_out(config)
    return check_observability(check_network(config))


def _without_idle_flags(config: Config, notify: Callable[[str], None]) -> Config:
    """SGLang's launch scripts often have these where they do nothing, or tune what we lack."""
    drafts, steps, tokens = (
        config.speculative_algorithm,
        config.speculative_num_steps,
        config.speculative_num_draft_tokens,
    )
    tree = drafts and config.speculative_eagle_topk not in (None, 1)
    chain = "Proposals form a chain, not a tree, and --speculative-num-steps is its length."
    for name, is_idle, instead in (
        ("dist_init_addr", config.nnodes == 1, "It is where several nodes meet, with --nnodes."),
        ("enable_dp_attention", config.dp_size == config.attn_dp_size == 1, "It needs a --dp-size of 2 or more."),
        ("hicache_ratio", config.hicache_size, "--hicache-size sizes the host tier."),
        (
            "load_balance_method",
            config.disaggregation_mode == "prefill" and config.load_balance_method == "round_robin",
            f"With {_PREFILL}, a request's room decides its rank.",
        ),
        ("speculative_eagle_topk", tree, chain),
        ("speculative_num_draft_tokens", tree or (drafts and steps and tokens != steps + 1), chain),
    ):
        if is_idle and vars(config)[name] != vars(Config)[name]:
            notify(notice(flag_of(name), instead))
            config = replace(config, **{name: vars(Config)[name]})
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
    if (tokens := config.speculative_num_draft_tokens) is None:
        return config.speculative_num_steps
    if tokens > MAX_DRAFT_DEPTH + 1:
        raise ConfigError(f"--speculative-num-draft-tokens cannot be {tokens}. Give {MAX_DRAFT_DEPTH + 1} or less.")
    return tokens - 1


def _check_tiers(config: Config) -> None:
    _check_lone_flags(config)
    mode = config.disaggregation_mode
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
    trainer_hosts(config.weight_update_allowed_hosts)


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

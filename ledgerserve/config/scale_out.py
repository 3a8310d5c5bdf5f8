"""The scale-out flags that cannot go together, and what those mean that are no part of the topology."""

from ledgerserve.config.settings import Config
from ledgerserve.config.topology import Topology, numbers_in
from ledgerserve.protocol.errors import ConfigError

MAX_RANKS = 1024


def check_scale_out(config: Config) -> None:
    _check_flip(config)
    _check_lists(config)
    _check_groups(config, config.topology)
    _check_nodes(config, config.topology)
    _check_placement(config, config.topology)


def balance_method(config: Config) -> str:
    if config.load_balance_method != "auto":
        return config.load_balance_method
    if config.disaggregation_mode == "prefill":
        return "follow_bootstrap_room"
    return "cache_aware" if config.uses_radix_cache else "total_tokens"


def meeting_address(config: Config) -> tuple[str, int]:
    host, _, port = (config.dist_init_addr or "").removeprefix("tcp://").rpartition(":")
    if not (host and port.isdecimal() and len(port) < 6 and 0 < int(port) < 2**16):
        raise ConfigError(
            f"--nnodes {config.nnodes} needs --dist-init-addr HOST:PORT, an address of node 0 that all nodes can reach."
        )
    return host.strip("[]"), int(port)


def _check_flip(config: Config) -> None:
    if not config.enable_phase_flip:
        if config.phase_flip_policy != "auto":
            raise ConfigError("--phase-flip-policy does nothing without --enable-phase-flip. Add that, or drop it.")
        return
    if config.tp_size == 1:
        raise ConfigError(
            "--enable-phase-flip turns TP ranks into a pipeline and back. Give --tp-size 2 or more, and no --pp-size."
        )
    # Copies and routed experts are kept by a rank's layers and heads, which a flip changes.
    others = {
        f"--pp-size {config.pp_size}": config.pp_size > 1,
        "--enable-dp-attention": config.enable_dp_attention and config.dp_size > 1,
        f"--attn-dp-size {config.attn_dp_size}": config.attn_dp_size > 1,
        "--enable-hierarchical-cache": config.enable_hierarchical_cache,
        "--hicache-storage-backend": config.hicache_storage_backend,
        "--disaggregation-mode": config.disaggregation_mode != "null",
        "--enable-return-routed-experts": config.enable_return_routed_experts,
    }
    if flag := next(filter(others.get, others), None):
        raise ConfigError(f"--enable-phase-flip cannot go with {flag}. Drop one.")


def _check_lists(config: Config) -> None:
    tp, pp = (f"--tp-size {config.tp_size}", config.tp_size), (f"--pp-size {config.pp_size}", config.pp_size)
    stages = tp if config.enable_phase_flip else pp
    _check_list("--pp-layer-partition", config.pp_layer_partition, *stages, "each stage's number of layers", 1)
    if config.rank_tp_ratio not in ("auto", "auto-performance"):
        _check_list("--rank-tp-ratio", config.rank_tp_ratio, *tp, "auto, auto-performance or each rank's share", 1)
    ranks = f"{config.topology.ranks} rank{'s' * (config.topology.ranks > 1)}", config.topology.ranks
    _check_list("--rank-gpu-id", config.rank_gpu_id, *ranks, "each rank's GPU", 0)
    _check_list("--rank-gpu-memory-mib", config.rank_gpu_memory_mib, *ranks, "each rank's MiB", 1)


def _check_list(flag: str, text: str | None, suited: str, count: int, meaning: str, least: int) -> None:
    if text is None:
        return
    parts = [part.strip() for part in text.split(",")]
    if len(parts) != count or not all(part.isdecimal() and len(part) < 10 and int(part) >= least for part in parts):
        raise ConfigError(
            f"{flag} {text[:100]!r} does not suit {suited}. Give {meaning}, at least {least}, with commas between them."
        )


def _check_placement(config: Config, topology: Topology) -> None:
    if 0 < topology.shards < topology.tp_size:
        raise ConfigError(f"--tp-shards {topology.shards} leaves a rank of --tp-size {config.tp_size} none. Raise it.")
    uneven = "--rank-tp-ratio" if config.rank_tp_ratio else "--tp-shards" * (topology.shards > topology.tp_size)
    if uneven and topology.attention_groups > 1:
        raise ConfigError(f"{uneven} cannot go with --enable-dp-attention or --attn-dp-size. Drop one.")
    if config.rank_gpu_id and config.base_gpu_id:
        raise ConfigError("--rank-gpu-id and --base-gpu-id both choose the GPUs. Give only one.")
    if config.rank_gpu_memory_mib and (config.memory_budget or config.mem_fraction_static):
        other = "--memory-budget" if config.memory_budget else "--mem-fraction-static"
        raise ConfigError(f"--rank-gpu-memory-mib and {other} both set the budget. Give only one.")
    places = [
        (one.node, one.replica, gpu)
        for one, gpu in zip(topology.rank_infos, numbers_in(config.rank_gpu_id), strict=False)
    ]
    if len(set(places)) < len(places):
        raise ConfigError(
            f"--rank-gpu-id {config.rank_gpu_id} puts two ranks of a replica on one GPU, which NCCL does not allow. "
            "Give that GPU one rank, and a larger share with --rank-tp-ratio."
        )


def _check_groups(config: Config, topology: Topology) -> None:
    groups = topology.attention_groups
    flag = (
        f"--enable-dp-attention with --dp-size {groups}" if config.enable_dp_attention else f"--attn-dp-size {groups}"
    )
    if groups > 1 and topology.replicas > 1:
        raise ConfigError(f"--attn-dp-size {groups} cannot go with --dp-size {config.dp_size}. Give one of them.")
    if config.tp_size % groups:
        raise ConfigError(f"{flag} cannot split --tp-size {config.tp_size}. Make --tp-size a multiple of {groups}.")
    parts, shards = ("--tp-shards", topology.shards) if topology.shards else ("--tp-size", config.tp_size)
    if shards % config.ep_size and (topology.shards or not config.rank_tp_ratio):
        raise ConfigError(
            f"--ep-size {config.ep_size} cannot split {parts} {shards}, whose parts it shares the experts among. "
            f"Make {parts} a multiple of {config.ep_size}."
        )
    if groups > 1 and config.pp_size > 1:
        raise ConfigError(f"{flag} cannot go with --pp-size {config.pp_size}. Drop one.")
    if topology.ranks > MAX_RANKS:
        raise ConfigError(f"--dp-size, --tp-size and --pp-size make {topology.ranks} ranks. The most is {MAX_RANKS}.")
    if config.load_balance_method == "follow_bootstrap_room" and config.disaggregation_mode == "null":
        raise ConfigError("--load-balance-method follow_bootstrap_room needs --disaggregation-mode. Choose another.")
    if config.load_balance_method == "cache_aware" and not config.uses_radix_cache:
        raise ConfigError(
            "--load-balance-method cache_aware needs the prefix cache, which --disable-radix-cache and "
            "--disaggregation-mode decode turn off. Choose another method."
        )


def _check_nodes(config: Config, topology: Topology) -> None:
    if config.node_rank >= config.nnodes:
        raise ConfigError(f"--node-rank {config.node_rank} must be less than --nnodes {config.nnodes}.")
    if topology.ranks % config.nnodes:
        raise ConfigError(
            f"--nnodes {config.nnodes} cannot share evenly the {topology.ranks} rank{'s' * (topology.ranks > 1)} that "
            "--dp-size, --tp-size and --pp-size make. Change one of them."
        )
    if config.nnodes > 1:
        meeting_address(config)

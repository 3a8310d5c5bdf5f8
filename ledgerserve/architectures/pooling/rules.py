"""The flags that cannot go with a model that pools."""

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError


def check_pooling(config: Config, spec: ModelSpec) -> None:
    if spec.pooling is None:
        return
    model = "--is-embedding" if config.is_embedding else spec.architecture
    for_output = {
        "--speculative-algorithm": config.speculative_algorithm,
        "--disaggregation-mode": config.disaggregation_mode != "null",
        "--target-itl-ms": config.target_itl_ms,
    }
    if flag := next(filter(for_output.get, for_output), None):
        raise ConfigError(f"{flag} cannot go with {model}, which generates no tokens. Drop it.")
    if not spec.is_bidirectional:
        return
    splits = {"--tp-size": config.topology.tp_size > 1, "--pp-size": config.topology.stages > 1}
    splits["--tp-shards"] = config.topology.shards > 1
    if flag := next(filter(splits.get, splits), None):
        raise ConfigError(f"{flag} cannot go with {model}: an encoder is not split. Give --dp-size instead.")
    for_kv = {
        "--max-total-tokens": config.max_total_tokens,
        "--kv-cache-dtype": config.kv_cache_dtype != "auto",
        "--enable-hierarchical-cache": config.enable_hierarchical_cache,
        "--hicache-storage-backend": config.hicache_storage_backend,
        "--kv-events-config": config.kv_events,
        "--schedule-policy lpm": config.schedule_policy == "lpm",
        "--attention-backend flashinfer": config.attention_backend == "flashinfer",
    }
    if flag := next(filter(for_kv.get, for_kv), None):
        raise ConfigError(f"{flag} cannot go with {model}: an encoder keeps no KV. Drop it.")

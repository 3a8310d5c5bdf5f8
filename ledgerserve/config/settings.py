"""Every setting, once. Flags, `--config` keys, `Engine` arguments and `/server_info` all come from these fields."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ledgerserve.config.fast_paths import FastPath
from ledgerserve.config.parser_names import ReasoningParser, ToolCallParser
from ledgerserve.config.topology import RankInfo, Topology, numbers_in
from ledgerserve.protocol.adapters import AdapterSource

MAX_DRAFT_DEPTH = 32
CPU_CHUNK_TOKENS = 512
DEFAULT_MOST_IMAGES = 256
DRAFT_FLAG = "--speculative-draft-model-path"
_MOST_ADAPTIVE_PROPOSALS = 512  # In so large a step, a proposal costs as much as any other token, even on a GPU.

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Bytes = Annotated[int, Meta(ge=1, le=2**62)]
Ranks = Annotated[int, Meta(ge=1, le=1024)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
LogLevel = Literal["debug", "info", "warning", "error"]
RequestLogLevel = Annotated[int, Meta(ge=0, le=3)]

MODEL, COMPUTE, MEMORY, SCHEDULING = "model", "compute", "memory", "scheduling"
SPECULATION, PARALLELISM, TIERS, DISAGGREGATION = "speculation", "scale-out", "cache tiers", "disaggregation"
LORA = "LoRA"
ROLLOUTS = "reinforcement learning"
IMAGES, API, OPERATIONS, ALWAYS_ON = "images", "API", "operations", "always on (accepted for SGLang's launch scripts)"
NETWORK, LOGS = "TLS, CORS and proxies", "logs and traces"


def setting(group: str, default: Any, help: str, *, alias: str = "", unit: str | None = None) -> Any:
    """`alias` lists other spellings. `unit` is the placeholder; TOKENS and BYTES take suffixes, as in 32k or 4GiB."""
    about = {"group": group, "help": help, "aliases": alias.split(), "unit": unit}
    return field(default=default, repr=unit != "KEY", metadata=about)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class KvEventsConfig(msgspec.Struct, frozen=True):
    publisher: Literal["null", "zmq"] = "null"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    bind: bool | None = None
    buffer_steps: Count = 10_000
    hwm: Count = 100_000
    max_queue_size: Count = 100_000
    topic: str = ""
    format: Literal["default", "dynamo"] = "default"


class MediaLimits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """No request may hold video or audio, so any limit on those holds."""

    image: Annotated[int, Meta(ge=0, le=2**16)] = DEFAULT_MOST_IMAGES
    video: int = 0
    audio: int = 0


class MediaProcessing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    image: dict[str, Any] = {}
    video: dict[str, Any] = {}
    audio: dict[str, Any] = {}


Quantization = Literal[
    "int8", "fp8", "awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors", "w8a8_int8",
    "w8a8_fp8", "modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed", "petit_nvfp4", "mxfp4", "gguf", "unquant",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Config:
    model_path: str = setting(MODEL, "", "a hub name, a folder or a GGUF file", alias="--model", unit="MODEL")
    tokenizer_path: str | None = setting(MODEL, None, "where the tokenizer is (default: the model)", unit="MODEL")
    served_model_name: str | None = setting(MODEL, None, "the name clients see (default: the model)", unit="NAME")
    revision: str | None = setting(MODEL, None, "a branch, tag or commit on the hub", unit="REV")
    download_dir: str | None = setting(MODEL, None, "the download cache (default: Hugging Face's)", unit="DIR")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = setting(
        MODEL, "auto", "the weights' type; auto is the checkpoint's, but float16 for a float32 encoder"
    )
    quantization: Quantization | None = setting(
        MODEL, None, "int8 and fp8 round unquantized weights as they load; other values only name the checkpoint's"
    )
    context_length: Count | None = setting(MODEL, None, "prompt + output (default: the model's)", unit="TOKENS")
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = setting(
        MODEL, "auto", "auto also reads .bin and GGUF files; dummy makes random weights"
    )
    model_impl: Literal["auto", "native", "sglang", "transformers"] = setting(
        MODEL, "auto", "whose model code runs; auto takes transformers' for an architecture that we lack"
    )
    is_embedding: bool = setting(MODEL, False, "a decoder embeds text, and generates none; encoders need no flag")
    json_model_override_args: dict[str, Any] | None = setting(MODEL, None, "laid over config.json", unit="JSON")
    trust_remote_code: bool = setting(MODEL, False, "run the model's own Python code, but only where we have none")

    device: Literal["auto", "cpu", "cuda"] = setting(COMPUTE, "auto", "where the model runs; auto prefers a GPU")
    base_gpu_id: Annotated[int, Meta(ge=0, le=1023)] = setting(COMPUTE, 0, "the first GPU to use", unit="N")
    kernel_backend: Literal["auto", "cpu", "cuda", "reference"] = setting(
        COMPUTE, "auto", "cpu and cuda are our kernels, reference is plain PyTorch"
    )
    attention_backend: Literal["auto", "flashinfer", "triton"] = setting(
        COMPUTE, "auto", "the cuda back end's attention; auto is flashinfer where it has the model's shape"
    )
    disable_cuda_graph: bool = setting(COMPUTE, False, "launch each kernel of a step, instead of graphs")
    disable_fast_paths: list[FastPath] | None = setting(
        COMPUTE, None, "on a GPU, take the plain path instead of these, which /server_info names", unit="NAME"
    )
    disable_overlap_schedule: bool = setting(COMPUTE, False, "plan a step only once the last one has finished")
    cpu_threads: Annotated[int, Meta(ge=1, le=1024)] | None = setting(
        COMPUTE, None, "compute threads (default: the CPUs that this process may use)", unit="N"
    )
    cpu_isa: Literal["auto", "avx512", "avx2", "portable"] = setting(COMPUTE, "auto", "the vector instructions to use")
    enable_deterministic_inference: bool = setting(
        COMPUTE, False, "make output independent of load on a GPU, as it always is on the cpu back end"
    )

    memory_budget: Bytes | None = setting(
        MEMORY, None, "weights + pools (default: pools get 25% of available memory, or 90% of a GPU's)", unit="BYTES"
    )
    min_free_memory: Bytes | None = setting(
        MEMORY, None, "keep so much of each device free for other programs, by shrinking the pools", unit="BYTES"
    )
    mem_fraction_static: Annotated[float, Meta(gt=0, le=1)] | None = setting(
        MEMORY, None, "the same budget, as a share of the available memory", unit="SHARE"
    )
    max_total_tokens: Count | None = setting(MEMORY, None, "the KV pool's size", unit="TOKENS")
    page_size: Annotated[int, Meta(ge=1, le=1024)] = setting(MEMORY, 16, "tokens in a KV page", unit="N")
    max_mamba_cache_size: Count | None = setting(MEMORY, None, "recurrent states, live and cached", unit="N")
    mamba_full_memory_ratio: Annotated[float, Meta(gt=0, le=1000)] | None = setting(
        MEMORY, None, "the states' memory over the KV pool's (default: 0.9)", unit="RATIO"
    )
    swa_full_tokens_ratio: Annotated[float, Meta(gt=0, le=1)] | None = setting(
        MEMORY, None, "the windowed layers' tokens over the KV pool's (default: follows the load)", unit="RATIO"
    )
    disable_hybrid_swa_memory: bool = setting(MEMORY, False, "windowed layers keep every token, in the KV pool")
    kv_cache_dtype: Literal["auto", "bfloat16", "bf16", "float16", "int16", "float32", "fp8_e4m3"] = setting(
        MEMORY, "auto", "how KV is stored; auto is as wide as the weights"
    )
    sleep_after_idle: Seconds | None = setting(
        MEMORY, None, "give weights and pools back when idle this long; a request wakes the model", unit="SECONDS"
    )
    tenant_dwell: Seconds = setting(
        MEMORY, 5.0, "with several models, how long one keeps its memory before another may take it", unit="SECONDS"
    )
    disable_radix_cache: bool = setting(MEMORY, False, "never reuse a prefix")

    chunked_prefill_size: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = setting(
        SCHEDULING,
        None,
        "prompt tokens in one step; -1 is the context length (default: 512, and 2048 to 8192 on a GPU)",
        unit="TOKENS",
    )
    target_itl_ms: Seconds | None = setting(
        SCHEDULING, None, "shrink prefill chunks to keep this gap between streamed tokens", unit="MS"
    )
    max_running_requests: Annotated[int, Meta(ge=1, le=65536)] = setting(
        SCHEDULING, 256, "sequences admitted at once", unit="N"
    )
    max_queued_requests: Count = setting(SCHEDULING, 4096, "waiting sequences; more get a 503", unit="N")
    max_queued_tokens: Count = setting(SCHEDULING, 2**24, "waiting prompt tokens; more get a 503", unit="TOKENS")
    admission: Literal["ledger", "strict"] = setting(
        SCHEDULING, "ledger", "strict commits prompt + output limit, and never retracts"
    )
    schedule_policy: Literal["fcfs", "lpm"] = setting(SCHEDULING, "fcfs", "by arrival, or longest cached prefix first")
    schedule_low_priority_values_first: bool = setting(SCHEDULING, False, "a smaller `priority` runs first")
    default_priority_value: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] = setting(
        SCHEDULING, 0, "the `priority` of a request that gives none", unit="N"
    )
    schedule_aging_timeout: Seconds = setting(
        SCHEDULING, 30.0, "nothing overtakes a request that has waited this long", unit="SECONDS"
    )

    speculative_algorithm: Literal["NGRAM", "STANDALONE", "EAGLE3", "NEXTN", "EAGLE"] | None = setting(
        SPECULATION,
        None,
        "what proposes tokens: earlier text, a smaller model, a separate head, or (the last two) the model's own head",
        alias="--speculative-algo",
    )
    speculative_draft_model_path: str | None = setting(
        SPECULATION, None, "the smaller model or the head", alias="--speculative-draft-model", unit="MODEL"
    )
    speculative_num_steps: Annotated[int, Meta(ge=1, le=MAX_DRAFT_DEPTH)] | None = setting(
        SPECULATION, None, "proposals in a step (default: adapts to acceptance and load)", unit="N"
    )
    speculative_num_draft_tokens: Annotated[int, Meta(ge=2, le=2**31 - 1)] | None = setting(
        SPECULATION, None, "tokens verified in a step: `--speculative-num-steps` + 1", unit="N"
    )
    speculative_eagle_topk: Count | None = setting(SPECULATION, None, "always 1: proposals form a chain", unit="N")

    dp_size: Ranks = setting(
        PARALLELISM, 1, "replicas, each with its cache", alias="--dp --data-parallel-size", unit="N"
    )
    tp_size: Ranks = setting(
        PARALLELISM, 1, "ranks that share each layer", alias="--tp --tensor-parallel-size", unit="N"
    )
    tp_shards: Ranks | None = setting(
        PARALLELISM,
        None,
        "parts of each layer, which decide the bits; a rank may hold several (default: --tp-size)",
        unit="N",
    )
    rank_tp_ratio: str | None = setting(
        PARALLELISM, None, "each TP rank's share; or auto, by memory; or auto-performance, by speed", unit="N,N"
    )
    rank_gpu_id: str | None = setting(PARALLELISM, None, "each rank's GPU, on its node", unit="N,N")
    rank_gpu_memory_mib: str | None = setting(PARALLELISM, None, "each rank's --memory-budget, in MiB", unit="N,N")
    enable_phase_flip: bool = setting(PARALLELISM, False, "run the TP ranks as a pipeline while that is faster")
    phase_flip_policy: Literal["auto", "manual"] = setting(
        PARALLELISM, "auto", "auto flips by measured costs; manual only on POST /phase_flip"
    )
    ep_size: Ranks = setting(
        PARALLELISM, 1, "shares of the experts; it divides --tp-size", alias="--ep --expert-parallel-size", unit="N"
    )
    pp_size: Ranks = setting(PARALLELISM, 1, "pipeline stages", alias="--pp --pipeline-parallel-size", unit="N")
    pp_layer_partition: str | None = setting(PARALLELISM, None, "layers in each stage (default: planned)", unit="N,N")
    enable_dp_attention: bool = setting(PARALLELISM, False, "--dp-size counts attention groups inside the TP group")
    attn_dp_size: Ranks = setting(
        PARALLELISM, 1, "the same, in one flag", alias="--attention-data-parallel-size", unit="N"
    )
    load_balance_method: Literal[
        "auto", "cache_aware", "round_robin", "total_requests", "total_tokens", "follow_bootstrap_room"
    ] = setting(PARALLELISM, "auto", "which rank gets a request; auto is cache_aware")
    max_replica_restarts: Annotated[int, Meta(ge=0, le=10**6)] = setting(
        PARALLELISM, 25, "of each failed replica within 10 minutes; 0 never restarts one", unit="N"
    )
    replica_wait_timeout: Seconds = setting(
        PARALLELISM, 300.0, "how long a request may wait for a replica to restart", unit="SECONDS"
    )
    nnodes: Ranks = setting(PARALLELISM, 1, "machines; each runs this command with its --node-rank", unit="N")
    node_rank: Annotated[int, Meta(ge=0, le=1023)] = setting(PARALLELISM, 0, "node 0 serves the API", unit="N")
    dist_init_addr: str | None = setting(
        PARALLELISM, None, "where the nodes meet, on node 0", alias="--nccl-init-addr", unit="HOST:PORT"
    )
    dist_timeout: Seconds = setting(PARALLELISM, 300.0, "how long a rank or trainer may be silent", unit="SECONDS")
    cluster_secret: str | None = setting(
        PARALLELISM, None, "shared by nodes, and by prefill and decode (or LEDGERSERVE_CLUSTER_SECRET)", unit="KEY"
    )
    cluster_secret_file: str | None = setting(PARALLELISM, None, "a file that holds it", unit="FILE")
    kv_events_config: KvEventsConfig | None = setting(PARALLELISM, None, "publish the cache's changes", unit="JSON")

    enable_hierarchical_cache: bool = setting(
        TIERS, False, "keep the cache in host memory too", alias="--enable-hicache"
    )
    hicache_ratio: Annotated[float, Meta(gt=0, le=1e6)] | None = setting(
        TIERS, None, "the host pool over the device's (default: 2, within half of the available memory)", unit="RATIO"
    )
    hicache_size: Annotated[float, Meta(ge=0, le=1e9)] = setting(TIERS, 0.0, "each rank's host pool instead", unit="GB")
    hicache_storage_backend: Literal["file"] | None = setting(TIERS, None, "keep the cache on disk too")
    hicache_storage_dir: str | None = setting(TIERS, None, "its folder (default: ~/.cache/ledgerserve/kv)", unit="DIR")
    hicache_storage_size: Bytes | None = setting(TIERS, None, "the folder's cap (default: 16GiB)", unit="BYTES")

    disaggregation_mode: Literal["null", "prefill", "decode"] = setting(DISAGGREGATION, "null", "this server's side")
    disaggregation_bootstrap_port: Annotated[int, Meta(ge=0, le=65535)] = setting(
        DISAGGREGATION, 8998, "on the prefill server; 0 picks a free one", unit="PORT"
    )
    disaggregation_transfer_backend: Literal["tcp", "nixl"] = setting(DISAGGREGATION, "tcp", "what carries the KV")
    disaggregation_allowed_hosts: str | None = setting(
        DISAGGREGATION,
        None,
        "the prefill hosts and networks that decode may connect to (default: any)",
        unit="HOST,CIDR",
    )
    disaggregation_timeout: Seconds = setting(DISAGGREGATION, 300.0, "how long a KV transfer may take", unit="SECONDS")
    disaggregation_decode_enable_radix_cache: bool = setting(
        DISAGGREGATION, False, "decode keeps a prefix cache, and asks only for what it lacks"
    )
    disaggregation_decode_enable_offload_kvcache: bool = setting(
        DISAGGREGATION, False, "decode writes its answers to the storage tier, for prefill to reuse"
    )

    enable_lora: bool = setting(LORA, False, "serve adapters beside the model; --lora-paths implies it")
    lora_paths: list[AdapterSource] | None = setting(
        LORA, None, "each as PATH, NAME=PATH, or JSON with lora_name, lora_path and pinned", unit="ADAPTER"
    )
    max_lora_rank: Annotated[int, Meta(ge=1, le=1024)] | None = setting(
        LORA, None, "the largest rank that a slot holds (default: the largest in --lora-paths)", unit="N"
    )
    lora_target_modules: list[str] | None = setting(
        LORA, None, "the modules that a slot covers, as q_proj, or all (default: those in --lora-paths)", unit="MODULE"
    )
    max_loras_per_batch: Annotated[int, Meta(ge=1, le=1024)] = setting(
        LORA, 8, "adapter slots: the adapters that run at once; the base model needs none", unit="N"
    )
    lora_eviction_policy: Literal["lru", "fifo"] = setting(LORA, "lru", "which idle adapter gives up its slot")
    lora_drain_wait_threshold: Annotated[float, Meta(ge=0, le=1e9)] = setting(
        LORA, 0.0, "how long adapters that have a slot may overtake a request that waits for one", unit="SECONDS"
    )
    max_loaded_loras: Count | None = setting(
        LORA, None, "adapters that keep their copy; others are read again from their path (default: all)", unit="N"
    )
    lora_storage_dir: str | None = setting(
        LORA, None, "where the server's copies of adapters go (default: the temporary folder)", unit="DIR"
    )

    logprobs_after_temperature: bool = setting(
        ROLLOUTS, False, "output logprobs come after penalties, masks and temperature, as SGLang's do"
    )
    enable_return_routed_experts: bool = setting(
        ROLLOUTS, False, "keep each token's experts beside its KV, for `return_routed_experts`"
    )

    weight_version: str = setting(ROLLOUTS, "default", "what replies call the first weights", unit="NAME")
    weight_update_allowed_hosts: str | None = setting(
        ROLLOUTS, None, "the hosts and networks, besides loopback, where a trainer may be", unit="HOST,CIDR"
    )
    enable_weights_cpu_backup: bool = setting(
        ROLLOUTS, False, "releasing the weights keeps a copy to wake with: in host memory, or for a CPU in TMPDIR"
    )

    enable_multimodal: bool = setting(IMAGES, False, "refuse to start unless the model can take images")
    limit_mm_data_per_request: MediaLimits | None = setting(
        IMAGES,
        None,
        f'as in {{"image": 4}} (default: {DEFAULT_MOST_IMAGES}); 0 leaves the vision tower out',
        unit="JSON",
    )
    mm_process_config: MediaProcessing | None = setting(
        IMAGES, None, 'settings of the image processor, as in {"image": {"max_pixels": 1048576}}', unit="JSON"
    )
    allowed_media_domains: list[str] | None = setting(
        IMAGES, None, "the hosts that images may be fetched from (default: none, so only data URLs)", unit="HOST"
    )
    media_url_max_file_size_mb: Annotated[int, Meta(ge=1, le=1024)] = setting(
        IMAGES, 64, "the largest file to fetch", unit="MIB"
    )
    max_queued_image_bytes: Bytes = setting(
        IMAGES, 2**30, "the decoded images of all open requests; more get a 503", unit="BYTES"
    )

    host: str = setting(API, "127.0.0.1", "the address to listen on", unit="HOST")
    port: Annotated[int, Meta(ge=0, le=65535)] = setting(API, 30000, "0 picks a free one", unit="PORT")
    tokenizer_worker_num: Annotated[int, Meta(ge=1, le=256)] = setting(
        API, 1, "processes that serve HTTP, tokenize and detokenize", unit="N"
    )
    api_key: str | None = setting(
        API, None, "required on every route but health and metrics (or LEDGERSERVE_API_KEY)", unit="KEY"
    )
    api_key_file: str | None = setting(API, None, "a file that holds it", unit="FILE")
    admin_api_key: str | None = setting(
        API, None, "the only key that may flush, abort, pause and resize (or LEDGERSERVE_ADMIN_API_KEY)", unit="KEY"
    )
    admin_api_key_file: str | None = setting(API, None, "a file that holds it", unit="FILE")
    chat_template: str | None = setting(
        API, None, "a Jinja file to use in place of the model's, or a built-in name such as chatml", unit="FILE"
    )
    hf_chat_template_name: str | None = setting(API, None, "which of the model's several templates", unit="NAME")
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        API, None, "template variables that a request may override", unit="JSON"
    )
    sampling_defaults: Literal["model", "openai"] = setting(
        API, "model", "where chat takes unset sampling fields from; model is generation_config.json"
    )
    tool_call_parser: ToolCallParser = setting(API, "auto", "the format of the model's tool calls")
    reasoning_parser: ReasoningParser = setting(API, "auto", "the format of the model's reasoning")
    allow_auto_truncate: bool = setting(
        API, False, "lower an output limit, or cut an input to embed, that does not fit"
    )
    incremental_streaming_output: bool = setting(API, False, "/generate streams deltas, not the text so far")
    stream_interval: Annotated[int, Meta(ge=1, le=2**16)] = setting(
        API, 1, "the fewest tokens in a streamed chunk, but for the last", unit="N"
    )
    stream_response_default_include_usage: bool = setting(API, False, "OpenAI streams end with usage, even unasked")
    stream_keep_alive: Seconds = setting(API, 10.0, "the longest silence in a streamed reply", unit="SECONDS")
    random_seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = setting(
        API, None, "seeds the seeds of requests that bring none, and dummy weights", unit="N"
    )

    ssl_certfile: str | None = setting(NETWORK, None, "serve HTTPS with this PEM certificate and chain", unit="FILE")
    ssl_keyfile: str | None = setting(NETWORK, None, "its key (default: in the same file)", unit="FILE")
    ssl_keyfile_password: str | None = setting(NETWORK, None, "for an encrypted key", unit="KEY")
    ssl_ca_certs: str | None = setting(NETWORK, None, "the authorities of clients' certificates", unit="FILE")
    ssl_cert_reqs: Annotated[int, Meta(ge=0, le=2)] = setting(
        NETWORK, 0, "1 checks a client's certificate if it has one, and 2 demands one", unit="N"
    )
    enable_ssl_refresh: bool = setting(NETWORK, False, "load those files again when they change")
    allowed_origins: list[str] | None = setting(
        NETWORK, None, "the sites whose pages may call the server, or * (default: none)", unit="ORIGIN"
    )
    allowed_methods: list[str] | None = setting(NETWORK, None, "what they may use (default: any)", unit="METHOD")
    allowed_headers: list[str] | None = setting(NETWORK, None, "what they may send (default: any)", unit="HEADER")
    allow_credentials: bool = setting(NETWORK, False, "they may send cookies and client certificates")
    fastapi_root_path: str = setting(
        NETWORK, "", "the prefix under which a proxy shows the server", alias="--root-path", unit="PATH"
    )

    watchdog_timeout: Seconds = setting(
        OPERATIONS, 300.0, "exit if work is pending and no step finishes for this long", unit="SECONDS"
    )
    pause_timeout: Seconds = setting(OPERATIONS, 3600.0, "how long a pause holds off the watchdog", unit="SECONDS")
    load_timeout: Seconds = setting(
        OPERATIONS, 1800.0, "how long waking, or loading the tokenizer or new weights, may take", unit="SECONDS"
    )
    drain_delay: Annotated[float, Meta(ge=0, le=1e9)] = setting(
        OPERATIONS, 0.0, "how long after SIGTERM the server still takes requests, while /ready fails", unit="SECONDS"
    )
    drain_timeout: Seconds = setting(OPERATIONS, 30.0, "how long open requests get after that", unit="SECONDS")

    log_level: LogLevel = setting(LOGS, "info", "the least that is logged")
    log_level_http: LogLevel | None = setting(
        LOGS, None, "the same for the access log; warning keeps only failures (default: `--log-level`)"
    )
    uvicorn_access_log_exclude_prefixes: list[str] | None = setting(
        LOGS, None, "paths that are logged only when they fail, such as /health /metrics", unit="PREFIX"
    )
    log_requests: bool = setting(LOGS, False, "log each prompt when it arrives and when it ends")
    log_requests_level: RequestLogLevel = setting(
        LOGS, 2, "0 has counts and times, 1 adds sampling settings, 2 the text cut short, and 3 all of it", unit="N"
    )
    log_requests_format: Literal["text", "json"] = setting(LOGS, "text", "of those lines")
    log_requests_target: list[str] | None = setting(
        LOGS, None, "stdout, and folders that get a new file each hour (default: stdout)", unit="TARGET"
    )
    enable_trace: bool = setting(LOGS, False, "send OpenTelemetry spans; it needs the `tracing` extra")
    otlp_traces_endpoint: str | None = setting(
        LOGS, None, "the collector; naming one enables traces (default: localhost:4317)", unit="HOST:PORT"
    )
    otlp_service_name: str | None = setting(LOGS, None, "the service in traces (default: ledgerserve)", unit="NAME")

    enable_mixed_chunk: bool = setting(ALWAYS_ON, True, "prefill and decode share a step")
    lora_strict_loading: bool = setting(ALWAYS_ON, True, "an adapter with a tensor that cannot be used is refused")
    enable_metrics: bool = setting(ALWAYS_ON, True, "/metrics is served")
    enable_fp32_lm_head: bool = setting(ALWAYS_ON, True, "logits are float32")
    collect_tokens_histogram: bool = setting(ALWAYS_ON, True, "/metrics has the lengths of prompts and outputs")
    enable_cache_report: bool = setting(ALWAYS_ON, True, "usage reports cached tokens")
    enable_priority_scheduling: bool = setting(ALWAYS_ON, True, "a request's `priority` counts")

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path

    def gpu_of(self, rank_info: RankInfo) -> int:
        """For the user's own config. A rank's has its GPU as `base_gpu_id`."""
        gpus = numbers_in(self.rank_gpu_id)
        return gpus[rank_info.rank] if gpus else self.base_gpu_id + rank_info.local

    @property
    def topology(self) -> Topology:
        """Outside this package, it stands for the flags that it is made of."""
        replicas, groups = self.dp_size, self.attn_dp_size
        if self.enable_dp_attention and groups in (1, replicas):
            replicas, groups = 1, replicas
        return Topology(
            replicas=replicas,
            stages=self.pp_size,
            tp_size=self.tp_size,
            attention_groups=groups,
            expert_groups=self.ep_size,
            nodes=self.nnodes,
            stage_layers=numbers_in(self.pp_layer_partition),
            shards=self.tp_shards or 0,
            flips=self.enable_phase_flip,
        )

    @property
    def uses_radix_cache(self) -> bool:
        off_for_decode = self.disaggregation_mode == "decode" and not self.disaggregation_decode_enable_radix_cache
        return not (self.disable_radix_cache or off_for_decode)

    @property
    def fetches_from_storage(self) -> bool:
        return self.hicache_storage_backend is not None and self.uses_radix_cache

    @property
    def stores_to_storage(self) -> bool:
        wanted = self.disaggregation_mode != "decode" or self.disaggregation_decode_enable_offload_kvcache
        return self.hicache_storage_backend is not None and wanted

    @property
    def adapter_slots(self) -> int:
        return self.max_loras_per_batch if self.enable_lora else 0

    @property
    def most_images(self) -> int:
        return (self.limit_mm_data_per_request or MediaLimits()).image

    @property
    def image_flag(self) -> str | None:
        """One that was given and that only a model which takes images can honour."""
        if self.mm_process_config and self.mm_process_config.image:
            return "--mm-process-config"
        return "--enable-multimodal" if self.enable_multimodal else None

    @property
    def has_peers(self) -> bool:
        return self.nnodes > 1 or self.disaggregation_mode != "null"

    @property
    def uses_copies(self) -> bool:
        tiers = self.enable_hierarchical_cache or self.hicache_storage_backend is not None
        return tiers or self.disaggregation_mode != "null"

    @property
    def names_kv(self) -> bool:
        """Whether KV leaves the server, and so needs to be told apart by the weights that made it."""
        return self.hicache_storage_backend is not None or self.disaggregation_mode != "null"

    @property
    def uses_mtp_head(self) -> bool:
        return self.speculative_algorithm in ("NEXTN", "EAGLE")

    @property
    def drafts_with_head(self) -> bool:
        """Whether the drafter reads the model's hidden states."""
        return self.uses_mtp_head or self.speculative_algorithm == "EAGLE3"

    @property
    def drafts_with_kv(self) -> bool:
        return self.speculative_algorithm not in (None, "NGRAM")

    @property
    def most_proposals(self) -> int:
        """In one step, over all its rows."""
        if self.speculative_algorithm is None:
            return 0
        if self.speculative_num_steps:
            return self.speculative_num_steps * self.max_running_requests
        return min(MAX_DRAFT_DEPTH * self.max_running_requests, _MOST_ADAPTIVE_PROPOSALS)

    @property
    def decode_lead(self) -> int:
        """How far a decode can be ahead of its confirmed tokens: steps in flight, and proposals that a state lacks."""
        depth = (self.speculative_num_steps or MAX_DRAFT_DEPTH) if self.speculative_algorithm else 0
        return 4 + 2 * depth

    @property
    def keeps_snapshots(self) -> bool:
        return self.uses_radix_cache or self.stores_to_storage

    @property
    def kv_events(self) -> KvEventsConfig | None:
        """None unless they are published."""
        return self.kv_events_config if self.kv_events_config and self.kv_events_config.publisher == "zmq" else None

    def chunk_tokens(self, context_length: int) -> int:
        """The most prompt tokens in one step. Each running sequence may add one more token."""
        return context_length if self.chunked_prefill_size == -1 else self.chunked_prefill_size or CPU_CHUNK_TOKENS

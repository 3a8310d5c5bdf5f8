"""Plans a worker's memory, loads its models and allocates its pools."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from torch import Tensor

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.architectures.vision.reader import without_vision
from ledgerserve.config.fast_paths import fallback_warning
from ledgerserve.config.settings import CPU_CHUNK_TOKENS, Config
from ledgerserve.model_executor.backends.base import Backend, is_out_of_memory
from ledgerserve.model_executor.backends.choice import choose_backend
from ledgerserve.model_executor.backends.ops import RunPass
from ledgerserve.model_executor.distributed.context import ParallelContext
from ledgerserve.model_executor.drafters.base import Drafter
from ledgerserve.model_executor.drafters.capture import Capture
from ledgerserve.model_executor.drafters.choice import choose_drafter
from ledgerserve.model_executor.flip.area import Areas
from ledgerserve.model_executor.flip.transit import Transit
from ledgerserve.model_executor.host_memory import return_freed_memory
from ledgerserve.model_executor.lora.slots import WorkerAdapters
from ledgerserve.model_executor.memory_plan import (
    Needs,
    image_bytes,
    logits_slice_rows,
    plan_pools,
    step_bytes,
    tower_crowds_out_text,
)
from ledgerserve.model_executor.model import Model
from ledgerserve.model_executor.model_source import Folders, ModelSource, open_model
from ledgerserve.model_executor.pooling.pooler import Pooler
from ledgerserve.model_executor.routed_experts import RoutedExperts
from ledgerserve.model_executor.sampling.grammars import Grammars
from ledgerserve.model_executor.sampling.sampler import Sampler
from ledgerserve.model_executor.slots import Slots
from ledgerserve.model_executor.vision.encoder import ImageEncoder, compile_model
from ledgerserve.model_executor.vision.placement import Placement
from ledgerserve.model_executor.weights.checkpoint import Progress
from ledgerserve.model_executor.weights.weight import Encoding
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.groups import FULL, WINDOW, Exchange, PoolSizes
from ledgerserve.protocol.messages import WorkerInfo

if TYPE_CHECKING:
    from ledgerserve.model_executor.fallback.source import TransformersSource

_NO_ROOM_FOR_TOWER = (
    "The vision tower does not fit beside the model and its KV pool. Give the server more memory; "
    "with --enable-multimodal, it keeps the tower or says how much is missing."
)


class Role(NamedTuple):
    """A worker's part in a step. With the phase flip, it has one for each layout."""

    run: RunPass
    head: Any  # Unless a later stage goes on.
    capture: Capture
    is_first: bool


class FlipParts(NamedTuple):
    role: Role  # In PP, which is the layout that loading leaves.
    memory: tuple[Areas, Tensor, Transit]


@dataclass(frozen=True)
class Loaded:
    spec: ModelSpec  # Without the vision tower, if that was left out.
    backends: list[Backend[Any, Any]]  # The target's, then the draft model's if there is one.
    model: Model[Any, Any]
    role: Role
    flipping: FlipParts | None
    drafter: Drafter | None
    grammars: Grammars
    slots: Slots
    sampler: Sampler
    slice_rows: int  # Of logits.
    info: WorkerInfo
    encodings: dict[str, Encoding]  # Of the target's quantized matrices, by name.
    weight_bytes: int  # Of the target's checkpoint.
    pooler: Pooler | None  # With the last layer of a model that pools.
    images: ImageEncoder | None
    experts: RoutedExperts | None


class Outline(NamedTuple):
    """A worker before any of its weights are read."""

    spec: ModelSpec
    backends: list[Backend[Any, Any]]
    source: "ModelSource | TransformersSource"
    drafter: Drafter | None
    captures: list[Capture]  # For each layout.
    adapters: WorkerAdapters[Any, Any] | None
    experts: RoutedExperts | None
    needs: Needs  # Only the loaded model shows how its weights are padded and, on a GPU, what a step takes.
    available: int
    warnings: list[str]


def outline_worker(config: Config, spec: ModelSpec, folders: Folders, parallel: ParallelContext) -> Outline:
    backend, warnings = choose_backend(config, spec)
    source = open_model(config, spec, folders.model)
    spec = msgspec.structs.replace(spec, vision=source.vision, no_vision=source.no_vision)
    drafter, captured_layers = choose_drafter(config, spec, backend.name, folders, parallel)
    shards = [spec.shard, spec.shard.piped] if spec.shard.grid else [spec.shard]
    captures = [Capture(config, msgspec.structs.replace(spec, shard=shard), captured_layers) for shard in shards]
    weight_bytes = source.weight_bytes(backend)
    share = None if backend.dedicated_memory else parallel.host_bytes
    available = backend.available_bytes() - (config.min_free_memory or 0) if share is None else share
    backends = [backend, *([drafter.backend] if drafter and drafter.backend else [])]
    needs = _needs(config, spec, backend, weight_bytes + sum(capture.bytes for capture in captures), drafter)
    experts = (
        RoutedExperts(config, spec, backend, parallel.collectives) if config.enable_return_routed_experts else None
    )
    needs = experts.beside(needs) if experts else needs
    adapters = WorkerAdapters(config, spec, backend, source.pieces) if config.enable_lora else None
    needs = replace(needs, fixed_bytes=constant_bytes(backends), adapter_bytes=adapters.nbytes if adapters else 0)
    if spec.vision and not config.image_flag:
        text = without_vision(spec, _NO_ROOM_FOR_TOWER, config)
        tower = weight_bytes - open_model(config, text, folders.model).weight_bytes(backend)
        if tower_crowds_out_text(config, spec, needs, tower, available):
            return outline_worker(config, text, folders, parallel)
    return Outline(spec, backends, source, drafter, captures, adapters, experts, needs, available, warnings)


def load(config: Config, spec: ModelSpec, folders: Folders, progress: Progress, parallel: ParallelContext) -> Loaded:
    with _refusing_if_out_of_memory():
        spec, backends, source, drafter, captures, adapters, experts, needs, available, warnings = outline_worker(
            config, spec, folders, parallel
        )
        backend = backends[0]
        slice_rows = logits_slice_rows(spec.vocab_size, dedicated=backend.dedicated_memory)
        plan_pools(config, needs, available, spec.context_length)  # To refuse early.
        if parallel.collectives:
            backend.work_with(parallel.collectives)
        grammars = Grammars(folders.tokenizer, spec)
        model = source.load(backend, progress, parallel.collectives, captures[0].allocate(backend), adapters)
        drafting = drafter.load(model, progress) if drafter else 0
        measured = backend.measure_step(model.forward, model.head, slice_rows) if model.forward else None
        piped = transit = None
        if model.flipping:
            piped = model.flipping.load_piped(captures[1].allocate(backend))
            transit = Transit.reserve(backend, spec, config.page_size)
            if piped.forward and (more := backend.measure_step(piped.forward, None, 0)):
                measured = (measured or 0) + more
        if measured is not None:
            needs = replace(needs, step_bytes=measured + drafting + image_bytes(spec)[1])
        needs = replace(needs, fixed_bytes=max(constant_bytes(backends) - needs.weight_bytes - needs.adapter_bytes, 0))
        pools = plan_pools(config, needs, available, spec.context_length)
        for group in spec.groups:
            backend.allocate_kv(pools[group], group)
        if pools.states:
            backend.allocate_states(pools.states)
        run, flipping = parallel.around(compile_model(model, backend)), None
        images = ImageEncoder(spec, model.sight, backend) if model.sight else None
        if model.flipping and piped and transit:
            role = Role(
                parallel.around(compile_model(piped, backend)), piped.head, captures[1], spec.shard.grid_rank == 0
            )
            flipping = FlipParts(role, (model.flipping.areas, model.flipping.area, transit))
        longest = min(spec.context_length, backend.most_pages() * config.page_size)  # The pool may grow.
        sizes = config.max_running_requests, longest, config.page_size, len(spec.groups)
        placement = Placement(spec.vision) if spec.vision else None
        slots = Slots(*sizes, states=pools.states > 0, images=placement, adapters=adapters)
        sampler = Sampler(backend, grammars, slots.tokens, spec.vocab_size, tempered=config.logprobs_after_temperature)
        pooler = None
        if spec.pooling and spec.own_layers.stop == len(spec.layers):
            pooler = Pooler(spec, backend, run, backend.compile(model.stages) if model.stages else None)
        if drafter:
            drafter.start(pools.pages, slots, sampler)
            warnings += drafter.warnings
    if not spec.pooling and (refusal := grammars.refusal()):
        warnings.append(refusal)
    return_freed_memory()
    info = _info(config, spec, backends, needs, pools, [*warnings, *spec.warnings, *source.warnings])
    info.tower, info.no_tower = spec.vision.shape(spec.hidden_size) if spec.vision else None, spec.no_vision
    return Loaded(
        spec,
        backends,
        model,
        Role(run, model.head, captures[0], spec.own_layers.start == 0),
        flipping,
        drafter,
        grammars,
        slots,
        sampler,
        slice_rows,
        info,
        source.encodings,
        source.weight_bytes(backend),
        pooler,
        images,
        experts,
    )


def constant_bytes(backends: list[Backend[Any, Any]]) -> int:
    return sum(backend.constant_bytes() for backend in backends)


def _needs(
    config: Config, spec: ModelSpec, backend: Backend[Any, Any], weight_bytes: int, drafter: Drafter | None
) -> Needs:
    draft = drafter.needs if drafter else Needs(0, 0, 0)
    measured_later = backend.dedicated_memory and spec.implementation == "native"
    kept_of_images, tower_peak = image_bytes(spec)
    return Needs(
        weight_bytes + draft.weight_bytes + kept_of_images,
        tower_peak + (0 if measured_later else step_bytes(config, spec) + draft.step_bytes),
        backend.group_bytes(FULL) + draft.kv_bytes_per_token,
        4 * spec.state.slot_floats if spec.state else 0,
        backend.dedicated_memory,
        quantized=bool(spec.scheme or spec.rounding(config)),
        window=spec.window,
        window_bytes_per_token=backend.group_bytes(WINDOW),
    )


def _info(
    config: Config,
    spec: ModelSpec,
    backends: list[Backend[Any, Any]],
    needs: Needs,
    pools: PoolSizes,
    warnings: list[str],
) -> WorkerInfo:
    backend = backends[0]
    native = spec.implementation == "native"  # Transformers' code varies with the batch, and reads no placeholders.
    taken, given_up = zip(*(one.fast_paths() for one in backends), strict=True)
    failed = {path: reason for failures in given_up for path, reason in failures.items()}
    return WorkerInfo(
        device=backend.device,
        kernel_backend=backend.name,
        kernel_detail=backend.detail,
        processor=backend.processor,
        attention_backend=backend.attention_backend,
        deterministic=backend.deterministic and native,
        generates=spec.pooling is None,
        dtype=spec.dtype,
        kv_cache_dtype=backend.kv_dtype,
        weight_bytes=needs.weight_bytes,
        kv_bytes_per_token=needs.kv_bytes_per_token,
        kv_pages=pools.pages,
        window=spec.window,
        window_bytes_per_token=needs.window_bytes_per_token,
        window_pages=pools.window_pages,
        exchange=_exchange(config, backends, needs),
        state_bytes=needs.state_bytes,
        state_slots=pools.states,
        steps_in_flight=2 if backend.asynchronous and native and not config.disable_overlap_schedule else 1,
        chunked_prefill_size=config.chunked_prefill_size or CPU_CHUNK_TOKENS,
        fast_paths=sorted(set().union(*taken) - {*failed}),
        failed_fast_paths=failed,
        warnings=warnings + [fallback_warning(*failure) for failure in failed.items()],
    )


def _exchange(config: Config, backends: list[Backend[Any, Any]], needs: Needs) -> Exchange | None:
    if not needs.window or config.swa_full_tokens_ratio or config.max_total_tokens:
        return None
    most = PoolSizes(min(backend.most_pages() for backend in backends), backends[0].most_pages(WINDOW))
    return Exchange(frozenset([needs.unit_bytes(config.page_size)._replace(states=0)]), most)


@contextmanager
def _refusing_if_out_of_memory() -> Iterator[None]:
    """The plan cannot see every limit: there is `ulimit -v`, and other programs may have grown since."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(
            "The system refused the memory for the weights, the pools, a step or the sequences' slots. Lower "
            "--max-total-tokens, --chunked-prefill-size or --max-running-requests, free some memory, or check "
            "`ulimit -v`."
        ) from error

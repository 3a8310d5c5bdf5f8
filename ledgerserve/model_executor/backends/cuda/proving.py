"""Opens the back end with only those kernels that agree with `reference` on this device, in this model's shapes.

Graphs and collectives need the loaded model and the other ranks, so the back end tries those when it meets them.
"""

import gc
from collections.abc import Iterator
from functools import partial

import torch
from msgspec.structs import replace

from ledgerserve.architectures.layers import AttentionSpec, DeltaNetSpec, LatentSpec, Layer, RecurrentSpec, Routing
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.fast_paths import FastPath
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.cuda.backend import CudaBackend
from ledgerserve.model_executor.backends.cuda.device import Device
from ledgerserve.model_executor.backends.cuda.fast_paths import FastPaths, TrialError, on_trial
from ledgerserve.model_executor.backends.cuda.kernels.experts import LARGE_TILE_PAIRS
from ledgerserve.model_executor.backends.cuda.kernels.linear import LARGE_TILE_ROWS
from ledgerserve.model_executor.backends.cuda.path_choice import (
    flashinfer_layers,
    least_fa3_tokens,
    refuse_flashinfer,
    suitable_paths,
)
from ledgerserve.model_executor.backends.cuda.tables import LEAST_SPLIT_KEYS
from ledgerserve.model_executor.backends.cuda.toolkit import prepare_builds
from ledgerserve.model_executor.backends.reference import ReferenceBackend
from ledgerserve.model_executor.backends.trials import latent, operations
from ledgerserve.model_executor.backends.trials.trial import Operation, Trial, worst_row
from ledgerserve.model_executor.weights.weight import Encoding
from ledgerserve.protocol.errors import ConfigError

# Far above rounding, which must never keep a server from starting, and far below what a fault does.
_LIMITS, _FP8_LIMIT = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.1}, 0.25
_SPLIT_ROW = 2 * LEAST_SPLIT_KEYS + 5
_TRIAL_CONTEXT, _TRIAL_BUDGET = 2**14, 64

_verdicts: dict[tuple[Device, str], str | None] = {}  # A rank opens its back end more than once.


def proved_backend(config: Config, spec: ModelSpec, device: Device) -> tuple[CudaBackend, list[str]]:
    """Also gives the warnings that the user must see."""
    suitable, warnings = suitable_paths(config, spec, device)
    prover = _Prover(config, spec, device, FastPaths(suitable))
    flaw = prepare_builds() if "flashinfer" in suitable else None  # Before the import, which reads the environment.
    prover.prove_kernels()
    if reason := prover.paths.failed.get("flashinfer"):
        prover.paths.failed["flashinfer"] = reason = f"{reason}: {flaw}" if flaw else reason
        prover.paths.failed.pop("fa3", None)
        if config.attention_backend == "flashinfer":
            raise refuse_flashinfer(reason)
    return CudaBackend(config, spec, device, prover.paths, prover.packs), warnings


class _Prover:
    def __init__(self, config: Config, spec: ModelSpec, device: Device, paths: FastPaths) -> None:
        self._config, self._spec, self._device, self.paths = config, spec, device, paths

    def prove_kernels(self) -> None:
        no_mixer = self._model_of(None)
        for subject, operation in ("dense layers", operations.dense), ("sampling", operations.sampling):
            self._prove(subject, no_mixer, operation)
        if self._spec.experts_per_token:
            crowded = partial(
                operations.experts, routing=Routing(), steps=((3 * LARGE_TILE_PAIRS, 1), (1, 1)), width=272
            )
            self._prove("experts", no_mixer, crowded, "sized_tiles")
        for mixer in self._mixers():
            model = self._model_of(mixer)
            if isinstance(mixer, RecurrentSpec):
                scan = partial(operations.recurrent, delta=isinstance(mixer, DeltaNetSpec), steps=((2, 150), (1, 80)))
                self._prove("recurrent layers", model, scan, "chunked_scan")
            elif isinstance(mixer, LatentSpec):
                own = partial(latent.attention, sparse=bool(mixer.budget), steps=((_SPLIT_ROW, 1), (1, 3)))
                self._prove("latent attention", model, own, "split_attention")
            elif mixer.bidirectional:
                self._prove("attention", no_mixer, operations.bidirectional)
            else:
                self._prove_attention(model)

    def packs(self, encoding: Encoding) -> bool:
        """Tried when the checkpoint turns out to have it."""
        if "packed_weights" in (self._config.disable_fast_paths or ()):
            return False
        own = partial(operations.packed, encoding=encoding, steps=((1,), (20,), (LARGE_TILE_ROWS,)))
        reason = self._descend(self._model_of(None), own, "sized_tiles")
        if self._spec.experts_per_token and not reason:
            own = partial(operations.packed_experts, encoding=encoding, steps=((2 * LARGE_TILE_PAIRS,), (1,)))
            reason = self._descend(self._model_of(None), own, "sized_tiles")
        if reason:
            self.paths.failed["packed_weights"] = f"with codes of {encoding.bits} bits, {reason}"
        else:
            self.paths.on.add("packed_weights")
        return not reason

    def _prove_attention(self, model: ModelSpec) -> None:
        """The many short rows beside a long one are what makes FlashInfer take our splits."""
        crowd = (1,) * min(self._device.processors // model.kv[0].kv_heads, self._config.max_running_requests)
        later = (1, 3, *crowd), (1, 1, *crowd), (1, 90, *crowd)
        first = max(2 * _SPLIT_ROW, least_fa3_tokens(self._device, model.heads(0)) * ("fa3" in self.paths))
        own = partial(operations.served_attention, steps=((first, 1, *crowd), *later))
        self._prove("attention", model, own, "split_attention")
        if flashinfer_layers(model) and "flashinfer" in self.paths:
            self._descend(model, own, "fa3", "flashinfer")

    def _prove(self, subject: str, model: ModelSpec, operation: Operation, *paths: FastPath) -> None:
        if reason := self._descend(model, operation, *paths):
            raise ConfigError(
                f"The plain kernels for {subject} fail on {self._device.name}: {reason}. Run `ledgerserve doctor` and "
                "report what it finds. Meanwhile another --dtype may work, and --device cpu will."
            )

    def _descend(self, model: ModelSpec, operation: Operation, *paths: FastPath) -> str | None:
        """Gives up these paths in turn until the trial passes. Gives why it fails without any."""
        left = [path for path in paths if path in self.paths]
        while (reason := self._verdict(model, operation, left)) and left:
            self.paths.give_up(left.pop(0), reason)
        return reason

    def _verdict(self, model: ModelSpec, operation: Operation, paths: list[FastPath]) -> str | None:
        if not self._device.is_unproved:
            return None
        own, graphs = self._config, [path for path in self.paths.on if path == "decode_graphs"]
        config = Config(
            page_size=own.page_size,
            kv_cache_dtype=own.kv_cache_dtype,
            enable_deterministic_inference=own.enable_deterministic_inference,
            max_running_requests=min(own.max_running_requests, self._device.processors) + 4,
        )
        key = self._device, repr((config, model, operation, paths, graphs))
        if key not in _verdicts:
            try:
                self._compare(config, model, operation, FastPaths({*paths, *graphs}))
                _verdicts[key] = None
            except TrialError as error:
                _verdicts[key] = str(error)
            gc.collect()  # The trial's memory must be free when the pools are planned.
            torch.cuda.empty_cache()
        return _verdicts[key]

    def _compare(self, config: Config, model: ModelSpec, operation: Operation, paths: FastPaths) -> None:
        with on_trial():
            ours = operation(Trial(CudaBackend(config, model, self._device, paths), model, config.page_size))
        error = worst_row(ours, operation(Trial(ReferenceBackend(Config(), model), model)))
        if not error < (_FP8_LIMIT if config.kv_cache_dtype == "fp8_e4m3" and model.kv else _LIMITS[model.dtype]):
            raise TrialError(f"a row was off by {error:.1e} of its size, beside the reference back end's")

    def _mixers(self) -> Iterator[AttentionSpec | RecurrentSpec]:
        """One of each kind. A layer that reads another's KV or choice has that one's kernels."""
        for mixer in dict.fromkeys(self._spec.layers[index].mixer for index in self._spec.own_layers):
            if isinstance(mixer, LatentSpec):
                if mixer.indexer or not mixer.budget:
                    yield replace(mixer, budget=min(mixer.budget, _TRIAL_BUDGET))
            elif isinstance(mixer, RecurrentSpec) or (mixer and mixer.kv_source is None):
                yield mixer

    def _model_of(self, mixer: AttentionSpec | RecurrentSpec | None) -> ModelSpec:
        shard = replace(self._spec.shard, count=1, first_layer=0, end_layer=None, grid=None)
        layers = (replace(Layer(), mixer=mixer),)
        return replace(self._spec, layers=layers, shard=shard, window=None, vision=None, context_length=_TRIAL_CONTEXT)

"""A model that runs on transformers' own code in PyTorch, with the back end's paged attention, head and sampling."""

import contextlib
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from ledgerserve.architectures.files import is_pickled, read_config, weight_files
from ledgerserve.architectures.parts import Shard
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.architectures.transformers_config import own_class, running_own_code, transformers_config
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.base import Backend
from ledgerserve.model_executor.backends.ops import A, Attention, Batch, M, Ops, Rotary, RunPass
from ledgerserve.model_executor.fallback.probe import FailedTrialError, UnfitError, Wanted, probe, run
from ledgerserve.model_executor.host_memory import usable_cpus
from ledgerserve.model_executor.layers.collectives import Collectives
from ledgerserve.model_executor.layers.decoder import HiddenStateHooks
from ledgerserve.model_executor.model import Model
from ledgerserve.model_executor.weights.checkpoint import TORCH_DTYPES, Checkpoint, Progress, check_finite
from ledgerserve.model_executor.weights.loader import Pieces
from ledgerserve.model_executor.weights.weight import Encoding
from ledgerserve.protocol.errors import ConfigError


class TransformersSource:
    def __init__(self, config: Config, spec: ModelSpec, folder: Path) -> None:
        self._config, self._spec, self._folder, self._dtype = config, spec, folder, TORCH_DTYPES[spec.dtype]
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        # Transformers would cast the codes to floats and drop the scales. Opening also names a damaged file.
        if config.load_format != "dummy" and (sign := Checkpoint(folder, {}).sign_of_quantization()):
            raise ConfigError(
                f"The checkpoint in {folder} is quantized ({sign}), and {spec.architecture} runs on transformers' "
                "code, where only floats are read. Serve the unquantized model."
            )
        self._own_class, self._settings, self._outline = _outlined(config, spec, folder)
        self.vision, self.no_vision = None, spec.no_vision
        self.encodings: dict[str, Encoding] = {}
        self.pieces: Pieces = ()
        whose = "the model's own" if self._own_class else "transformers'"
        self.warnings = [f"{spec.architecture} runs on {whose} code: slowly, and its output may vary with load."]

    def weight_bytes(self, ops: Ops[Any, Any]) -> int:
        head = self._head(self._outline).weight
        tied = head is self._outline.get_input_embeddings().weight
        body = sum(tensor.nbytes for tensor in self._outline.parameters() if tied or tensor is not head)
        return body + ops.matrix_bytes(*head.shape)

    def load(
        self,
        backend: Backend[A, M],
        progress: Progress,
        collectives: Collectives | None = None,
        hooks: HiddenStateHooks | None = None,
        adapters: object = None,
    ) -> Model[A, M]:
        assert self._spec.shard == Shard() and not (hooks or adapters), (
            "`read_model_spec` must name the flag that asked for this"
        )
        total = self.weight_bytes(backend)
        progress(0, total)
        torch.set_num_threads(self._config.cpu_threads or usable_cpus())  # Here it does most of the work.
        torch.manual_seed(self._config.random_seed or 0)
        dummy = self._config.load_format == "dummy"
        network = _initialized(self._own_class, self._settings, self._dtype) if dummy else self._pretrained()
        network.requires_grad_(False).train(False)
        last = self._head(network)
        wanted, factor = probe(network, self._spec)
        # The model multiplies by the factor whatever stands where its head was, so only the bias still lacks it.
        head = backend.matrix(last.weight.data.contiguous(), None if last.bias is None else last.bias.data * factor)
        for tensor in (*network.parameters(), *network.buffers()):
            tensor.data = backend.store(tensor.data)
        progress(total, total)
        return Model(partial(_Passes, backend, network, self._spec, wanted, last.in_features), None, None, head)

    def check_finite(self) -> None:
        """Transformers renames tensors as it loads them, so all are read but those that it is known to skip."""
        checkpoint, skipped = Checkpoint(self._folder, {}), self._outline._keys_to_ignore_on_load_unexpected or ()
        for name in checkpoint.names():
            if not any(re.search(pattern, name) for pattern in skipped):
                check_finite(name, checkpoint.read(name, (), lazily=False), self._spec.dtype)

    def _pretrained(self) -> PreTrainedModel:
        kind: Any = type(self._outline)
        safe, settings = not is_pickled(weight_files(self._folder)[0]), self._settings
        if kind.config_class is type(settings.get_text_config()):  # The text model of one that also sees images.
            settings = settings.get_text_config()
        try:
            network, report = kind.from_pretrained(
                self._folder, config=settings, dtype=self._dtype, use_safetensors=safe, output_loading_info=True
            )
        except (OSError, RuntimeError, SafetensorError, ValueError) as error:
            raise ConfigError(f"Transformers cannot load the weights in {self._folder}: {error}") from error
        if missing := sorted(report["missing_keys"]):  # Transformers would go on with random ones.
            raise ConfigError(
                f"{self._folder} lacks {len(missing)} tensors that its config.json calls for, such as {missing[0]}. "
                "Download or copy the model again."
            )
        if unused := sorted(report["unexpected_keys"]):
            self.warnings.append(f"{len(unused)} tensors of the checkpoint are not used, such as {unused[0]}.")
        assert isinstance(network, PreTrainedModel)
        return network

    def _head(self, network: PreTrainedModel) -> nn.Linear:
        head = network.get_output_embeddings()  # type: ignore[no-untyped-call]
        if type(head) is not nn.Linear or head.out_features != self._spec.vocab_size:
            raise UnfitError(self._spec, "its head is not one matrix with a row for each token")
        return head


def probe_without_weights(config: Config, spec: ModelSpec, folder: Path) -> None:
    """Before the download, on zeros that take no memory. Only real weights show tokens meeting outside attention."""
    *_, network = _outlined(config, spec, folder)
    for module in network.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            setattr(module, name, nn.Parameter(zeros, False) if isinstance(tensor, nn.Parameter) else zeros)
    with contextlib.suppress(FailedTrialError):  # Such tensors may be the cause.
        probe(network.train(False), spec)


def _outlined(config: Config, spec: ModelSpec, folder: Path) -> tuple[Any, PreTrainedConfig, PreTrainedModel]:
    """The model's own class if that runs, its settings, and the model with tensors that have only shapes."""
    raw = read_config(folder) | (config.json_model_override_args or {})
    own, (_, settings) = own_class(raw, folder, config), transformers_config(raw, folder, config)
    with torch.device("meta"):
        outline = _initialized(own, settings, TORCH_DTYPES[spec.dtype])
    if not outline.is_backend_compatible():  # type: ignore[no-untyped-call]
        raise UnfitError(spec, "its code takes no other attention than its own")
    return own, settings, outline


def _initialized(own: Any, settings: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    if own is not None:
        with running_own_code(own.__name__):
            network: PreTrainedModel = own._from_config(settings, dtype=dtype)
        return network
    try:
        network = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            settings, dtype=dtype, trust_remote_code=False
        )
    except (ImportError, LookupError, ValueError) as error:
        raise ConfigError(f"Transformers cannot build this model: {error}. Check its config.json.") from error
    return network


class _Passes:
    """Each layer's attention is a pass of its own, which is fed the layer's q, k and v."""

    def __init__(
        self, backend: Backend[Any, Any], network: PreTrainedModel, spec: ModelSpec, wanted: list[Wanted], width: int
    ) -> None:
        unturned, kv = Rotary(backend.vector(torch.empty(0)), 1.0), spec.kv[0]
        heads = spec.heads(kv.layer)
        qkv = (heads + 2 * kv.kv_heads) * kv.head_dim

        def compile_layer(layer: Attention) -> RunPass:
            return backend.compile(lambda: backend.attention(backend.fed(qkv), layer))

        self._upload, self._network = backend.upload, network
        self._layers = [
            compile_layer(Attention(i, unturned, None, None, 0.0, *one, heads=heads)) for i, one in enumerate(wanted)
        ]
        self._outputs = backend.compile(lambda: backend.outputs(backend.fed(width)))

    def __call__(self, batch: Batch) -> Tensor:
        layers = iter(self._layers)

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: object, options: object) -> Tensor:
            return next(layers)(batch._replace(fed=torch.cat([q, k, v], dim=1).flatten(1).float()))

        positions = np.arange(len(batch.tokens)) + (batch.starts + batch.counts - batch.counts.cumsum()).repeat(
            batch.counts
        )
        hidden = run(self._network, self._upload(batch.tokens).long(), self._upload(positions), attend)
        return self._outputs(batch._replace(fed=hidden.float().contiguous()))

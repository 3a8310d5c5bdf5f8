"""An EAGLE3 head, in the layout that its authors and SpecForge publish.

It is one Llama layer whose attention reads a token's embedding beside a hidden state, each behind a norm of its own.
"""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Generic

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ledgerserve.architectures.files import Size, read_json_object
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.layers import AttentionSpec, MlpSpec
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.backends.ops import A, Attention, M, Ops
from ledgerserve.model_executor.layers.context import LayerContext
from ledgerserve.model_executor.layers.mlp import DenseMlp
from ledgerserve.model_executor.weights.checkpoint import (
    HEAD,
    TORCH_DTYPES,
    Progress,
    RandomWeights,
    TensorShapes,
    WeightSource,
)
from ledgerserve.model_executor.weights.loader import Loader, LoadPlanner, TensorSlice, WeightLoader
from ledgerserve.model_executor.weights.weight import widen
from ledgerserve.protocol.errors import ConfigError

_EMBEDDING = "embed_tokens.weight"
_AS_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
_ANOTHER = "Choose an EAGLE3 head that was trained for --model-path."


class Eagle3Head(Generic[M]):
    """Its three passes each start from `Batch.fed`. `spec.vocab_size` counts the tokens that it can propose."""

    def __init__(self, spec: ModelSpec, target: ModelSpec, load: Loader[M], target_embedding: M) -> None:
        (layer,), hidden, context = spec.layers, spec.hidden_size, LayerContext(load, spec.hidden_size, spec.shard)
        mixer = layer.mixer
        assert isinstance(mixer, AttentionSpec) and isinstance(layer.mlp, MlpSpec)
        queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
        self._width, self._captured_width, self._eps = hidden, 3 * target.hidden_size, spec.final_norm.eps
        self._embedding = target_embedding
        if load.has(_EMBEDDING) or hidden != target.hidden_size:
            self._embedding = load.matrix(TensorSlice(_EMBEDDING, (target.vocab_size, hidden)))
        self.logits = load.matrix(TensorSlice(HEAD, (spec.vocab_size, hidden)))
        self._fc = load.matrix(TensorSlice("fc.weight", (hidden, self._captured_width)))
        self._token_qkv, self._hidden_qkv = (
            load.matrix(
                *(
                    TensorSlice(f"midlayer.self_attn.{x}_proj.weight", (outputs, 2 * hidden), [half], axis=1)
                    for x, outputs in zip("qkv", (queries, keys, keys), strict=True)
                )
            )
            for half in (range(hidden), range(hidden, 2 * hidden))
        )
        self._output = load.matrix(TensorSlice("midlayer.self_attn.o_proj.weight", (hidden, queries)))
        self._mlp = DenseMlp(layer.mlp, context, "midlayer")
        self._token_norm, self._hidden_norm, self._mlp_norm = (
            context.norm(spec.final_norm, f"midlayer.{name}")
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        self._norm = context.norm(spec.final_norm, "norm")
        self._attention = Attention(
            0, context.rotary(mixer), None, None, 0.0, mixer.head_dim**-0.5, first_position=1, heads=mixer.heads
        )

    def fuse(self, ops: Ops[A, M]) -> A:
        """From three of the target's hidden states, side by side."""
        return ops.linear(ops.fed(self._captured_width), self._fc)

    def layer(self, ops: Ops[A, M]) -> A:
        """From the state before each token: a fused one, or an earlier result of this pass."""
        x, eps = ops.fed(self._width), self._eps
        qkv = ops.linear(ops.rms_norm(ops.embed(self._embedding), self._token_norm, eps), self._token_qkv)
        qkv = ops.linear(ops.rms_norm(x, self._hidden_norm, eps), self._hidden_qkv, qkv)
        x = ops.linear(ops.attention(qkv, self._attention, outputs_only=True), self._output, ops.outputs(x))
        return self._mlp.forward(ops, ops.rms_norm(x, self._mlp_norm, eps), x)

    def norm(self, ops: Ops[A, M]) -> A:
        """From a result of `layer`, for `logits`."""
        return ops.rms_norm(ops.fed(self._width), self._norm, self._eps)


class _EagleConfig(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None  # The target's layers whose results are fused.


class _Fields(msgspec.Struct):
    """What a head's config.json has beyond a Llama's."""

    draft_vocab_size: Size | None = None
    eagle_config: _EagleConfig | None = None


class Eagle3Source:
    """Checks the checkpoint when it is made, and packs the weights only in `load`."""

    def __init__(self, config: Config, target: ModelSpec, folder: Path) -> None:
        fields = _read_fields(folder)
        own = replace(config, json_model_override_args=_AS_LLAMA, context_length=None, dtype=target.dtype)
        spec = read_model_spec(folder, own)
        if len(spec.layers) != 1 or spec.vocab_size != target.vocab_size:
            raise ConfigError(
                f"It has {len(spec.layers)} layers and {spec.vocab_size} tokens, where a head for this model has 1 and "
                f"{target.vocab_size}. {_ANOTHER}"
            )
        vocab_size = fields.draft_vocab_size or spec.vocab_size
        self.spec = msgspec.structs.replace(spec, vocab_size=vocab_size, context_length=target.context_length)
        dummy = config.load_format == "dummy"
        self._weights: WeightSource = RandomWeights(spec.dtype, config.random_seed or 0) if dummy else _HeadFile(folder)
        self._target, self._plan = target, LoadPlanner(self._weights)
        Eagle3Head(self.spec, target, self._plan, None)
        self._weights.check(self._plan.shapes)
        self.target_ids = self._read_target_ids(whole=not dummy)

    def weight_bytes(self, ops: Ops[A, M]) -> int:
        return self._plan.bytes_on(ops)

    def load(self, ops: Ops[A, M], target_embedding: M, progress: Progress) -> Eagle3Head[M]:
        loader = WeightLoader(self._weights, ops, TORCH_DTYPES[self.spec.dtype], progress, self._plan.elements)
        try:
            return Eagle3Head(self.spec, self._target, loader, target_embedding)
        finally:
            self._weights.unmap()

    def _read_target_ids(self, *, whole: bool) -> NDArray[np.int64]:
        """`d2t` holds what must be added to each of the head's ids."""
        count, limit = self.spec.vocab_size, self._target.vocab_size
        ids = np.arange(count, dtype=np.int64)
        if self._weights.has("d2t"):
            offsets = widen(self._weights.read("d2t", (count,), lazily=False), torch.int64).numpy()
            if offsets.shape != ids.shape:
                raise ConfigError(f"Its d2t has the shape {list(offsets.shape)}, and not [{count}]. {_ANOTHER}")
            ids += offsets
        elif whole and count != limit:
            raise ConfigError(f"It has no d2t, which says what its {count} tokens are. {_ANOTHER}")
        if ids.min() < 0 or ids.max() >= limit or len(np.unique(ids)) < count:
            raise ConfigError(f"Its d2t does not give {count} different ids below {limit}. {_ANOTHER}")
        return ids


def _read_fields(folder: Path) -> _Fields:
    if is_gguf(folder):
        raise ConfigError("A head cannot be a GGUF file. Choose its safetensors, or STANDALONE for a whole model.")
    raw = read_json_object(folder / "config.json")
    if "speculators_config" in raw:
        raise ConfigError("It is in the layout of `speculators`. Choose a head with `midlayer` and `fc` tensors.")
    try:
        return msgspec.convert(raw, _Fields)
    except msgspec.ValidationError as error:
        raise ConfigError(f"Its config.json cannot be used: {error}. Mend it.") from error


def fused_layers(folder: Path, layers: int) -> list[int]:
    """Those of the target's `layers` whose inputs are fused."""
    fields = _read_fields(folder)
    given = fields.eagle_config and fields.eagle_config.eagle_aux_hidden_state_layer_ids
    captured = sorted({layer + 1 for layer in given} if given else {2, layers // 2, layers - 3})
    if len(captured) != 3 or captured[0] < 0 or captured[-1] >= layers:
        raise ConfigError(
            f"It would fuse the results of layers {[layer - 1 for layer in captured]}, and needs three of the model's "
            f"{layers} that are not the last. Name them in `eagle_config.eagle_aux_hidden_state_layer_ids`."
        )
    return captured


class _HeadFile:
    """`WeightSource` from one file, which is mapped. Many heads are published only as a pickle."""

    def __init__(self, folder: Path) -> None:
        safe, pickled = folder / "model.safetensors", folder / "pytorch_model.bin"
        if not (safe.exists() or pickled.exists()):
            raise ConfigError(f"It has neither {safe.name} nor {pickled.name}. Download the head again.")
        try:
            # With `weights_only`, no code that the pickle names is run.
            stored = load_file(safe) if safe.exists() else torch.load(pickled, "cpu", weights_only=True, mmap=True)
        except (OSError, EOFError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise ConfigError(f"Its weights cannot be read: {cause}. Download the head again.") from error
        if not isinstance(stored, dict) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
            raise ConfigError(f"Its {pickled.name} holds something other than named tensors. {_ANOTHER}")
        self._stored: dict[str, Tensor] = {str(name).removeprefix("model."): value for name, value in stored.items()}

    def has(self, name: str) -> bool:
        return name in self._stored

    def has_own_head(self) -> bool:
        return True

    def check(self, shapes: TensorShapes) -> list[str]:
        for name, shape in shapes.items():
            if name not in self._stored:
                raise ConfigError(f"It lacks the tensor {name}. {_ANOTHER}")
            if (found := tuple(self._stored[name].shape)) != shape:
                raise ConfigError(f"Its {name} has the shape {list(found)}, and not {list(shape)}. {_ANOTHER}")
        if unused := sorted(name for name in self._stored.keys() - {*shapes, "d2t", "t2d"} if "rotary_emb" not in name):
            raise ConfigError(f"It has tensors that an EAGLE3 head has no place for, such as {unused[0]}. {_ANOTHER}")
        return []

    def encoding(self, name: str) -> None:
        return None

    def read(self, name: str, shape: tuple[int, ...], *, lazily: bool) -> Tensor:
        tensor = self._stored[name].detach()
        return tensor if lazily else tensor.clone(memory_format=torch.contiguous_format)

    def unmap(self) -> None:
        self._stored.clear()

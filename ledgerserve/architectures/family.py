"""What a family's file builds on. Its fields are the keys that its code in transformers reads, with their defaults."""

import functools
import importlib
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import msgspec

from ledgerserve.architectures.files import Count, Positive, Size, convert
from ledgerserve.architectures.gguf.facts import GgufFacts
from ledgerserve.architectures.layers import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    Layer,
    Mamba2Spec,
    MlpSpec,
    NormSpec,
)
from ledgerserve.architectures.mtp import MtpLayout, next_layer_names
from ledgerserve.architectures.rope import Rope, read_rope
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.protocol.errors import ConfigError

ConvWidth = Annotated[int, msgspec.Meta(ge=2, le=64)]
RECURRENT, SLIDING = ("linear_attention", "mamba"), "sliding_attention"  # In `layer_types`.


class Family(msgspec.Struct, kw_only=True):
    model_types: ClassVar[dict[str, str]]  # From config.json's `architectures` to its `model_type`.
    # From patterns in the names of stored tensors to what the layers ask for. Dummy weights are seeded by the latter.
    tensor_names: ClassVar[dict[str, str]] = {
        r"^model\.(?=model\.|lm_head\.)": "",  # Saved from inside a wrapper.
        r"^(model\.)?language_model\.(?=model\.|lm_head\.)": "",
        r"^(model\.)?(language|text)_model\.": "model.",
        r"^(?=(embed_tokens|layers|norm)\.)": "model.",  # Saved from the base model.
    }
    other_keys: ClassVar[dict[str, str]] = {}  # From another key for a field to the field. That key wins.
    null_is_default: ClassVar[tuple[str, ...]] = ()  # Prefixes of the keys for which null means the default.
    default_theta: ClassVar[float] = 10000.0  # If config.json has no `rope_theta`.
    hidden_acts: ClassVar[tuple[str, ...]] = ("silu", "swish")  # The names of the activation that its layers have.
    fits_float16: ClassVar[bool] = True  # Whether the activations of its trained models do.
    gguf: ClassVar[GgufFacts]  # If we read its GGUF files. It is not inherited.
    mtp_layout: ClassVar[MtpLayout | None] = None  # If we run its MTP head.

    architecture: str
    model_type: str
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    max_position_embeddings: Size
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    num_nextn_predict_layers: Count | None = 1  # Read only with an `mtp_layout`.

    @classmethod
    def read(cls, architecture: str, raw: dict[str, Any]) -> Self:
        keys = {key: raw[key] for key in raw if raw[key] is not None or not key.startswith(cls.null_is_default)}
        keys |= {field: raw[key] for key, field in cls.other_keys.items() if raw.get(key) is not None}
        return convert(keys | {"architecture": architecture, "model_type": cls.model_types[architecture]}, cls)

    def check(self) -> None:
        if self.hidden_act not in self.hidden_acts:
            raise ConfigError(f"The activation {self.hidden_act} is not supported. Try --model-impl transformers.")
        if mixer := self.recurrence():
            check_sharing(mixer.shape.value_heads, "recurrent heads", mixer.shape.key_heads, "key heads or groups")

    def turning(self) -> tuple[int, float]:
        """The size of a head, and the share of it that rotary embeddings turn unless config.json gives another."""
        return 0, 0

    def rope(self, sources: list[dict[str, Any]]) -> Rope:
        """From config.json, and then its overrides."""
        return read_rope(sources, self.max_position_embeddings, self.default_theta, *self.turning())

    def recurrence(self) -> DeltaNetSpec | Mamba2Spec | None:
        return None

    def norm(self) -> NormSpec:
        raise NotImplementedError

    def layer(self, index: int, rope: Rope) -> Layer:
        raise NotImplementedError

    def mtp_layer(self, rope: Rope) -> Layer:
        raise NotImplementedError

    def spec(self, rope: Rope) -> ModelSpec:
        of_head = next_layer_names(self.num_hidden_layers) if self.mtp_layout == "next layer" else {}
        return ModelSpec(
            architecture=self.architecture,
            model_type=self.model_type,
            vocab_size=self.vocab_size,
            context_length=self.max_position_embeddings,
            hidden_size=self.hidden_size,
            layers=tuple(self.layer(index, rope) for index in range(self.num_hidden_layers)),
            final_norm=self.norm(),
            tied_head=self.tie_word_embeddings,
            tensor_names=self.tensor_names | of_head,
        )


class Transformer(Family, kw_only=True):
    """Each layer has a mixer and an MLP. Unless a family says otherwise, they are plain attention and SwiGLU."""

    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: Positive = 1e-6

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def check(self) -> None:
        super().check()
        check_sharing(self.num_attention_heads, "attention heads", self.kv_heads, "KV heads")
        if self.head_size == 0:
            raise ConfigError("The model has more attention heads than hidden_size. Mend config.json.")
        if (experts := self.experts()) and not 1 <= experts.chosen <= experts.count:
            raise ConfigError(f"A token cannot go to {experts.chosen} of {experts.count} experts. Mend config.json.")

    def turning(self) -> tuple[int, float]:
        return self.head_size, 1

    def norm(self) -> NormSpec:
        return NormSpec(self.rms_norm_eps)

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        return AttentionSpec(self.num_attention_heads, self.kv_heads, self.head_size, rope)

    def dense(self) -> MlpSpec:
        return MlpSpec(self.intermediate_size)

    def experts(self) -> ExpertsSpec | None:
        return None

    def is_recurrent(self, index: int) -> bool:
        return False

    def is_sparse(self, index: int) -> bool:
        return True

    def layer(self, index: int, rope: Rope) -> Layer:
        recurrence = self.recurrence() if self.is_recurrent(index) else None
        experts = self.experts() if self.is_sparse(index) else None
        return Layer(self.norm(), recurrence or self.attention(index, rope), self.norm(), experts or self.dense())

    def mtp_layer(self, rope: Rope) -> Layer:
        attention = self.attention(self.num_hidden_layers, rope)
        return Layer(self.norm(), attention, self.norm(), self.experts() or self.dense())


class TypedTransformer(Transformer):
    """Its config.json may name the type of each layer."""

    layer_types: list[str] | None = None

    def check(self) -> None:
        super().check()
        known = {"full_attention", "attention", SLIDING, *(RECURRENT if self.recurrence() else ())}
        if other := set(self.layer_types or ()) - known:
            raise ConfigError(f"A {self.model_type} model has no layers of type {min(other)}. Mend config.json.")
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ConfigError(
                f"`layer_types` names {len(self.layer_types)} of {self.num_hidden_layers} layers. Mend config.json."
            )

    def has_type(self, index: int, *types: str, untyped: bool) -> bool:
        """`untyped` is the answer without `layer_types`."""
        return untyped if self.layer_types is None else self.layer_types[index] in types


@functools.cache
def families() -> dict[str, type[Family]]:
    """By architecture."""
    folders = (Path(__file__).with_name(kind) for kind in ("dense", "hybrid", "latent", "moe"))
    paths = sorted(path for folder in folders for path in folder.glob("[a-z]*.py"))
    modules = [importlib.import_module(f"{__package__}.{path.parent.name}.{path.stem}") for path in paths]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {name: one for one in classes if issubclass(one, Family) for name in vars(one).get("model_types", ())}


def check_sharing(many: int, what: str, few: int, shared: str) -> None:
    if many % few:
        raise ConfigError(f"{many} {what} cannot share {few} {shared} evenly. Mend config.json.")

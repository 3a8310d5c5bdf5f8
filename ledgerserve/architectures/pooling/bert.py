"""BERT, and the RoBERTas, which differ in their positions and their classifier."""

from typing import ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.family import Transformer, check_sharing
from ledgerserve.architectures.files import Count, Positive, Size
from ledgerserve.architectures.layers import SILU, TANH, Activation, AttentionSpec, MlpSpec, NormSpec
from ledgerserve.architectures.pooling.spec import Dense, EncoderSpec
from ledgerserve.architectures.rope import Rope
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.protocol.errors import ConfigError

_ACTIVATIONS = {
    "gelu": Activation("gelu"),
    "gelu_new": Activation("gelu_tanh"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "quick_gelu": Activation("quick_gelu"),
    "silu": SILU,
    "swish": SILU,
}


class Bert(Transformer, kw_only=True):
    model_types: ClassVar = {"BertModel": "bert"}
    tensor_names: ClassVar = {
        r"^(bert|roberta)\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"^(?=cls\.|lm_head\.|embeddings\.\w+_ids$)": "unused.",
        r"^embeddings\.word_embeddings\.": "model.embed_tokens.",
        r"^embeddings\.LayerNorm\.": "embeddings.norm.",
        r"^encoder\.layer\.": "model.layers.",
        r"\.attention\.self\.([qkv])[a-z]+\.": r".self_attn.\1_proj.",
        r"\.attention\.output\.dense\.": ".self_attn.o_proj.",
        r"\.attention\.output\.LayerNorm\.": ".mixer_output_norm.",
        r"\.intermediate\.dense\.": ".mlp.up_proj.",
        r"\.output\.dense\.": ".mlp.down_proj.",
        r"\.output\.LayerNorm\.": ".mlp_output_norm.",
    }
    head_modules: ClassVar = "pooler.dense", "classifier"

    vocab_size: Size = 30522
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    position_embedding_type: str = "absolute"

    def check(self) -> None:
        if self.hidden_act not in _ACTIVATIONS:
            raise ConfigError(f"The activation {self.hidden_act} is not supported in an encoder. Choose another model.")
        if self.position_embedding_type != "absolute":
            raise ConfigError(
                f"The `position_embedding_type` {self.position_embedding_type} is not supported. "
                "Choose a model with absolute positions."
            )
        check_sharing(self.hidden_size, "elements", 2 * self.num_attention_heads, "halves of attention heads")

    def turning(self) -> tuple[int, float]:
        return 0, 0

    def norm(self) -> NormSpec:
        return NormSpec(self.layer_norm_eps)

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        heads, size = self.num_attention_heads, self.hidden_size // self.num_attention_heads
        return AttentionSpec(heads, heads, size, rope, qkv_bias=True, output_bias=True, bidirectional=True)

    def dense(self) -> MlpSpec:
        activation = _ACTIVATIONS[self.hidden_act]
        return MlpSpec(self.intermediate_size, bias=True, gate_up=("up_proj",), activation=activation, gated=False)

    def encoder(self) -> EncoderSpec:
        return EncoderSpec(self.max_position_embeddings, self.type_vocab_size)

    def classifier(self, labels: int) -> tuple[Dense, ...]:
        (inner, last), width = self.head_modules, self.hidden_size
        return Dense(inner, width, width, activation=TANH), Dense(last, width, labels)

    def spec(self, rope: Rope) -> ModelSpec:
        encoder = self.encoder()
        first = 0 if encoder.padding_id is None else encoder.padding_id + 1
        if first >= encoder.positions:
            raise ConfigError("`pad_token_id` leaves the model no positions. Mend config.json.")
        return replace(super().spec(rope), encoder=encoder, context_length=encoder.positions - first)


class Roberta(Bert, kw_only=True):
    model_types: ClassVar = {"RobertaModel": "roberta", "XLMRobertaModel": "xlm-roberta"}
    head_modules: ClassVar = "classifier.dense", "classifier.out_proj"

    pad_token_id: Count = 1

    def encoder(self) -> EncoderSpec:
        return replace(super().encoder(), padding_id=self.pad_token_id)


# By `model_type`, each with its architecture.
ENCODERS = {kind: (family, name) for family in (Bert, Roberta) for name, kind in family.model_types.items()}

"""Mamba2: no positions, attention or MLP."""

from typing import ClassVar

from ledgerserve.architectures.family import ConvWidth, Family
from ledgerserve.architectures.files import Positive, Size
from ledgerserve.architectures.gguf.facts import GgufFacts, recurrent_head_size
from ledgerserve.architectures.layers import Layer, Mamba2Spec, NormSpec
from ledgerserve.architectures.parts import StateShape
from ledgerserve.architectures.rope import Rope
from ledgerserve.protocol.errors import ConfigError

TimeStepLimit = tuple[float, float | None] | None


class PureMamba2(Family):
    model_types: ClassVar = {"Mamba2ForCausalLM": "mamba2"}
    tensor_names: ClassVar = {
        r"^(?=(embeddings?|layers|norm_f)\.)": "backbone.",  # Saved from the base model.
        r"^backbone\.embeddings?\.": "model.embed_tokens.",
        r"^backbone\.norm_f\.": "model.norm.",
        r"^backbone\.layers\.(\d+)\.norm\.": r"model.layers.\1.input_layernorm.",
        r"^backbone\.layers\.(\d+)\.mixer\.": r"model.layers.\1.mamba.",
    } | Family.tensor_names
    null_is_default = ("layer_norm_epsilon", "n_groups", "num_heads", "state_size", "head_dim", "conv_kernel")
    gguf: ClassVar = GgufFacts(
        ("mamba2",),
        {
            "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
            "n_groups": "ssm.group_count",
            "num_heads": "ssm.time_step_rank",
            "state_size": "ssm.state_size",
            "conv_kernel": "ssm.conv_kernel",
        },
        lambda header: {"head_dim": recurrent_head_size(header)},
    )

    max_position_embeddings: Size = 131072
    layer_norm_epsilon: Positive = 1e-5
    n_groups: Size = 8
    num_heads: Size = 128
    state_size: Size = 128
    head_dim: Size = 64
    conv_kernel: ConvWidth = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: TimeStepLimit = None

    def check(self) -> None:
        super().check()
        check_time_step(self.time_step_limit)

    def norm(self) -> NormSpec:
        return NormSpec(self.layer_norm_epsilon)

    def recurrence(self) -> Mamba2Spec:
        shape = StateShape(self.n_groups, self.num_heads, self.state_size, self.head_dim, self.conv_kernel)
        return Mamba2Spec(shape, self.layer_norm_epsilon, self.use_conv_bias, self.use_bias)

    def layer(self, index: int, rope: Rope) -> Layer:
        return Layer(self.norm(), self.recurrence())


def check_time_step(limit: TimeStepLimit) -> None:
    least, most = limit or (0, None)
    if least > 0 or most not in (None, float("inf")):
        # Transformers applies it to prompts and not to answers, so no cached state could be right for both.
        raise ConfigError(f"A `time_step_limit` of {least} to {most} is not supported. Choose a model without one.")

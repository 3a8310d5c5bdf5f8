"""Qwen2-VL and Qwen2.5-VL: Qwen2 with other defaults."""

from typing import ClassVar

from ledgerserve.architectures.dense.qwen2 import Qwen2
from ledgerserve.architectures.files import Positive, Size
from ledgerserve.architectures.gguf.facts import GgufFacts


class Qwen2Vl(Qwen2):
    model_types: ClassVar = {
        "Qwen2VLForConditionalGeneration": "qwen2_vl",
        "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl",
    }
    default_theta: ClassVar = 1e6
    gguf: ClassVar = GgufFacts(("qwen2vl",))

    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = 1e-5
    max_window_layers: int = 80

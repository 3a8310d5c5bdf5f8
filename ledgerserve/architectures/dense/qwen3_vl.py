"""Qwen3-VL: Qwen3 with other defaults."""

from typing import ClassVar

from ledgerserve.architectures.dense.qwen3 import Qwen3
from ledgerserve.architectures.files import Size
from ledgerserve.architectures.gguf.facts import GgufFacts


class Qwen3Vl(Qwen3):
    model_types: ClassVar = {"Qwen3VLForConditionalGeneration": "qwen3_vl"}
    default_theta: ClassVar = 5e5
    gguf: ClassVar = GgufFacts(("qwen3vl",))

    max_position_embeddings: Size = 128000

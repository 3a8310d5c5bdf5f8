"""Gemma 3: Gemma 2 with norms on queries and keys, more layers with a window, and another rope in those."""

from typing import Any, ClassVar

from msgspec.structs import replace

from ledgerserve.architectures.dense.gemma2 import Gemma2, gemma_keys
from ledgerserve.architectures.family import SLIDING
from ledgerserve.architectures.files import Positive, Size
from ledgerserve.architectures.gguf.facts import GgufFacts
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import AttentionSpec
from ledgerserve.architectures.rope import Rope, of_layer_type, read_rope
from ledgerserve.protocol.errors import ConfigError

FULL = "full_attention"


def _from_gguf(header: Header) -> dict[str, Any]:
    raw = gemma_keys(header, largest=62)
    pattern = header.get("{arch}.attention.sliding_window_pattern", int, 6) if raw["sliding_window"] else 1
    theta = header.get("{arch}.rope.freq_base_swa", float, 10000.0)
    return raw | {"sliding_window_pattern": pattern, "rope_local_base_freq": theta}


class Gemma3(Gemma2):
    model_types: ClassVar = {"Gemma3ForConditionalGeneration": "gemma3", "Gemma3ForCausalLM": "gemma3_text"}
    default_theta: ClassVar = 1e6
    gguf: ClassVar = GgufFacts(("gemma3",), derived=_from_gguf)

    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Size = 6  # The last of every so many layers has no window.
    rope_local_base_freq: float = 10000.0
    rope_parameters: dict[str, Any] | None = None

    def check(self) -> None:
        super().check()
        if self.attn_logit_softcapping:
            raise ConfigError(f"A {self.model_type} model has no `attn_logit_softcapping`. Mend config.json.")

    def rope(self, sources: list[dict[str, Any]]) -> Rope:
        """That of the layers without a window. A scaling that names no layer type is for these alone."""
        return super().rope([of_layer_type(source, FULL) for source in sources])

    def sliding_rope(self) -> Rope:
        source = {"rope_parameters": (self.rope_parameters or {}).get(SLIDING)}
        return read_rope([source], self.max_position_embeddings, self.rope_local_base_freq, self.head_size, 1)

    def slides(self, index: int) -> bool:
        return self.has_type(index, SLIDING, untyped=(index + 1) % self.sliding_window_pattern > 0)

    def attention(self, index: int, rope: Rope) -> AttentionSpec:
        plain = super().attention(index, self.sliding_rope() if self.slides(index) else rope)
        return replace(plain, head_norm=self.norm())

"""Qwen's towers, which see a picture at its own size. In the model, its tokens turn by their row and column."""

import math
from typing import Any, ClassVar

import msgspec

from ledgerserve.architectures.files import Count, Positive, Size, convert
from ledgerserve.architectures.layers import AttentionSpec, MlpSpec
from ledgerserve.architectures.vision.spec import Merger, TowerLayer, TowerNorm, VisionSpec, Wording
from ledgerserve.architectures.vision.tower import Depth, Given, Tower, read_settings
from ledgerserve.protocol.errors import ConfigError

# Checkpoints allow 16,384, for which every server would have to set gigabytes aside.
DEFAULT_MOST_TOKENS = 4096
_START, _PAD, _END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"


class _Area(msgspec.Struct):
    """In pixels, under either of their names."""

    size: dict[str, Size | None] = {}
    min_pixels: Size | None = None
    max_pixels: Size | None = None

    @property
    def least(self) -> int | None:
        return self.min_pixels or self.size.get("shortest_edge") or self.size.get("min_pixels")

    @property
    def most(self) -> int | None:
        return self.max_pixels or self.size.get("longest_edge") or self.size.get("max_pixels")


class _Rope(msgspec.Struct):
    rope_theta: Positive = 10000.0


class Qwen2Vl(Tower, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    tunable: ClassVar = ("size", "min_pixels", "max_pixels")
    colours: ClassVar = {
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    }
    sections: ClassVar = (16, 24, 24)  # Unless there is an `mrope_section`.
    rms: ClassVar = False

    depth: Depth = 32
    embed_dim: Size = 1280
    mlp_ratio: Positive = 4
    num_heads: Size = 16
    patch_size: Size = 14
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    hidden_act: str = "quick_gelu"
    rope_parameters: _Rope | None = None

    @property
    def width(self) -> int:
        return self.embed_dim

    def norm(self, module: str) -> TowerNorm:
        return TowerNorm(module, 1e-6, self.rms)

    def mlp(self) -> MlpSpec:
        return MlpSpec(int(self.width * self.mlp_ratio), True, "mlp", ("fc1",), "fc2", self.activation(), gated=False)

    def merger(self) -> Merger:
        matrices = "visual.merger.mlp.0.weight", "visual.merger.mlp.2.weight"
        return Merger(before=self.norm("visual.merger.ln_q"), matrices=matrices, bias=True)

    def axes(self, sections: tuple[int, int, int], pairs: int) -> tuple[int, ...]:
        if sum(sections) != pairs:
            raise ConfigError(f"`mrope_section` must add up to the model's {pairs} rotary pairs.")
        return tuple(axis for axis, count in enumerate(sections) for _ in range(count))

    def own_fields(self) -> dict[str, Any]:
        return {"patch_bias": False}

    def spec(self, given: Given) -> VisionSpec:
        token_area = (self.patch_size * self.spatial_merge_size) ** 2
        saved, asked = (
            read_settings({**one, "size": one.get("size") or {}}, _Area) for one in (given.saved, given.asked)
        )
        most = asked.most or min(saved.most or 28 * 28 * 1280, DEFAULT_MOST_TOKENS * token_area)
        least = min(asked.least or saved.least or 56 * 56, most)
        # A small picture is scaled up to `least`, and each side is then rounded up. One may be 200 times the other.
        few, many = least // token_area, most // token_area
        most_tokens = max(many, few + 15 * math.isqrt(few + 1) + 16, math.isqrt(200 * (many + 1)))
        own = {
            "size": {"shortest_edge": least, "longest_edge": most},
            "patch_size": self.patch_size,
            "merge_size": self.spatial_merge_size,
            "temporal_patch_size": 1,
        }
        return VisionSpec(
            width=self.width,
            heads=self.num_heads,
            depth=self.depth,
            patch_size=self.patch_size,
            merge=self.spatial_merge_size,
            most_tokens=min(most_tokens, given.text.context_length),
            patches="visual.patch_embed.proj",
            layers="visual.blocks",
            frames=self.temporal_patch_size,
            layer=TowerLayer(
                norms=(self.norm("norm1"), self.norm("norm2")), qkv=("attn.qkv",), output="attn.proj", mlp=self.mlp()
            ),
            rope_theta=(self.rope_parameters or _Rope()).rope_theta,
            merger=self.merger(),
            axes=self._axes(given),
            tensor_names={r"^model\.(?=visual\.)": ""},
            preparation=self.preparation(given, "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil", own),
            wording=Wording(_START + _PAD + _END, _PAD, _START + "{tokens}" + _END),
            **self.own_fields(),
        )

    def _axes(self, given: Given) -> tuple[int, ...]:
        forms = (given.raw.get(form) or {} for form in ("rope_scaling", "rope_parameters"))
        sections = next((form["mrope_section"] for form in forms if "mrope_section" in form), self.sections)
        mixers = (layer.mixer for layer in given.text.layers)
        pairs = (
            int(one.head_dim * one.rope.partial_rotary_factor) // 2 for one in mixers if isinstance(one, AttentionSpec)
        )
        return self.axes(convert(sections, tuple[Count, Count, Count]), next(pairs, 0))


class Qwen25Vl(Qwen2Vl):
    model_types: ClassVar = ("qwen2_5_vl",)
    rms: ClassVar = True

    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    hidden_act: str = "silu"
    window_size: Size = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    @property
    def width(self) -> int:
        return self.hidden_size

    def mlp(self) -> MlpSpec:
        return MlpSpec(self.intermediate_size, bias=True, activation=self.activation())

    def own_fields(self) -> dict[str, Any]:
        window = max(self.window_size // self.spatial_merge_size // self.patch_size, 1)
        return {"patch_bias": False, "window": window, "whole_layers": self.fullatt_block_indexes}


class Qwen3Vl(Qwen2Vl):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe")
    sections: ClassVar = (24, 20, 20)

    depth: Depth = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    patch_size: Size = 16
    hidden_act: str = "gelu_pytorch_tanh"
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    @property
    def width(self) -> int:
        return self.hidden_size

    def mlp(self) -> MlpSpec:
        return MlpSpec(
            self.intermediate_size, True, "mlp", ("linear_fc1",), "linear_fc2", self.activation(), gated=False
        )

    def merger(self) -> Merger:
        return Merger(before=self.norm("visual.merger.norm"), matrices=_matrices("visual.merger"), bias=True)

    def early_mergers(self) -> dict[int, Merger]:
        modules = {at: f"visual.deepstack_merger_list.{i}" for i, at in enumerate(self.deepstack_visual_indexes)}
        return {
            layer: Merger(after=self.norm(f"{module}.norm"), matrices=_matrices(module), bias=True)
            for layer, module in sorted(modules.items())
            if 0 <= layer < self.depth
        }

    def axes(self, sections: tuple[int, int, int], pairs: int) -> tuple[int, ...]:
        """They take turns."""
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))

    def own_fields(self) -> dict[str, Any]:
        side = math.isqrt(self.num_position_embeddings)
        return {"positions": "visual.pos_embed", "positions_side": side, "early_mergers": self.early_mergers()}


class Qwen35(Qwen3Vl):
    model_types: ClassVar = ("qwen3_5", "qwen3_5_moe")
    sections: ClassVar = (11, 11, 10)

    def early_mergers(self) -> dict[int, Merger]:
        return {}


def _matrices(module: str) -> tuple[str, str]:
    return f"{module}.linear_fc1.weight", f"{module}.linear_fc2.weight"

"""SigLIP, which sees squares of one size, in Idefics3, SmolVLM and Gemma 3."""

import math
from typing import Any, ClassVar

import msgspec

from ledgerserve.architectures.files import Positive, Size, convert
from ledgerserve.architectures.layers import MlpSpec
from ledgerserve.architectures.vision.spec import Merger, TowerLayer, TowerNorm, VisionSpec, Wording
from ledgerserve.architectures.vision.tower import Depth, Given, Tower, read_settings
from ledgerserve.protocol.errors import ConfigError

_AROUND = "<fake_token_around_image>"


class Siglip(Tower, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    image_size: Size = 224
    patch_size: Size = 16
    layer_norm_eps: Positive = 1e-6

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size

    def norm(self, module: str) -> TowerNorm:
        return TowerNorm(module, self.layer_norm_eps)

    def of_squares(self, sides: set[int], merge: int, **fields: Any) -> VisionSpec:
        """`sides` are those of what the processor gives, in pixels."""
        if sides != {self.image_size}:
            raise ConfigError(f"The image processor must make squares of the tower's {self.image_size} pixels.")
        if not 0 < merge <= self.side or self.side % merge:
            raise ConfigError(f"The vision tower's {self.side} patches a side cannot be merged evenly.")
        return VisionSpec(
            width=self.hidden_size,
            heads=self.num_attention_heads,
            depth=self.num_hidden_layers,
            patch_size=self.patch_size,
            merge=merge,
            most_tokens=(self.side // merge) ** 2,
            patches="vision_model.embeddings.patch_embedding",
            layers="vision_model.encoder.layers",
            positions="vision_model.embeddings.position_embedding",
            positions_side=self.side,
            layer=TowerLayer(
                norms=(self.norm("layer_norm1"), self.norm("layer_norm2")),
                qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                output="self_attn.out_proj",
                mlp=MlpSpec(self.intermediate_size, True, "mlp", ("fc1",), "fc2", self.activation(), gated=False),
            ),
            tensor_names={
                r"^model\.(?=(vision_model|vision_tower|connector|multi_modal_projector)\.)": "",
                r"^vision_tower\.(vision_model\.)?": "vision_model.",
            },
            **fields,
        )


class _Edge(msgspec.Struct, forbid_unknown_fields=True):
    longest_edge: Size


class _Tiling(msgspec.Struct):
    size: _Edge = msgspec.field(default_factory=lambda: _Edge(4 * 364))
    max_image_size: _Edge = msgspec.field(default_factory=lambda: _Edge(364))
    do_image_splitting: bool = True


class Idefics3(Siglip):
    """A picture is cut into tiles, and then shown whole."""

    model_types: ClassVar = ("idefics3",)
    tunable: ClassVar = ("size", "do_image_splitting")
    processor: ClassVar = "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil"

    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32

    def spec(self, given: Given) -> VisionSpec:
        tiling = read_settings(given.settings, _Tiling)
        options = {"do_pad": False, "return_row_col_info": True}
        return self.of_squares(
            {tiling.max_image_size.longest_edge},
            convert(given.raw.get("scale_factor", 2), int),
            merger=Merger(
                before=self.norm("vision_model.post_layernorm"), matrices=("connector.modality_projection.proj.weight",)
            ),
            preparation=self.preparation(
                given,
                self.processor,
                msgspec.to_builtins(tiling),
                options=options,
                low_detail={"do_image_splitting": False},
            ),
            wording=Wording(
                "<image>",
                "<image>",
                _AROUND + "<global-img>{tokens}" + _AROUND,
                _AROUND + "<row_{row}_col_{column}>{tokens}",
            ),
        )


class SmolVlm(Idefics3):
    model_types: ClassVar = ("smolvlm",)
    processor: ClassVar = "smolvlm.image_processing_pil_smolvlm.SmolVLMImageProcessorPil"


class Gemma3(Siglip):
    model_types: ClassVar = ("gemma3",)

    def spec(self, given: Given) -> VisionSpec:
        size = read_settings(given.settings.get("size", {"height": 224, "width": 224}), dict[str, Size])
        processor = "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil"
        return self.of_squares(
            set(size.values()),
            self.side // math.isqrt(convert(given.raw.get("mm_tokens_per_image", 256), Size)),
            merger=Merger(
                before=self.norm("vision_model.post_layernorm"),
                averaged=True,
                after=TowerNorm("multi_modal_projector.mm_soft_emb_norm", self.layer_norm_eps, rms=True, offset=1.0),
                matrices=("multi_modal_projector.mm_input_projection_weight",),
                transposed=True,
            ),
            both_ways=True,
            preparation=self.preparation(given, processor, {"size": size}),
            wording=Wording("<start_of_image>", "<image_soft_token>", "\n\n<start_of_image>{tokens}<end_of_image>\n\n"),
        )

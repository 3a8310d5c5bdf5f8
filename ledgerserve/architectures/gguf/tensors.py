"""Where a GGUF file holds each tensor that the layers ask for. This undoes what llama.cpp's converter does."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from ledgerserve.architectures.gguf.config import gguf_family
from ledgerserve.architectures.gguf.facts import GgufFacts, layer_count
from ledgerserve.architectures.gguf.header import Header
from ledgerserve.architectures.layers import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LatentSpec,
    Layer,
    Mamba2Spec,
    MlpSpec,
    NormSpec,
)
from ledgerserve.architectures.mtp import FINAL_NORM, HIDDEN_NORM, MTP_LAYER, PROJECTION, TOKEN_NORM
from ledgerserve.architectures.spec import ModelSpec

Norm = TypeVar("Norm", NormSpec, NormSpec | None)
Mixer = AttentionSpec | DeltaNetSpec | Mamba2Spec | None

_OF_MTP_HEAD = {TOKEN_NORM: "enorm", HIDDEN_NORM: "hnorm", PROJECTION: "eh_proj", FINAL_NORM: "shared_head_norm"}
_PER_LAYER_TABLES = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_IN_LAYERS_WITH_OUTPUT_NORMS = {
    "mixer_output_norm": "post_attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp_output_norm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}


class Origin(NamedTuple):
    """A stored tensor, or some of it. Axes of size 1 do not count, and a vector has one number in each row."""

    name: str
    rows: Sequence[int] | None = None  # Those to take, in their order.
    total_rows: int | None = None  # With `rows`: how many there must be.
    columns: Sequence[range] = ()  # Their order, if it is not the stored one.
    stored_as: Literal["itself", "-exp", "unused"] = "itself"


Origins = Iterator[tuple[str, Origin]]


def gguf_spec(header: Header, spec: ModelSpec) -> ModelSpec:
    """The converter lays all families out alike, and adds a norm's offset. Only the tensors show which have biases."""
    endings = {name.split(".", 2)[-1] for name in header.tensors}

    def has_bias(*names: str) -> bool:
        return any(f"{name}.bias" in endings for name in names)

    def norm(one: Norm) -> Norm:
        return one and replace(one, offset=0.0)

    def mixer(one: Mixer) -> Mixer:
        if isinstance(one, AttentionSpec):
            biases = {
                "qkv_bias": has_bias("attn_q", "attn_qkv", "attn_kv_a_mqa"),
                "output_bias": has_bias("attn_output"),
            }
            return replace(one, head_norm=norm(one.head_norm), fused=False, **biases)
        if isinstance(one, DeltaNetSpec):
            return replace(one, by_key_head=False)
        return one and replace(one, conv_bias=has_bias("ssm_conv1d"), projection_bias=has_bias("ssm_in"))

    def dense(one: MlpSpec, module: str, ending: str) -> MlpSpec:
        names = ("gate_proj", "up_proj") if one.gated else ("up_proj",)
        return replace(one, bias=has_bias(f"ffn_up{ending}"), module=module, gate_up=names, down="down_proj")

    def mlp(one: MlpSpec | ExpertsSpec | None) -> MlpSpec | ExpertsSpec | None:
        if isinstance(one, ExpertsSpec):
            shared = one.shared and dense(one.shared, "mlp.shared_expert", "_shexp")
            # The converter folds each expert's factor into the scales of NVFP4.
            scales = one.scales and header.tensor("blk.0.ffn_down_exps.weight").type != "NVFP4"
            return replace(one, shared=shared, latent_bias=has_bias("ffn_latent_down"), scales=scales)
        return one and dense(one, "mlp", "")

    def layer(one: Layer) -> Layer:
        norms = {name: norm(getattr(one, name)) for name in ("mixer_norm", "mlp_norm", "output_norm")}
        return replace(one, mixer=mixer(one.mixer), mlp=mlp(one.mlp), **norms)

    layers, mtp_layer = tuple(map(layer, spec.layers)), spec.mtp_layer and layer(spec.mtp_layer)
    return replace(spec, layers=layers, mtp_layer=mtp_layer, final_norm=norm(spec.final_norm))


def tensor_origins(header: Header, spec: ModelSpec) -> dict[str, Origin]:
    """By the names that the layers of a `gguf_spec` may ask for. The file may lack some."""
    _, facts = gguf_family(header)
    ends = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
    layers = {f"model.layers.{index}": (index, layer) for index, layer in enumerate(spec.layers)}
    if spec.mtp_layer is not None:
        layers[MTP_LAYER] = layer_count(header), spec.mtp_layer
        ends |= {ours: f"blk.{layer_count(header)}.nextn.{theirs}" for ours, theirs in _OF_MTP_HEAD.items()}
    ends |= {f"model.{ours}": theirs for ours, theirs in _PER_LAYER_TABLES.items()}
    origins = {f"{ours}.weight": Origin(f"{theirs}.weight") for ours, theirs in ends.items()}
    for prefix, (index, layer) in layers.items():
        for ours, origin in _Block(header, facts, f"blk.{index}.", spec.hidden_size).origins(layer):
            origins[f"{prefix}.{ours}"] = origin._replace(name=f"blk.{index}.{origin.name}")
    return origins


class _Block(NamedTuple):
    """One layer of the file. Names are without its prefix."""

    header: Header
    facts: GgufFacts
    prefix: str
    hidden_size: int

    def origins(self, layer: Layer) -> Origins:
        mlp_norm = "post_attention_norm" if self._has("post_attention_norm") else "ffn_norm"
        yield from _modules("", input_layernorm=Origin("attn_norm"), post_attention_layernorm=Origin(mlp_norm))
        if isinstance(layer.mixer, LatentSpec):
            yield from self._latent(layer.mixer)
        elif isinstance(layer.mixer, AttentionSpec):
            yield from self._attention(layer.mixer)
        elif layer.mixer is not None:
            yield from self._delta_net(layer.mixer) if isinstance(layer.mixer, DeltaNetSpec) else _mamba2()
        if isinstance(layer.mlp, ExpertsSpec):
            yield from self._experts(layer.mlp)
        if isinstance(dense := layer.beside or layer.mlp, MlpSpec):
            yield from self._dense(dense)
        if layer.output_norm:
            yield from _modules("", **{ours: Origin(theirs) for ours, theirs in _IN_LAYERS_WITH_OUTPUT_NORMS.items()})
            yield "layer_scalar", Origin("layer_output_scale.weight")

    def _has(self, name: str) -> bool:
        return f"{self.prefix}{name}.weight" in self.header.tensors

    def _stacked(self, whole: str, **sizes: int) -> list[Origin]:
        """Tensors with these names and numbers of rows, unless the file holds them one after the other as `whole`."""
        if not self._has(whole) or self._has(next(iter(sizes))):
            return [Origin(name, range(size), size) for name, size in sizes.items()]
        ends = list(accumulate(sizes.values()))
        return [Origin(whole, range(end - size, end), ends[-1]) for size, end in zip(sizes.values(), ends, strict=True)]

    def _attention(self, spec: AttentionSpec) -> Origins:
        dim, kv = spec.head_dim, spec.kv_heads * spec.head_dim
        q, k, v = self._stacked("attn_qkv", attn_q=spec.heads * dim * (1 + spec.gated), attn_k=kv, attn_v=kv)
        if self.facts.paired_rope:
            halves = [*range(0, dim, 2), *range(1, dim, 2)]
            q = _reordered(q, [head * dim + row for head in range(spec.heads) for row in halves])
            k = _reordered(k, [head * dim + row for head in range(spec.kv_heads) for row in halves])
        yield from _modules("self_attn.", q_proj=q, k_proj=k, v_proj=v, o_proj=Origin("attn_output"))
        yield from _modules("self_attn.", q_norm=Origin("attn_q_norm"), k_norm=Origin("attn_k_norm"))
        yield "self_attn.sinks", Origin("attn_sinks.weight")
        if spec.kv_source is not None:  # The converter keeps what the checkpoint had.
            unused = {name: Origin(name, stored_as="unused") for name in ("attn_k", "attn_v", "attn_k_norm")}
            yield from _modules("self_attn.", **unused)

    def _latent(self, spec: LatentSpec) -> Origins:
        """Older files hold `kv_b_proj` whole. Some hold tensors of an indexer for layers that share a choice."""
        halves = ("k_b", "v_b") if self._has("attn_k_b") else ("kv_b",)
        yield from _modules("self_attn.", **{f"{x}_proj": Origin(f"attn_{x}") for x in ("q", "q_a", "q_b", *halves)})
        yield from _modules("self_attn.", **{f"{x}_a_layernorm": Origin(f"attn_{x}_a_norm") for x in ("q", "kv")})
        yield from _modules("self_attn.", kv_a_proj_with_mqa=Origin("attn_kv_a_mqa"), o_proj=Origin("attn_output"))
        for ours, theirs in {"wq_b": "attn_q_b", "wk": "attn_k", "k_norm": "k_norm", "weights_proj": "proj"}.items():
            origin = Origin(f"indexer.{theirs}", stored_as="itself" if spec.indexer else "unused")
            yield from _modules("self_attn.indexer.", **{ours: origin})

    def _dense(self, spec: MlpSpec) -> Origins:
        yield from _mlp("mlp.", "")
        stored = self.header.tensors.get(f"{self.prefix}ffn_up.weight")
        if spec.gated and stored and stored.rows == 2 * spec.size and not self._has("ffn_gate"):  # As in Phi-3.
            gate, up = self._stacked("ffn_up", gate=spec.size, up=spec.size)
            yield from _modules("mlp.", gate_proj=gate, up_proj=up)

    def _delta_net(self, spec: DeltaNetSpec) -> Origins:
        shape, heads = spec.shape, spec.shape.value_heads
        sharing, dim = heads // shape.key_heads, shape.value_dim
        tiled = self.facts.tiled_values and sharing > 1
        order = [head % sharing * shape.key_heads + head // sharing if tiled else head for head in range(heads)]
        values = [range(head * dim, (head + 1) * dim) for head in order]
        rows = [row for span in values for row in span]
        channels = [*range(2 * shape.keys), *(2 * shape.keys + row for row in rows)]
        qkv, z = self._stacked("attn_qkv_gate", attn_qkv=shape.channels, attn_gate=shape.values)
        b, a = self._stacked("ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
        if self._has("ssm_ba"):  # Qwen3-Next's are stored for one key head after the other.
            b, a = _by_group("ssm_ba", shape.key_heads, sharing, sharing)
        if self._has("ssm_in"):  # So are these, in its first files.
            q, k, v, z = _by_group("ssm_in", shape.key_heads, *[shape.key_dim] * 2, *[sharing * dim] * 2)
            qkv = q._replace(rows=[row for part in (q, k, v) for row in part.rows or ()])
        yield from _modules(
            "linear_attn.",
            in_proj_qkv=_reordered(qkv, channels),
            in_proj_z=_reordered(z, rows),
            in_proj_b=_reordered(b, order),
            in_proj_a=_reordered(a, order),
            conv1d=Origin("ssm_conv1d", channels, shape.channels),
            norm=Origin("ssm_norm"),
            out_proj=Origin("ssm_out", columns=values if tiled else ()),
        )
        yield "linear_attn.dt_bias", Origin("ssm_dt.bias", order, heads)
        yield "linear_attn.A_log", Origin("ssm_a", order, heads, stored_as="-exp")

    def _experts(self, spec: ExpertsSpec) -> Origins:
        """They are stacked in the file, and quantized weights are matrices, so each is given by itself."""
        size, hidden = spec.size, spec.latent_size or self.hidden_size
        if self._has("ffn_gate_up_exps"):
            gate, up = ("ffn_gate_up_exps", 2 * size, 0, size), ("ffn_gate_up_exps", 2 * size, size, size)
        else:
            gate, up = ("ffn_gate_exps", size, 0, size), ("ffn_up_exps", size, 0, size)
        stacks = {"gate": gate, "up": up, "down": ("ffn_down_exps", hidden, 0, hidden)}
        for part, (name, stride, first, count) in stacks.items():
            for expert in range(spec.count):
                rows = range(expert * stride + first, expert * stride + first + count)
                yield from _modules(
                    f"mlp.experts.{expert}.", **{f"{part}_proj": Origin(name, rows, spec.count * stride)}
                )
        yield from _modules("mlp.", gate=Origin("ffn_gate_inp"), shared_expert_gate=Origin("ffn_gate_inp_shexp"))
        yield "mlp.gate.scale", Origin("ffn_gate_inp.scale")
        yield "mlp.gate.per_expert_scale", Origin("ffn_down_exps.scale")
        yield "mlp.gate.e_score_correction_bias", Origin("exp_probs_b.bias")
        yield from _modules("mlp.", fc1_latent_proj=Origin("ffn_latent_down"), fc2_latent_proj=Origin("ffn_latent_up"))
        yield from _mlp("mlp.shared_expert.", "_shexp")


def _mamba2() -> Origins:
    yield from _modules("mamba.", in_proj=Origin("ssm_in"), out_proj=Origin("ssm_out"))
    yield from _modules("mamba.", conv1d=Origin("ssm_conv1d"), norm=Origin("ssm_norm"))
    yield "mamba.dt_bias", Origin("ssm_dt.bias")
    yield "mamba.A_log", Origin("ssm_a", stored_as="-exp")
    yield "mamba.D", Origin("ssm_d")


def _mlp(prefix: str, ending: str) -> Origins:
    return _modules(prefix, **{f"{part}_proj": Origin(f"ffn_{part}{ending}") for part in ("gate", "up", "down")})


def _modules(prefix: str, **origins: Origin) -> Origins:
    for module, origin in origins.items():
        yield f"{prefix}{module}.weight", origin._replace(name=f"{origin.name}.weight")
        yield f"{prefix}{module}.bias", origin._replace(name=f"{origin.name}.bias", columns=())


def _reordered(origin: Origin, order: Sequence[int]) -> Origin:
    assert origin.rows is not None
    return origin._replace(rows=[origin.rows[index] for index in order])


def _by_group(name: str, groups: int, *sizes: int) -> list[Origin]:
    """The parts of a tensor that holds, for each group, these numbers of rows of each."""
    stride = sum(sizes)
    spans = [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    return [Origin(name, [g * stride + row for g in range(groups) for row in span], groups * stride) for span in spans]

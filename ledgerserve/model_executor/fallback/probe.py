"""Finds out what a transformers model asks of attention, and refuses one that would be silently wrong on ours.

Many sequences go through the model as one, so tokens must meet only in attention, and take their place only from
`position_ids`. The head is ours, so all that the model does after it must be a factor. Each of these is tried.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.protocol.errors import ConfigError

# Given q, k and v as [tokens, heads, head_dim], the mask and the options, it gives [tokens, heads * head_dim].
Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]

_PAGED, _PROBED = "ledgerserve", "ledgerserve_probe"
_UNDERSTOOD = {"scaling", "sliding_window", "is_causal", "position_ids", "cache_position", "return_dict"}
_PROBE_TOKENS = 8


class Wanted(NamedTuple):
    """By one layer."""

    scale: float
    window: int


class UnfitError(ConfigError):
    def __init__(self, spec: ModelSpec, reason: str) -> None:
        super().__init__(f"{spec.architecture} would be wrong on our paged attention: {reason}. Choose another model.")


class FailedTrialError(UnfitError):
    pass


def run(network: PreTrainedModel, tokens: Tensor, positions: Tensor, attend: Attend, **more: Tensor) -> Tensor:
    """What would go into the head, times the factor that follows it: a row for each token."""
    with torch.no_grad():
        output = network(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend, **more)
    hidden: Tensor = output.logits[0]
    return hidden


def probe(network: PreTrainedModel, spec: ModelSpec) -> tuple[list[Wanted], float]:
    """Takes the model's head off and readies it for `run`. Gives each layer's wishes, and the factor on the logits."""
    AttentionMaskInterface.register(_PROBED, partial(_window_of_mask, spec))
    for name in (_PAGED, _PROBED):
        AttentionInterface.register(name, _attention)
    head = nn.Identity()
    try:
        network.set_output_embeddings(head)  # type: ignore[no-untyped-call]
        network.set_attn_implementation(_PROBED)
        wanted, factor = _try(network, head, spec)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FailedTrialError(spec, f"a trial run ended with {type(error).__name__}: {error}") from error
    network.set_attn_implementation(_PAGED)  # No masks are made for this name.
    return wanted, factor


def _try(network: PreTrainedModel, head: nn.Module, spec: ModelSpec) -> tuple[list[Wanted], float]:
    wanted: list[Wanted] = []

    def alone(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """Depends on all three, but on no other token."""
        wanted.append(_wanted(spec, q, k, v, mask, options))
        return (q.tanh() + (k.tanh() + v).repeat_interleave(q.shape[1] // k.shape[1], dim=1)).flatten(1)

    positions = torch.arange(min(_PROBE_TOKENS, spec.context_length))
    tokens, everything = (positions * 37 + 11) % spec.vocab_size, torch.ones(1, len(positions))
    trial = partial(run, network, attend=alone, attention_mask=everything)
    forward = trial(tokens, positions).float()
    if len(wanted) != (layers := len(spec.layers)):
        raise UnfitError(spec, f"its {layers} layers attend {len(wanted)} times")
    backward = trial(tokens.flip(0), positions.flip(0)).float().flip(0)
    if (forward - backward).norm() > forward.norm() * (1e-4 if spec.dtype == "float32" else 2e-2):
        raise UnfitError(spec, "its tokens affect each other outside attention, or it ignores their positions")
    logits = torch.tensor([1.0, -4.0, 64.0, -1024.0])
    with head.register_forward_hook(lambda module, given, result: logits[None, None].clone()):
        factors = trial(tokens, positions)[0] / logits
    if not torch.allclose(factors, factors[0]):
        raise UnfitError(spec, "it caps its logits")
    return wanted[:layers], float(factors[0])


def _wanted(spec: ModelSpec, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Wanted:
    asked = [key for key, value in options.items() if isinstance(value, Tensor) or value]
    if unknown := [key for key in asked if key not in _UNDERSTOOD]:
        raise UnfitError(spec, f"its attention takes `{unknown[0]}`")
    if options.get("is_causal") is False:
        raise UnfitError(spec, "it attends in both directions")
    shapes, kv = [tuple(x.shape[1:]) for x in (q, k, v)], spec.kv[0]
    if shapes != [(heads, kv.head_dim) for heads in (spec.heads(kv.layer), kv.kv_heads, kv.kv_heads)]:
        raise UnfitError(spec, f"its queries, keys and values have the shapes {shapes}, unlike what config.json says")
    if not isinstance(mask, _Window) or mask.size is None:
        raise UnfitError(spec, "its attention mask is neither causal nor a sliding window")
    return Wanted(float(options.get("scaling") or kv.head_dim**-0.5), mask.size)


class _Window(NamedTuple):
    """Stands in for a mask. Some models say how far they look only through that."""

    size: int | None  # None for another pattern, which does no harm unless a layer uses it.


def _window_of_mask(
    spec: ModelSpec, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: object
) -> _Window:
    zero, keys = torch.tensor(0), torch.arange(spec.context_length)
    for query in keys[[0, len(keys) // 2, -1]]:
        expected = (keys <= query) & (keys > query - (local_size or len(keys)))
        if not (mask_function(zero, zero, query, keys) == expected).all():
            return _Window(None)
    return _Window(local_size or 0)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    return attend(q, k, v, attention_mask, options).to(q.dtype).reshape(1, *q.shape), None

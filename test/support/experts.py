"""Routed experts, as a trainer reads them and as transformers chooses them."""

import base64
import functools
import json
import re

import numpy as np
import torch
from support.checkpoints import transformers_class


@functools.cache
def _model(folder):
    kind = transformers_class(json.loads((folder / "config.json").read_text())["model_type"])
    return kind.from_pretrained(folder, dtype=torch.float32)


def transformers_experts(folder, tokens):
    """[tokens, layers, experts per token], ascending. A dense layer has zeros."""
    model, chosen = _model(folder), {}
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs, layer=int(found[1]): chosen.update({layer: inputs[1]}))
        for name, module in model.named_modules()
        if (found := re.search(r"layers\.(\d+)\.mlp\.experts$", name))
    ]
    with torch.inference_mode():
        model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    zeros = torch.zeros_like(next(iter(chosen.values())))
    layers = [chosen.get(layer, zeros) for layer in range(model.config.num_hidden_layers)]
    return torch.stack(layers, 1).sort().values.numpy()


def assert_routed_as_in_transformers(folder, tokens, encoded, first=0):
    """`tokens` are the prompt and the output."""
    expected = transformers_experts(folder, tokens[:-1])[first:]
    ours = np.frombuffer(base64.b64decode(encoded), np.int32)
    np.testing.assert_array_equal(ours.reshape(expected.shape), expected)

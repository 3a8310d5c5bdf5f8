"""Adapters that PEFT itself makes, saves and runs."""

import json
import warnings

import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import transformers_class

from ledgerserve.architectures.lora.reader import read_adapter
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.adapters import AdapterRef

LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EVERYTHING = [*LINEAR, "embed_tokens", "lm_head"]
WITH_SLOTS = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"], "max_loras_per_batch": 3}


def base_of(model):
    kind = json.loads((model / "config.json").read_text())["model_type"]
    return transformers_class(kind).from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def random_adapter(folder, model, *, seed=0, size=0.3, spared=("vis",), **options):
    """Neither factor is zero, except in modules whose names hold one of `spared`. `options` are LoraConfig's.

    Each module's change is about `size` of its result in a tiny checkpoint.
    """
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": LINEAR} | options)
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = get_peft_model(base_of(model), config)
        for name, weight in adapted.named_parameters():
            if ".lora_" in name and not any(part in name for part in spared):
                factor = size / 2 if "_B." in name else 1
                weight.copy_(torch.randn(weight.shape, generator=generator) * factor / weight.shape[1] ** 0.5)
        adapted.save_pretrained(folder)
    return folder


def peft_logprobs(model, adapter, tokens):
    """Of the adapter as PEFT reads it back."""
    from peft import PeftModel

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = PeftModel.from_pretrained(base_of(model), adapter)
        return adapted(input_ids=torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)


def registered(adapter, model):
    """As sequences name it to a worker."""
    checked, file = read_adapter(adapter, read_model_spec(model, Config()), model), adapter / "checked"
    file.write_bytes(checked.data)
    return AdapterRef(adapter.name, checked.digest, str(file))


def in_slot(adapter, slot):
    """For a `Job`."""
    return {"adapter": adapter, "adapter_slot": slot}


def edited(source, folder, tensors=lambda tensors: tensors, **options):
    """A copy with other options, or with what `tensors` makes of its own."""
    folder.mkdir()
    config = json.loads((source / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    save_file(tensors(load_file(source / "adapter_model.safetensors")), folder / "adapter_model.safetensors")
    return folder

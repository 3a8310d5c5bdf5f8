"""Tiny random models that see, pictures for them, and what transformers makes of both."""

import base64
import hashlib
import importlib
import io
import json

import numpy as np
import torch
from PIL import Image as Picture
from safetensors.torch import load_file, save_file
from support.checkpoints import TOKENIZER_SIZE, tiny_checkpoint
from tokenizers import Tokenizer

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.vision.reader import with_vision
from ledgerserve.config.settings import Config
from ledgerserve.frontend.images.decode import tiles_of
from ledgerserve.protocol.inputs import Image

TOKEN = TOKENIZER_SIZE  # The first that is added.
_SIGLIP = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"patch_size": 4, "image_size": 32}
_QWEN = {"depth": 3, "hidden_size": 24, "intermediate_size": 40, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 36}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
_AREA = {"min_pixels": 256, "max_pixels": 3200, "patch_size": 4}
_OF_IDEFICS = ["<image>", "<fake_token_around_image>", "<global-img>"], _TILES
_OF_QWEN = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"], _AREA
_OF_GEMMA = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"], {"size": {"height": 32, "width": 32}}
# By type: its tower, its tokens, and its image processor's settings.
SEEING = {
    "idefics3": (_SIGLIP, *_OF_IDEFICS),
    "smolvlm": (_SIGLIP, *_OF_IDEFICS),
    "gemma3": (_SIGLIP, *_OF_GEMMA),
    "qwen2_vl": ({"depth": 2, "embed_dim": 24, "hidden_size": 64, "num_heads": 2, "patch_size": 4}, *_OF_QWEN),
    "qwen2_5_vl": (_QWEN | {"window_size": 24, "fullatt_block_indexes": [1]}, *_OF_QWEN),
    "qwen3_vl": (_QWEN3 | {"deepstack_visual_indexes": [0, 1]}, *_OF_QWEN),
    "qwen3_5": (_QWEN3, *_OF_QWEN),
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def seeing_checkpoint(folder, model_type, **options):
    from transformers import AutoConfig, AutoModelForImageTextToText
    from transformers.core_model_loading import revert_weight_conversion

    folder, (tower, tokens, settings) = tiny_checkpoint(folder, model_type, **options), SEEING[model_type]
    outer = {"vision_config": tower, "image_token_id": TOKEN, "image_token_index": TOKEN, "mm_tokens_per_image": 16}
    _update(folder / "config.json", outer)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | _COLOURS))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = TEMPLATE.replace("PLACEHOLDER", vision_of(folder).wording.placeholder)
    _update(folder / "tokenizer_config.json", {"chat_template": template})
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, usual in model.named_parameters():
        noise = torch.randn(usual.shape, generator=generator)
        if _is_of_tower(name):
            weights[name] = (
                name.endswith("weight") + 0.3 * noise if usual.ndim == 1 else noise / noise[0].numel() ** 0.5
            )
    text = {name: weight for name, weight in load_file(folder / "model.safetensors").items() if not _is_of_tower(name)}
    save_file(
        {name: w.clone() for name, w in (text | revert_weight_conversion(model, weights)).items()},
        folder / "model.safetensors",
    )
    return folder


def _is_of_tower(name):
    return any(word in name for word in ("vision", "visual", "connector", "projector"))


def _update(path, keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def vision_of(folder, **settings):
    config = Config(**settings)
    return with_vision(read_model_spec(folder, config), folder, config).vision


def picture(width=70, height=45, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Picture.fromarray(coarse).resize((width, height), Picture.Resampling.NEAREST)


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def _processor(folder):
    module, _, name = vision_of(folder).preparation.processor.rpartition(".")
    return getattr(importlib.import_module(f"transformers.models.{module}"), name)


def prompt_of(folder, *parts):
    """Tokens and images for a scheduler, from lists of tokens and from pictures."""
    spec, tokens, images = vision_of(folder), [], []
    processor = _processor(folder)(**spec.preparation.settings)
    for part in parts:
        for tile in [] if isinstance(part, list) else tiles_of(processor, part, spec.preparation.options)[1]:
            rows, columns = (side // spec.token_pixels for side in tile.shape[1:])
            images.append(Image(len(tokens), rows, columns, hashlib.sha256(tile.tobytes()).digest(), tile.tobytes()))
            tokens += [TOKEN] * (rows * columns) + [TOKEN + 2]
        tokens += part if isinstance(part, list) else []
    return tokens, tuple(images)


def expected_logprobs(folder, prompt, output, pictures):
    """Transformers' for each token of the output, with its own preparation of the pictures."""
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    pixels = dict(_processor(folder).from_pretrained(folder)([pictures], return_tensors="pt"))
    ids = torch.tensor([prompt + output])
    is_image = (ids == model.config.image_token_id) & (torch.arange(ids.shape[1]) < len(prompt))
    assert is_image.sum() == (ids == model.config.image_token_id).sum(), "the output holds the token of images"
    if "image_grid_thw" in pixels:
        pixels["mm_token_type_ids"] = is_image.int()
    elif model.config.model_type == "gemma3":
        pixels = {"pixel_values": pixels["pixel_values"], "token_type_ids": is_image.int()}
    with torch.no_grad():
        logits = model(ids, **pixels).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1)[range(len(output)), output].tolist()

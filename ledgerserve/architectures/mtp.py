"""The head that a model was trained with for multi-token prediction (MTP), and its tensors' names.

The layers ask for them as Qwen publishes them. They are loaded only for speculation, and never count as unused.
"""

from pathlib import Path
from typing import Literal

from ledgerserve.architectures.files import SAFETENSORS_INDEX, read_json_object, renamed
from ledgerserve.protocol.errors import ConfigError

MtpLayout = Literal["own prefix", "next layer"]  # Under `mtp.`, or as the layer after the model's last.

MTP_LAYER = "mtp.layers.0"
TOKEN_NORM, HIDDEN_NORM = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
PROJECTION, FINAL_NORM = "mtp.fc", "mtp.norm"
SAVED_WITHOUT_HEAD = "It was saved without its MTP head, as transformers and many quantizers do."
OTHER_DRAFTER = "Choose a checkpoint that has one, or another --speculative-algorithm."


def next_layer_names(layers: int) -> dict[str, str]:
    """For `ModelSpec.tensor_names`. That layer's copies of the embedding and the model's head are never read."""
    own = {"enorm": TOKEN_NORM, "hnorm": HIDDEN_NORM, "eh_proj": PROJECTION, r"shared_head\.norm": FINAL_NORM}
    prefix = rf"^model\.layers\.{layers}\."
    return {rf"{prefix}{theirs}\.": f"{ours}." for theirs, ours in own.items()} | {prefix: f"{MTP_LAYER}."}


def check_index(folder: Path, tensor_names: dict[str, str]) -> None:
    """A checkpoint in several files lists its tensors in one that is downloaded before them."""
    if not (path := folder / SAFETENSORS_INDEX).exists():
        return
    keys = read_json_object(path).get("weight_map")
    if isinstance(keys, dict) and not any(renamed(key, tensor_names).startswith("mtp.") for key in reversed(keys)):
        raise ConfigError(f"{path} lists no tensor for the drafter. {SAVED_WITHOUT_HEAD} {OTHER_DRAFTER}")

"""Finds the weights that a request names, or reads those that it carries. Nothing here is ever unpickled."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, deserialize

from ledgerserve.architectures.origin import Origin, files_in
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError, RequestError
from ledgerserve.protocol.updates import DTYPES, TensorSpec, WriteTensors

Fetch = Callable[[Config], Path]  # Gives the folder of the config's model, with its weights.

_MAY_DIFFER = ("eos_token_ids", "warnings")
_TORCH_NAMES = {stored: name for name, (stored, _) in DTYPES.items()}


def find_checkpoint(config: Config, own: ModelSpec, fetch: Fetch, model_path: str) -> Origin:
    config = replace(
        config, model_path=model_path, tokenizer_path=None, revision=None, load_format="auto", dtype=own.dtype
    )
    try:
        folder = fetch(config)
        given, origin = read_model_spec(folder, config).facts(), Origin(str(folder), files_in(folder))
    except ConfigError as error:
        raise RequestError(str(error), "model_path") from error
    except (OSError, RuntimeError, ValueError) as error:
        raise RequestError(f"`model_path` cannot be read: {str(error)[:200]}.", "model_path") from error
    for name, value in own.facts().items():
        if name not in _MAY_DIFFER and (other := given.get(name)) != value:
            raise RequestError(
                f"{model_path} is another model: its {name} is {other}, not {value}. Only the weights may "
                "differ. Start a new server for it.",
                "model_path",
            )
    return origin


def read_safetensors(data: bytes) -> WriteTensors:
    try:
        stored = deserialize(data)  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise RequestError(
            f"The tensors are not in the safetensors format ({str(error)[:200]}), and a pickle is never read. Send "
            "`base64(safetensors.torch.save(tensors))`, or use /update_weights_from_distributed."
        ) from error
    for name, tensor in stored:
        if tensor["dtype"] not in _TORCH_NAMES:
            raise RequestError(f"{name[:200]} comes as {tensor['dtype']}. Send bfloat16, float16 or float32.")
    specs = [TensorSpec(name, _TORCH_NAMES[tensor["dtype"]], tuple(tensor["shape"])) for name, tensor in stored]
    return WriteTensors(specs, [tensor["data"] for _, tensor in stored])

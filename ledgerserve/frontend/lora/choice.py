"""What `model` and `lora_path` ask for. `base:adapter` wins over `lora_path`, and that over an adapter's bare name."""

from collections.abc import Collection, Sequence

from ledgerserve.config.lora import serves_an_adapter
from ledgerserve.config.settings import Config
from ledgerserve.protocol.adapters import lora_is_off, unknown_adapter
from ledgerserve.protocol.control import Controller
from ledgerserve.protocol.errors import RequestError

LoraPath = str | Sequence[str | None] | None  # An adapter's name, or one for each prompt.

_UNNAMED = "", "default"  # SGLang's examples send the second.


class AdapterChooser:
    def __init__(self, config: Config, controller: Controller) -> None:
        self._is_on, self._controller, self._served = config.enable_lora, controller, config.model_name
        self.default = config.model_name if serves_an_adapter(config) else None
        self.base_name = config.model_path if self.default else config.model_name
        self._own_names = (config.model_name, config.model_path) if self._is_on else (config.model_name,)

    def choose(self, model: str | None, lora_path: LoraPath, prompts: int) -> list[str | None]:
        """The name of each prompt's adapter, or None for the base model. Raises RequestError."""
        model, loaded = model or "", self._controller.status().adapters if self._is_on else {}
        if name := self._after_colon(model, loaded):
            return [self._known(name, "model", loaded)] * prompts
        names = [lora_path] * prompts if isinstance(lora_path, str) else lora_path or [None] * prompts
        if len(names) != prompts:
            raise RequestError(f"`lora_path` holds {len(names)} values for {prompts} prompts.", "lora_path")
        otherwise = None if all(names) else self._by_bare_name(model, loaded)
        return [self._known(name, "lora_path", loaded) if name else otherwise for name in names]

    def is_prefix_of(self, model: str) -> bool:
        """Whether `model` names this model, alone or before a colon."""
        return any(f"{model}:".startswith(f"{name}:") for name in self._own_names)

    def _after_colon(self, model: str, loaded: Collection[str]) -> str:
        """A name may itself hold colons. As in SGLang, any base will do, but without LoRA any name is the model's."""
        if ":" not in model or model in self._own_names or model in loaded:
            return ""
        if model == f"{self._served}:latest" and not self._is_on:  # As Ollama's clients write any name.
            return ""
        if bases := [name for name in self._own_names if model.startswith(f"{name}:")]:
            return model[max(map(len, bases)) + 1 :]
        return model.partition(":")[2] if self._is_on else ""

    def _by_bare_name(self, model: str, loaded: Collection[str]) -> str | None:
        if model in loaded:
            return model
        if not self._is_on or model.removesuffix(":") == self.base_name:
            return None
        if model.removesuffix(":") in (*_UNNAMED, self._served):
            return self.default and self._known(self.default, "model", loaded)
        return None if self.is_prefix_of(model) else self._known(model, "model", loaded)

    def _known(self, name: str, param: str, loaded: Collection[str]) -> str:
        if name not in loaded:
            raise unknown_adapter(name, param) if self._is_on else lora_is_off(param)
        return name

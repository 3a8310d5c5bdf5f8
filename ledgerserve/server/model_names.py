"""The names that a server answers to: those of its models, and of their adapters."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ledgerserve.frontend.frontend import Frontend
from ledgerserve.protocol.adapters import LoadedAdapter, unknown_adapter
from ledgerserve.protocol.errors import RequestError, unknown_model


class Named(NamedTuple):
    frontend: Frontend
    adapter: LoadedAdapter | None = None


def listed_names(served: Sequence[Frontend]) -> dict[str, Named]:
    """The served names come first. An adapter whose bare name would not find it is listed as `base:adapter`."""
    loaded = [(one, one.controller.status().adapters) for one in served]
    names = {one.config.model_name: Named(one, own.get(one.config.model_name)) for one, own in loaded}
    uses = Counter([*names, *(name for _, own in loaded for name in own)])
    for one, own in loaded:
        names.setdefault(one.adapters.base_name, Named(one))
        for name in (name for name in own if name != one.config.model_name):
            names[name if uses[name] == 1 else f"{one.config.model_name}:{name}"] = Named(one, own[name])
    return names


def owner_of(model: str, served: Sequence[Frontend]) -> str:
    """The served name of the model that has this adapter or base. Raises RequestError."""
    with_name = [one.config.model_name for one in served if model in one.controller.status().adapters]
    if len(with_name) > 1:
        choices = " or ".join(repr(f"{base}:{model}") for base in with_name)
        raise RequestError(f"Several models have an adapter named {model!r}. Set `model` to {choices}.", "model")
    if with_name:
        return with_name[0]
    if prefixes := [one.config.model_name for one in served if model.startswith(f"{one.config.model_name}:")]:
        return max(prefixes, key=len)
    if bases := [one.config.model_name for one in served if one.adapters.is_prefix_of(model)]:
        return bases[0]
    if any(one.config.enable_lora for one in served):
        models = ", ".join(repr(one.config.model_name) for one in served)
        message = f"{unknown_adapter(model, 'model')} Without an adapter, this server has {models}."
        raise RequestError(message, "model", code="model_not_found")
    raise unknown_model(model, (one.config.model_name for one in served))


def untagged(model: str, served: Sequence[Frontend]) -> str:
    """Ollama's clients add `:latest` to a name."""
    return model.removesuffix(":latest") if model.endswith(":latest") and model not in listed_names(served) else model

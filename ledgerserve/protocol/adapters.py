"""A LoRA adapter: as the user gives it, as the registry lists it, and as it travels with each sequence."""

from typing import Annotated

import msgspec

from ledgerserve.protocol.errors import RequestError

AdapterName = Annotated[str, msgspec.Meta(min_length=1, max_length=512, pattern=r"^[^\x00-\x1f\x7f]*$(?!\n)")]
AdapterPath = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class AdapterSource(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    lora_name: AdapterName
    lora_path: AdapterPath  # A folder, or a name on the hub.
    pinned: bool = False


class LoadedAdapter(msgspec.Struct, frozen=True, gc=False):
    source: AdapterSource
    digest: bytes
    created_s: int


class AdapterRef(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Slots and cached KV belong to the digest, so two names for one content share them."""

    name: str
    digest: bytes  # SHA-256 of `file`.
    file: str  # The server's own copy of its tensors and scales. It stays while any sequence needs it.
    pinned: bool = False  # It keeps its slot while no sequence uses it.


def lora_is_off(param: str) -> RequestError:
    message = f"`{param}` names a LoRA adapter, and LoRA is not enabled. Start the server with --enable-lora."
    return RequestError(message, param)


def unknown_adapter(name: str, param: str) -> RequestError:
    message = (
        f"`{param}` asks for {name[:200]!r}, and no LoRA adapter of that name is loaded. GET /v1/models lists the "
        "names, and POST /load_lora_adapter adds one."
    )
    return RequestError(message, param, code="model_not_found")

"""A LoRA adapter, as it travels with each sequence that uses it."""

import msgspec


class AdapterRef(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Slots and cached KV belong to the digest, so two names for one content share them."""

    name: str
    digest: bytes  # SHA-256 of `file`.
    file: str  # The server's own copy of its tensors and scales. It stays while any sequence needs it.
    pinned: bool = False  # It keeps its slot while no sequence uses it.

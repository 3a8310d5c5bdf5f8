"""What this rank's KV is, for the disk tier and for the other side of a pair. It follows the weights."""

import secrets
from collections.abc import Callable
from pathlib import Path

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.kv_transfer.migration import Install
from ledgerserve.kv_transfer.records import KV_DTYPE, PAGE_SIZE, Identity, KvLayout
from ledgerserve.kv_transfer.storage_key import config_digest, json_digest, kv_settings, storage_root, weights_digest
from ledgerserve.kv_transfer.storage_key_v1 import RootV1
from ledgerserve.protocol.messages import WorkerInfo
from ledgerserve.protocol.version import VERSION

_LABELS = {
    "kernel_backend": "kernel_backend (--kernel-backend)",
    "model_impl": "the model's code (--model-impl)",
    "dtype": "dtype (--dtype)",
    "kv_cache_dtype": KV_DTYPE,
    "page_size": PAGE_SIZE,
    "quantization": "quantization (--quantization)",
    "weights": "the weights' digest",
    "config": "the digest of the model's configuration",
    "longrope": "longrope's factors (--context-length)",
    "draft_weights": "the draft model (--speculative-draft-model-path)",
    "draft_config": "the digest of the draft model's configuration",
    "mtp_head": "the model's own head (--speculative-algorithm NEXTN)",
}


class KvIdentity:
    def __init__(
        self,
        config: Config,
        spec: ModelSpec,
        info: WorkerInfo,
        layout: KvLayout,
        folder: Path,
        draft_folder: Path | None,
    ) -> None:
        self._config, self._layout, self._deterministic = config, layout, info.deterministic
        self._windows = "freed" if spec.window else "kept"
        self._settings = self._first = kv_settings(config, spec, info, folder, draft_folder)
        self._checkpoint = self._settings["weights"]  # Its digest.
        self._v1 = RootV1(config, spec, info, folder, draft_folder)
        self._numerics = {"tp_size": str(spec.shard.mlp.size), "attention_tp_size": str(spec.shard.mixer.size)}
        if spec.shard.expert_groups > 1:
            self._numerics["ep_size"] = str(spec.shard.expert_groups)
        self._forget_probe(private=False)

    def weights_changed(self, folder: Path | None, *, cache_kept: bool) -> None:
        """None is dummy weights. A kept cache mixes old KV with new, so it is never shared."""
        self._checkpoint = weights_digest(self._config, folder)
        self._settings = self._first | {"weights": self._checkpoint}
        if folder is not None and self._settings["model_impl"] == "native":  # Transformers' code keeps the first.
            self._settings["config"] = config_digest(folder, self._config.json_model_override_args)
        self._forget_probe(private=cache_kept)

    def tensors_changed(self, digests: dict[str, str], *, whole: bool, cache_kept: bool) -> None:
        """`digests` are of those that replace the checkpoint's. It no longer counts if they are the `whole` model."""
        self._settings = self._settings | {"weights": json_digest([None if whole else self._checkpoint, digests])[:32]}
        self._forget_probe(private=cache_kept)

    @property
    def lineage(self) -> dict[str, str]:
        """What another replica needs in order to know a copy of these weights by the same name."""
        return self._settings | {"checkpoint": self._checkpoint}

    @lineage.setter
    def lineage(self, lineage: dict[str, str]) -> None:
        self._settings = dict(lineage)
        self._checkpoint = self._settings.pop("checkpoint")
        self._forget_probe(private=False)

    def take_probe(self, probe: Callable[[], dict[str, str]]) -> None:
        self._numerics["probe"] = json_digest(probe()) if self._deterministic else "none"
        self.needs_probe, self._shared = False, True

    @property
    def for_peer(self) -> Identity:
        """The two sides of a KV transfer must be one release, but what is stored outlives it."""
        labelled = {label: self._settings.get(name, "none") for name, label in _LABELS.items()}
        transport = {"the transport (--disaggregation-transfer-backend)": self._config.disaggregation_transfer_backend}
        windows = {"KV that has left a window (--disable-hybrid-swa-memory)": self._windows}
        experts = {"--enable-return-routed-experts": "on" if self._config.enable_return_routed_experts else "off"}
        return {"ledgerserve's version": VERSION} | labelled | transport | windows | experts

    @property
    def numerics(self) -> str:
        """Two sides with the same compute KV with the same bits."""
        return json_digest(self._numerics)

    def roots(self, installs: list[Install]) -> list[bytes]:
        """The one to write under, then those of these installations of release 0.1.0."""
        old = [self._v1.root(self._settings, self._layout, install) for install in installs if self._shared]
        return list(dict.fromkeys([storage_root(self._settings, self._numerics, self._layout), *filter(None, old)]))

    def _forget_probe(self, *, private: bool) -> None:
        self._numerics["probe"] = secrets.token_hex()
        self.needs_probe, self._shared = not private, False

"""Makes the drafter that the flags ask for."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import DRAFT_FLAG, Config
from ledgerserve.model_executor.drafters.base import Drafter
from ledgerserve.model_executor.drafters.eagle3 import Eagle3Drafter
from ledgerserve.model_executor.drafters.ngram import NgramDrafter
from ledgerserve.model_executor.drafters.standalone import StandaloneDrafter
from ledgerserve.protocol.errors import ConfigError


def choose_drafter(
    config: Config, spec: ModelSpec, backend_name: Any, folder: Path | None, tokenizer_folder: Path
) -> Drafter | None:
    """`spec` and `backend_name` are the target's, and `folder` is the draft model's."""
    algorithm = config.speculative_algorithm
    if algorithm is None:
        return None
    if algorithm == "NGRAM":
        return NgramDrafter(config)
    assert folder is not None
    config = replace(config, kernel_backend=backend_name)  # They share tensors, so neither may fall back alone.
    config = replace(config, quantization=spec.rounding(config))  # The name of the target's scheme rounds no draft.
    try:
        if algorithm == "EAGLE3":
            return Eagle3Drafter(config, spec, folder)
        return StandaloneDrafter(config, spec, folder, tokenizer_folder)
    except ConfigError as error:
        raise ConfigError(
            f"{DRAFT_FLAG} {config.speculative_draft_model_path} cannot go with --speculative-algorithm {algorithm}. "
            f"{error}"
        ) from error

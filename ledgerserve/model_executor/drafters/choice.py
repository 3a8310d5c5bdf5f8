"""Makes the drafter that the flags ask for."""

from dataclasses import replace
from typing import Any

from ledgerserve.architectures.draft import naming_the_draft
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.distributed.context import ParallelContext
from ledgerserve.model_executor.drafters.base import Drafter
from ledgerserve.model_executor.drafters.eagle3 import Eagle3Drafter
from ledgerserve.model_executor.drafters.eagle3_head import fused_layers
from ledgerserve.model_executor.drafters.mtp import MtpDrafter
from ledgerserve.model_executor.drafters.ngram import NgramDrafter
from ledgerserve.model_executor.drafters.standalone import StandaloneDrafter
from ledgerserve.model_executor.model_source import Folders


def choose_drafter(
    config: Config, spec: ModelSpec, backend_name: Any, folders: Folders, parallel: ParallelContext
) -> tuple[Drafter | None, list[int]]:
    """Also gives the layers whose inputs it reads, which is all that a later stage of a pipeline gets.

    `spec` and `backend_name` are the target's.
    """
    algorithm, first = config.speculative_algorithm, spec.own_layers.start == 0
    if not config.drafts_with_kv:
        return NgramDrafter(config) if algorithm and first else None, []
    config = replace(config, kernel_backend=backend_name)  # They share tensors, so neither may fall back alone.
    if config.uses_mtp_head:
        return MtpDrafter(config, spec, parallel) if first else None, [len(spec.layers)]
    assert folders.draft is not None
    config = replace(config, quantization=spec.rounding(config))  # The name of the target's scheme rounds no draft.
    with naming_the_draft(config):
        if algorithm == "EAGLE3":
            layers = fused_layers(folders.draft, len(spec.layers))
            return Eagle3Drafter(config, spec, folders.draft) if first else None, layers
        return StandaloneDrafter(config, spec, folders.draft, folders.tokenizer) if first else None, []

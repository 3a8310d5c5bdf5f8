"""What a standalone draft model must be. Its config.json shows that, so it is known before any download."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import DRAFT_FLAG, Config
from ledgerserve.protocol.errors import ConfigError


def draft_config(config: Config) -> Config:
    """Without the settings that are the target's alone."""
    return replace(config, json_model_override_args=None, context_length=None, model_impl="native")


def read_draft_spec(folder: Path, config: Config) -> ModelSpec:
    spec = read_model_spec(folder, draft_config(config))
    if spec.pooling is not None:
        raise ConfigError("It embeds or classifies text, and does not generate it. Choose a causal language model.")
    if spec.state is not None:
        raise ConfigError("It has recurrent layers, and a draft's state cannot be kept. Choose one without them.")
    return spec


@contextmanager
def naming_the_draft(config: Config) -> Iterator[None]:
    """In any refusal, which would otherwise be taken for the target's."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(
            f"{DRAFT_FLAG} {config.speculative_draft_model_path} cannot go with --speculative-algorithm "
            f"{config.speculative_algorithm}. {error}"
        ) from error

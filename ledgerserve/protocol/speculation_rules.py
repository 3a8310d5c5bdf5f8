"""The flags of speculation that cannot go together, and the bound on a step that scheduler and workers share."""

from typing import TYPE_CHECKING

from ledgerserve.protocol.errors import ConfigError

if TYPE_CHECKING:
    from ledgerserve.protocol.config import Config

MAX_DRAFT_DEPTH = 32
DRAFT_FLAG = "--speculative-draft-model-path"
_MOST_ADAPTIVE_PROPOSALS = 512  # In so large a step, a proposal costs as much as any other token, even on a GPU.


def check_speculation_flags(config: "Config") -> None:
    algorithm, has_draft = config.speculative_algorithm, config.speculative_draft_model_path is not None
    if algorithm in ("STANDALONE", "EAGLE3") and not config.speculative_draft_model_path:
        raise ConfigError(f"--speculative-algorithm {algorithm} needs a {DRAFT_FLAG}. Give one, or use NGRAM.")
    if algorithm in (None, "NGRAM") and has_draft:
        raise ConfigError(f"{DRAFT_FLAG} needs --speculative-algorithm STANDALONE or EAGLE3. Give one, or drop it.")
    if algorithm is None and config.speculative_num_steps is not None:
        raise ConfigError("--speculative-num-steps does nothing without --speculative-algorithm. Add that, or drop it.")
    if algorithm and config.pp_size > 1:
        raise ConfigError(
            f"--speculative-algorithm {algorithm} cannot go with --pp-size {config.pp_size}: proposals are made "
            "before the first stage, from what the last has verified. Drop one, or use --tp-size."
        )


def most_proposals(config: "Config") -> int:
    """In one step, over all its rows."""
    if config.speculative_algorithm is None:
        return 0
    if config.speculative_num_steps:
        return config.speculative_num_steps * config.max_running_requests
    return min(MAX_DRAFT_DEPTH * config.max_running_requests, _MOST_ADAPTIVE_PROPOSALS)

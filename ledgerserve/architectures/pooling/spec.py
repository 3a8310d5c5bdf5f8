"""How a model's hidden states become its result."""

from typing import Literal

import msgspec

from ledgerserve.architectures.layers import Activation

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class EncoderSpec(msgspec.Struct, frozen=True):
    """BERT's skeleton: tables of positions and token types, and a layer norm after each sum."""

    positions: int
    token_types: int
    padding_id: int | None = None  # RoBERTa's. Positions count from the next number on, and skip this token.


class Dense(msgspec.Struct, frozen=True, tag=True):
    module: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: Activation | None = None
    residual: bool = False  # The input is added, through a matrix of its own if the sizes differ.
    folder: str = ""  # Of the model's, if its weights lie there.


class Normalize(msgspec.Struct, frozen=True, tag=True):
    width: int


class Pooling(msgspec.Struct, frozen=True, kw_only=True):
    """The results of the modes stand side by side, and then pass the stages."""

    modes: tuple[Mode, ...]
    stages: tuple[Dense | Normalize, ...] = ()
    width: int  # Of the result.
    longest_input: int | None = None  # In tokens, where the files stop short of what the model takes.

    # An embedder's.
    normalizes: bool = False  # At the very end, after any cut to fewer dimensions.
    matryoshka: tuple[int, ...] | None = None  # The sizes that it may be cut to. Empty stands for any, None for none.
    default_dimensions: int | None = None

    # A classifier's.
    labels: tuple[str, ...] = ()
    score_activation: Literal["identity", "sigmoid"] | None = None  # What the files name. It is left to the caller.
    problem_type: str | None = None  # As in config.json. It says how the numbers become probabilities.
    padding_id: int | None = None  # A decoder is read at its last token that is not this one.

    # On the way in.
    prompts: dict[str, str] = {}  # By name: what may be put before a text.
    default_prompt: str = ""
    pools_prompt: bool = True
    lowercases: bool = False

    @property
    def folders(self) -> list[str]:
        return [stage.folder for stage in self.stages if isinstance(stage, Dense) and stage.folder]

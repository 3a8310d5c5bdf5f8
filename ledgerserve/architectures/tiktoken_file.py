"""Tiktoken vocabularies in the form of a tokenizer.json. Kimi's is read from its file, without its code."""

from base64 import b64decode
from pathlib import Path
from typing import Any

import msgspec

from ledgerserve.architectures.gguf.splitting import KIMI, Splitting
from ledgerserve.architectures.gguf.vocabulary import byte_level
from ledgerserve.protocol.errors import ConfigError

RANKS = "tiktoken.model"  # Each line has a token in base64, and its id, which is also its place among the merges.
# Byte-level vocabularies write printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
CHARACTER_OF = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + rank) for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class _Added(msgspec.Struct):
    content: str
    special: bool = False


class TiktokenFolder(msgspec.Struct):
    """What we read of its tokenizer_config.json."""

    tokenizer_class: str
    added_tokens_decoder: dict[int, _Added] = {}
    chat_template: str | None = None
    bos_token: str | _Added = "[BOS]"
    eos_token: str | _Added = "[EOS]"

    @staticmethod
    def fits(folder: Path) -> bool:
        return (folder / RANKS).exists() and not (folder / "tokenizer.json").exists()

    @staticmethod
    def read(folder: Path) -> "TiktokenFolder":
        path = folder / "tokenizer_config.json"
        try:
            settings = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=TiktokenFolder)
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. Download it again.") from error
        if settings.tokenizer_class != "TikTokenTokenizer":
            raise ConfigError(
                f"Only the code of {settings.tokenizer_class[:80]} says how {folder / RANKS} splits text. "
                "Name a model or folder that has a tokenizer.json with --tokenizer-path."
            )
        return settings

    def special_tokens(self) -> dict[str, str]:
        named = {"bos_token": self.bos_token, "eos_token": self.eos_token}
        return {role: token if isinstance(token, str) else token.content for role, token in named.items()}

    def tokenizer_json(self, folder: Path) -> dict[str, Any]:
        added = {at: (one.content, one.special) for at, one in self.added_tokens_decoder.items()}
        return _tokenizer_json(_read_ranks(folder / RANKS), KIMI, added)


def from_encoding(ranks: dict[bytes, int], pattern: str, added: dict[int, tuple[str, bool]]) -> dict[str, Any]:
    """From the parts of a `tiktoken.Encoding`. `added` has each one's text, and whether it is special."""
    texts = {_as_text(token): at for token, at in ranks.items()}
    return _tokenizer_json(texts, Splitting((pattern,), whole_words=True), added)


def _tokenizer_json(ranks: dict[str, int], splitting: Splitting, added: dict[int, tuple[str, bool]]) -> dict[str, Any]:
    # Tiktoken joins the neighbours that make the token with the lowest id, whatever those neighbours are.
    cuts = ((text[:cut], text[cut:]) for text in sorted(ranks, key=ranks.__getitem__) for cut in range(1, len(text)))
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokens = [{"id": at, "content": text, "special": special, **plain} for at, (text, special) in added.items()]
    vocab = ranks | {text: at for at, (text, _) in added.items()}
    return {"version": "1.0", "added_tokens": tokens, **byte_level(vocab, merges, splitting)}


def _as_text(token: bytes) -> str:
    return token.decode("latin-1").translate(CHARACTER_OF)


def _read_ranks(path: Path) -> dict[str, int]:
    try:
        lines = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        ranks = {_as_text(b64decode(token, validate=True)): int(at) for token, at in lines}
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} is not a tiktoken file: {error}. Download it again.") from error
    if not ranks.keys() >= {*CHARACTER_OF.values()} or sorted(ranks.values()) != list(range(len(ranks))):
        raise ConfigError(f"{path} lacks some of its tokens. Download it again.")
    return ranks

"""A model's tokenizer and chat template, read without transformers, whose tokenizer classes import torch."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import numpy as np
import tokenizers
from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray

from ledgerserve.architectures.files import tokenizer_json
from ledgerserve.architectures.gguf.header import read_header
from ledgerserve.architectures.gguf.names import choose_model, hub_name, local_gguf, models_in
from ledgerserve.architectures.gguf.vocabulary import Vocabulary, chat_templates
from ledgerserve.protocol.errors import ConfigError

Message = dict[str, Any]

_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"]
_WORD_TWICE = re.compile(r" ?([a-z]+) \1")
# Each is one token in any English vocabulary.
_COMMON_WORDS = (
    "time year day way thing world life hand part child eye place work week case point group number fact water "
    "room area money story month book job word side kind head house power hour game line end law car city name "
    "team idea body back face level door health art war result change reason food music road field river light"
)


@dataclass(frozen=True)
class BenchTokenizer:
    backend: tokenizers.Tokenizer
    folder: Path | None  # Or a GGUF file.

    @classmethod
    def load(cls, name: str) -> "BenchTokenizer":
        """`name` is a folder, a tokenizer.json, a GGUF file or a model on the hub."""
        path = Path(name).expanduser()
        if file := _gguf_file(name, path):
            return cls(tokenizers.Tokenizer.from_str(tokenizer_json(file)), file)
        path = path if path.exists() else _hub_folder(name)
        file = path / "tokenizer.json" if path.is_dir() else path
        try:
            backend = tokenizers.Tokenizer.from_buffer(file.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {file}: {error}. Give --tokenizer a model with a tokenizer.json.") from None
        backend.no_padding()
        backend.no_truncation()
        return cls(backend, file.parent)

    @classmethod
    def of_words(cls) -> "BenchTokenizer":
        """Stands in when the server's tokenizer is not to be had: a token is a word or a run of punctuation."""
        vocabulary = {word: i for i, word in enumerate(["<unknown>", *_COMMON_WORDS.split()])}
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unknown>"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        backend.add_special_tokens(["<unknown>"])
        return cls(backend, None)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=special).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(ids))

    @cached_property
    def added_to_prompts(self) -> int:
        """How many tokens, such as BOS, the server adds to a prompt given as text."""
        return len(self.encode("", special=True))

    @cached_property
    def ordinary_ids(self) -> NDArray[np.int64]:
        added = self.backend.get_added_tokens_decoder()
        return np.array(sorted(i for i in self.backend.get_vocab().values() if i not in added), dtype=np.int64)

    @cached_property
    def word_ids(self) -> NDArray[np.int64]:
        """Tokens that come back unchanged from text in any order, so a prompt has the length that was asked for."""
        ids = self.ordinary_ids.tolist()
        pairs = dict(zip(ids, self.backend.decode_batch([[i, i] for i in ids]), strict=True))
        candidates = [i for i, text in pairs.items() if _WORD_TWICE.fullmatch(text)]
        encoded = self.backend.encode_batch_fast([pairs[i] for i in candidates], add_special_tokens=False)
        words = [i for i, again in zip(candidates, encoded, strict=True) if again.ids == [i, i]]
        # A vocabulary of bytes has no words.
        return np.array(words, dtype=np.int64) if len(words) >= 4 else self.ordinary_ids

    def random_words(self, rng: np.random.Generator, count: int) -> list[int]:
        return list(rng.choice(self.word_ids, count).tolist())

    def render_chat(self, messages: Sequence[Message]) -> str:
        try:
            return self._chat_template.render(messages=messages, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise ConfigError(f"The chat template in {self.folder} failed: {error}. Use a chat --backend.") from None

    @cached_property
    def _chat_template(self) -> jinja2.Template:
        assert self.folder is not None, "only a model's own tokenizer has a template"
        config, template_file = _tokenizer_config(self.folder), self.folder / "chat_template.jinja"
        source = template_file.read_text("utf-8") if template_file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if not source:
            raise ConfigError(f"{self.folder} has no chat template. Leave out --apply-chat-template.")
        names = {key: v["content"] if isinstance(v, dict) else v for key, v in config.items() if key.endswith("_token")}
        names |= {"raise_exception": _raise_template_error, "strftime_now": datetime.now().strftime}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return environment.from_string(source, names)


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    if folder.is_file():
        header = read_header(folder)
        return {"chat_template": chat_templates(header).get("default"), **Vocabulary.of(header).special_tokens()}
    files = (folder / name for name in ("tokenizer_config.json", "chat_template.json"))  # The second is a processor's.
    return {key: value for file in files if file.exists() for key, value in json.loads(file.read_bytes()).items()}


def _gguf_file(name: str, path: Path) -> Path | None:
    """Of a hub model, only from the cache: it is too large to fetch for its tokenizer."""
    if path.exists():
        is_plain = path.suffix == ".json" or (path / "tokenizer.json").exists()
        return None if is_plain else local_gguf(path, None, required=False)
    if not (named := hub_name(name)):
        return None
    try:
        folder = Path(snapshot_download(named[0], allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return None
    return folder / choose_model(models_in(folder), named[1], named[0], has_default=True)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _hub_folder(name: str) -> Path:
    # The cache first: a server on this machine has filled it, and then no network is needed.
    for local_files_only in (True, False):
        try:
            folder = Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=local_files_only))
        except (OSError, ValueError):
            continue
        if (folder / "tokenizer.json").exists():
            return folder
    raise ConfigError(
        f"{name!r} is neither a folder nor a reachable model with a tokenizer.json. Give one to --tokenizer."
    )

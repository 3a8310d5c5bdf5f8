"""A tokenizer of a model's own that is built on tiktoken, as Kimi's, Hunyuan's and the first Qwen's are."""

import json
import random

import pytest
import tiktoken

from ledgerserve.config.settings import Config
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import ConfigError

PATTERN = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = "ab", "ba", "aab", "abab", " a", "12", "123", "'s", "  ", "\n\n", "你", "a你"
RANKS = {
    token: at for at, token in enumerate([*(bytes([b]) for b in range(256)), b"\xe4\xbd", *map(str.encode, WORDS)])
}
ENCODING = {"pat_str": PATTERN, "mergeable_ranks": RANKS, "special_tokens": {"<|end|>": len(RANKS)}}
CODE = f"""
import tiktoken
from transformers import PreTrainedTokenizer

class Novel(PreTrainedTokenizer):
    def __init__(self, **settings):
        self.model = tiktoken.Encoding("novel", **{ENCODING!r})
        self.tokens = [self.model.decode_single_token_bytes(at).decode("latin-1") for at in range(self.vocab_size)]
        super().__init__(**settings)

    vocab_size = {len(RANKS) + 1}

    def get_vocab(self):
        return {{token: at for at, token in enumerate(self.tokens)}}

    def _convert_token_to_id(self, token):
        return self.tokens.index(token)

    def encode(self, text):
        return self.model.encode(text, allowed_special="all")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    settings = {
        "tokenizer_class": "Novel",
        "auto_map": {"AutoTokenizer": ["novel.Novel", None]},
        "eos_token": "<|end|>",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ eos_token }}"}))
    return tmp_path


def test_it_gives_tiktokens_ids(folder):
    (folder / "novel.py").write_text(CODE)
    ours, theirs = Tokenizer(Config(trust_remote_code=True), folder), tiktoken.Encoding("novel", **ENCODING)
    rng = random.Random(0)
    for text in ("".join(rng.choices([*WORDS, *"ab1 \n'S!é", "<|end|>"], k=12)) for _ in range(2000)):
        assert ours.encode(text) == (ids := theirs.encode(text, allowed_special="all"))
        assert ours.decode(ids, skip_special_tokens=False) == text
    assert (ours.eos_token_id, ours.render_chat([{"role": "user", "content": ""}])) == (len(RANKS), "<|end|>")


def test_one_that_also_changes_the_text_is_refused(folder):
    (folder / "novel.py").write_text(CODE.replace("encode(text,", "encode(text.lower(),"))
    with pytest.raises(ConfigError, match="does more to a text than tiktoken"):
        Tokenizer(Config(trust_remote_code=True), folder)

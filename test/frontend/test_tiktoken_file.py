"""Kimi's tokenizer, which is published without a tokenizer.json."""

import base64
import json
import random
from itertools import pairwise

import pytest
from support.checkpoints import tiny_checkpoint

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.model_executor.sampling.grammars import Grammars
from ledgerserve.protocol.errors import ConfigError

LONG = "ab", "ba", "aa", "aab", "bab", "abab", "aaaa", "bbb", "aB", " a", "Ba", "Ba's", "12", "123", "1234", "你", "a你"
TOKENS = [bytes([byte]) for byte in range(256)] + [text.encode() for text in LONG]
EOS, MARKER = len(TOKENS) + 1, len(TOKENS) + 9
SETTINGS = {
    "tokenizer_class": "TikTokenTokenizer",
    "added_tokens_decoder": {EOS: {"content": "[EOS]", "special": True}, MARKER: {"content": "<|call|>"}},
    "chat_template": "{{ messages[0].content }}{{ eos_token }}",
}


@pytest.fixture
def folder(tmp_path):
    (tiny_checkpoint(tmp_path) / "tokenizer.json").unlink()
    lines = (b"%s %d\r\n" % (base64.b64encode(token), at) for at, token in enumerate(TOKENS))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines) + b"\r\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(SETTINGS))
    return tmp_path


def by_lowest_id(word):
    parts = [word] if word in TOKENS else [bytes([byte]) for byte in word]
    while joins := [(TOKENS.index(a + b), at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in TOKENS]:
        _, at = min(joins)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return list(map(TOKENS.index, parts))


def test_ids_text_and_grammars(folder):
    tokenizer, rng = Tokenizer(Config(), folder), random.Random(0)
    for word in ("".join(rng.choices("ab", k=rng.randint(1, 9))) for _ in range(300)):
        assert tokenizer.encode(word) == by_lowest_id(word.encode()), word
    words = "a", "Ba's", " a", "你", "123", "4", "\n"
    ids = tokenizer.encode("".join(words) + "<|call|>[EOS]")
    assert ids == [*(TOKENS.index(word.encode()) for word in words), MARKER, EOS]
    assert (tokenizer.decode(ids), tokenizer.eos_token_id) == ("".join(words) + "<|call|>", EOS)
    assert Grammars(folder, read_model_spec(folder, Config())).refusal() is None


def test_a_copy_that_has_a_tokenizer_json_loads_though_transformers_lacks_the_model(tmp_path):
    yarn = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128}
    config = tiny_checkpoint(tmp_path, rope_scaling=yarn) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "kimi_k2"}))
    assert Tokenizer(Config(), tmp_path).encode("<|im_end|>") == [2]


@pytest.mark.parametrize(
    ("name", "text", "error"),
    [
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1", "is not a tiktoken file"),
        ("tiktoken.model", "YQ== 0", "lacks some of its tokens"),
        ("tokenizer_config.json", '{"tokenizer_class": "Other"}', "Only the code of Other"),
        ("tokenizer_config.json", "{", "tokenizer_config.json is not valid JSON"),
    ],
)
def test_refusals(folder, name, text, error):
    (folder / name).write_text(text)
    with pytest.raises(ConfigError, match=error):
        Tokenizer(Config(), folder)

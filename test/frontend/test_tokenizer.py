"""The front end's tokenizer gives transformers' results, for byte-level and SentencePiece vocabularies."""

import json

import psutil
import pytest
from support.checkpoints import real_checkpoint
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from ledgerserve.config.settings import Config
from ledgerserve.frontend.body import convert
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import ConfigError, RequestError
from ledgerserve.server.native.generate import GenerateRequest

TEXTS = ["the cat", "a  b\n\n\tc ", "é😀中文 e\u0301\u2028", "it 's , not . tidied", "12345"]
CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": TEXTS[2]}]


def sentencepiece_folder(folder):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theca", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    backend = Backend(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_tokens_bytes_and_chats_match_transformers(kind, tmp_path):
    folder = real_checkpoint() if kind == "byte-level" else sentencepiece_folder(tmp_path)
    ours, theirs = Tokenizer(Config(), folder), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        spelled = b"".join(map(ours.token_bytes, ours.encode(text, add_special_tokens=False))).decode()
        assert spelled == (text if kind == "byte-level" else f" {text}")
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ours.encode(ours.render_chat(CHAT), add_special_tokens=False) == expected


@pytest.mark.parametrize(
    ("content", "words"), [(None, "cannot be read"), (b" \n", "is empty"), (b"\n{% for %}", "not valid Jinja: line 2")]
)
def test_an_unusable_template_file_is_refused_at_the_start(tiny_model, tmp_path, content, words):
    if content is not None:
        (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(ConfigError, match=words):
        Tokenizer(Config(chat_template=str(tmp_path / "chat.jinja")), tiny_model)


def test_half_a_pair_from_python_is_refused_before_the_tokenizer_sees_it():
    with pytest.raises(RequestError, match=r"`text\[1\]` holds half of a surrogate pair"):
        convert({"text": ["whole", "cut \ud83d"]}, GenerateRequest)


def test_a_loader_that_outlasts_the_load_timeout_is_ended(tiny_model, tmp_path, monkeypatch):
    # Python runs this file as it starts, so it holds the loader up as a stalled mount would.
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(30)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    children = set(psutil.Process().children())
    with pytest.raises(ConfigError, match=r"did not load within 0\.2 s.*raise --load-timeout"):
        Tokenizer(Config(load_timeout=0.2), tiny_model)
    assert set(psutil.Process().children()) <= children

"""The tokenizer, chat template and sampling defaults of a GGUF file. test/manual compares ids with llama.cpp's."""

import json
import random
from itertools import pairwise

import pytest
import tokenizers
from gguf import TokenType
from support.checkpoints import real_checkpoint
from support.gguf_files import write_gguf

from ledgerserve.architectures.files import tokenizer_json
from ledgerserve.architectures.gguf.header import read_header
from ledgerserve.architectures.gguf.splitting import SPLITTINGS
from ledgerserve.architectures.gguf.vocabulary import end_token_ids
from ledgerserve.bench.tokenizer import BenchTokenizer
from ledgerserve.config.settings import Config
from ledgerserve.frontend.prepare import SamplingDefaults, read_sampling_defaults
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import ConfigError

ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
CHAT = [{"role": "user", "content": "ab"}]


def vocabulary_file(folder, tokens, others=None, **keys):
    """`tokens` gives the type of each."""
    keys |= {"tokens": list(tokens), "token_type": list(map(int, tokens.values()))}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (others or {})
    return write_gguf(folder / "vocabulary.gguf", {"general.architecture": "llama"} | keys, {})


def byte_level(folder, added=None, others=None, **keys):
    tokens = dict.fromkeys([*ALPHABET, "ab", "abc"], TokenType.NORMAL) | (added or {})
    return vocabulary_file(folder, tokens, others, **{"model": "gpt2", "merges": ["a b", "x y"]} | keys)


def pieces(tokenizer, text):
    return [tokenizer.backend.id_to_token(token) for token in tokenizer.encode(text)]


def test_a_real_vocabulary_gives_the_ids_of_its_tokenizer_json(tmp_path):
    source = (real_checkpoint() / "tokenizer.json").read_text(encoding="utf-8")
    theirs, model = tokenizers.Tokenizer.from_str(source), json.loads(source)["model"]
    added = theirs.get_added_tokens_decoder()
    tokens = {text: TokenType.CONTROL if at in added else TokenType.NORMAL for text, at in model["vocab"].items()}
    ours = Tokenizer(Config(), vocabulary_file(tmp_path, tokens, model="gpt2", pre="smollm", merges=model["merges"]))
    words = "the", " The", "'s", "'LL", "2024", " ", "   ", "\n", "\r\n", "é", "你好", "🙂", "<|im_start|>", "<|im"
    text = "".join(random.Random(0).choices(words, k=3000))
    assert ours.encode(text) == theirs.encode(text).ids
    assert ours.decode(ours.encode(text), skip_special_tokens=False) == text
    assert ours.special_ids == added.keys()


CUTS = {
    "default": "I|'|LL| fooBar|(|123|45|)|\n| 你好ab| |!|\n",
    "gpt-2": "I|'|LL| fooBar|(|12345|)|\n| 你好ab| !|\n",
    "smollm": "I|'|LL| fooBar|(|1|2|3|4|5|)|\n| 你好ab| !|\n",
    "llama-bpe": "I|'LL| fooBar|(|123|45|)\n| 你好ab| !\n",
    "qwen2": "I|'LL| fooBar|(|1|2|3|4|5|)\n| 你好ab| !\n",
    "tekken": "I|'LL| foo|Bar|(|1|2|3|4|5|)\n| 你好ab| !\n",
    "gpt-4o": "I'LL| foo|Bar|(|123|45|)\n| 你好ab| !\n",
    "deepseek-v3": "I|'LL| fooBar|(|123|45|)\n| |你好|ab| !\n",
}


@pytest.mark.parametrize("rule", SPLITTINGS)
def test_each_rule_keeps_the_text_and_cuts_it_in_its_own_way(tmp_path, rule):
    backend, text = Tokenizer(Config(), byte_level(tmp_path, pre=rule)).backend, CUTS["gpt-2"].replace("|", "")
    words = [text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)]
    assert "".join(words) == text
    assert rule not in CUTS or "|".join(words) == CUTS[rule]


def test_llama_3_takes_whole_words_and_begins_with_bos(tmp_path):
    added = {"<b>": TokenType.CONTROL}
    for keys, expected in (
        ({"pre": "llama-bpe"}, ["<b>", "abc"]),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True, "eos_token_id": 258}, ["abc", "<b>"]),
        ({"pre": "qwen2"}, ["ab", "c"]),
    ):
        assert pieces(Tokenizer(Config(), byte_level(tmp_path, added, bos_token_id=258, **keys)), "abc") == expected


def test_kinds_of_token(tmp_path):
    added = {"[PAD258]": TokenType.UNUSED, "<think>": TokenType.USER_DEFINED, "<|stop|>": TokenType.CONTROL}
    added |= {"<|im_end|>": TokenType.USER_DEFINED, "</s>": TokenType.NORMAL, "<|turn|>": TokenType.CONTROL}
    path = byte_level(tmp_path, added, pre="qwen2", eos_token_id=260, eot_token_id=263)
    tokenizer = Tokenizer(Config(), path)
    assert tokenizer.encode("<think><|stop|><|im_end|></s>ab") == [259, 260, 261, 262, 256]
    assert tokenizer.decode([258, 259, 260, 261, 262]) == "<think></s>"
    assert end_token_ids(read_header(path)) == [260, 263, 261]


def merged_by_score(text, scores):
    """SentencePiece, as plainly as it can be said."""
    parts = list(text)
    while pairs := [(-scores[a + b], at) for at, (a, b) in enumerate(pairwise(parts)) if a + b in scores]:
        at = min(pairs)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [
        one for part in parts for one in ([part] if part in scores else [f"<0x{byte:02X}>" for byte in part.encode()])
    ]


def sentencepiece(folder, scores, others=None, **keys):
    tokens = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    tokens |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)} | dict.fromkeys(scores, TokenType.NORMAL)
    keys = {"model": "llama", "scores": [scores.get(token, 0.0) for token in tokens]} | keys
    return vocabulary_file(folder, tokens, others, **keys)


def test_sentencepiece_merges_by_score(tmp_path):
    rng = random.Random(0)
    words = {"".join(rng.choices("abc▁", k=rng.randint(2, 4))) for _ in range(120)} | set("abc▁")
    words = sorted(word for word in words if "▁" not in word[1:])
    scores = dict(zip(words, map(float, rng.sample(range(-999, 0), len(words))), strict=True))
    scores |= {"▁" * count: -1e9 for count in (2, 4, 3, 6, 5)}
    tokenizer = Tokenizer(Config(), sentencepiece(tmp_path, scores))
    for _ in range(300):
        text = "".join(rng.choices(["a", "b", "c", " ", " " * 4, "é"], k=rng.randint(1, 14)))
        expected = merged_by_score(f" {text}".replace(" ", "▁"), scores)
        assert pieces(tokenizer, f"{text}</s>{text}") == ["<s>", *expected, "</s>", *expected]
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_gemma_4_lists_its_merges_and_does_not_end_at_an_html_tag(tmp_path):
    tokens = dict.fromkeys(["<pad>", "<eos>", "<bos>", "<turn|>"], TokenType.CONTROL) | {"</s>": TokenType.USER_DEFINED}
    tokens |= dict.fromkeys([*"▁abc", "ab", "bc", "▁a"], TokenType.NORMAL)
    tokens |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    path = vocabulary_file(tmp_path, tokens, model="gemma4", merges=["b c", "a b", "▁ a"], bos_token_id=2)
    tokenizer, text = Tokenizer(Config(), path), "abc aé</s>"
    assert pieces(tokenizer, text) == ["<bos>", "a", "bc", "▁a", "<0xC3>", "<0xA9>", "</s>"]
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert end_token_ids(read_header(path)) == [1, 3]


def test_sentencepiece_without_scores_or_a_space(tmp_path):
    """The converter writes one score for all tokens when it has only a tokenizer.json."""
    path = sentencepiece(tmp_path, dict.fromkeys(["bc", "ab", *"abc▁"], 0.0), add_space_prefix=False)
    assert pieces(Tokenizer(Config(), path), "abc a") == ["<s>", "a", "bc", "▁", "a"]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_begins_with_one_bos_and_has_a_template_for_tools(tmp_path, start):
    key = "tokenizer.chat_template"
    templates = {key: start + "{{ messages[0].content + eos_token }}", f"{key}s": ["tool_use"], f"{key}.tool_use": "T"}
    path = sentencepiece(tmp_path, {"▁": -1.0, "a": -2.0, "b": -3.0}, templates)
    tokenizer = Tokenizer(Config(), path)
    assert tokenizer.render_chat(CHAT) == "<s>ab</s>"
    assert tokenizer.render_chat(CHAT, tools=[{"type": "function"}]) == "<s>T"
    bench = BenchTokenizer.load(str(path))
    assert bench.render_chat(CHAT).endswith("ab</s>") and bench.encode("ab", special=True) == tokenizer.encode("ab")


@pytest.mark.parametrize(("keys", "named"), [({"pre": "novel"}, "rule `novel`"), ({"model": "t5"}, "kind t5")])
def test_a_tokenizer_that_we_lack_is_refused_by_name(tmp_path, keys, named):
    with pytest.raises(ConfigError, match=f"{named}.*--tokenizer-path"):
        tokenizer_json(byte_level(tmp_path, **keys))


def test_sampling_defaults(tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.05}
    defaults = read_sampling_defaults(Config(), byte_level(tmp_path, others=keys))
    assert defaults == SamplingDefaults(temperature=0.6, top_k=20, repetition_penalty=1.05)

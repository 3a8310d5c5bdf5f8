"""A GGUF file's tokens, its tokenizer in the form of a tokenizer.json, and its chat templates."""

from enum import IntEnum
from typing import Any, NamedTuple

from ledgerserve.architectures.gguf.header import AGAIN, Header
from ledgerserve.architectures.gguf.splitting import SPLITTINGS, Splitting
from ledgerserve.protocol.errors import ConfigError

Json = dict[str, Any]

_REMEDY = "Name a model or folder that has its tokenizer.json with --tokenizer-path."
_SPACE = "\u2581"  # In SentencePiece's tokens.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "eot": "eot", "eom": "eom"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
# A file has one `eos_token_id`, and models end their turns with others too. As in llama.cpp, these go by their text.
_END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "</s>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<｜end\u2581of\u2581sentence｜>"),
    *("<turn|>", "<|tool_response>"),
}
_HARMONY_ENDS = {"<|return|>", "<|call|>"}  # Where there are both, <|end|> closes only one message of a reply.


class _Type(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


_SPECIAL = _Type.UNKNOWN, _Type.CONTROL
_ADDED = *_SPECIAL, _Type.USER_DEFINED


class Vocabulary(NamedTuple):
    header: Header
    tokens: list[str]
    types: list[int]
    ends: set[str]  # The texts that end a reply, if it has them.

    @classmethod
    def of(cls, header: Header) -> "Vocabulary":
        tokens = header.get("tokenizer.ggml.tokens", list[str], [])
        types = header.get("tokenizer.ggml.token_type", list[int], [_Type.NORMAL.value] * len(tokens))
        if len(types) != len(tokens):
            raise ConfigError(f"{header.path} has {len(tokens)} tokens and {len(types)} types for them. {AGAIN}")
        is_gemma = "<eos>" in tokens[:4]  # Its </s> is HTML.
        return cls(header, tokens, types, _END_TOKENS - {"</s>"} if is_gemma else _END_TOKENS)

    def texts(self) -> dict[int, str]:
        """By id, without the tokens that only pad the vocabulary."""
        unused = _Type.UNUSED.value
        return {at: text for at, text in enumerate(self.tokens) if text and self.types[at] != unused}

    def id_of(self, role: str) -> int | None:
        usual = _SENTENCEPIECE_IDS.get(role, -1) if self._kind() == "llama" else -1
        found = self.header.get(f"tokenizer.ggml.{_ROLES[role]}_token_id", int, usual)
        return found if 0 <= found < len(self.tokens) else None

    def special_tokens(self) -> dict[str, str]:
        """As chat templates name them."""
        ids = {role: self.id_of(role) for role in ("bos", "eos", "unk", "pad")}
        return {f"{role}_token": self.tokens[at] for role, at in ids.items() if at is not None}

    def opening(self) -> str:
        """The BOS token, if prompts begin with it."""
        return "".join(self.tokens[at] for at in self._around("bos"))

    def check(self) -> None:
        """Refuses a tokenizer that we cannot build."""
        if (kind := self._kind()) not in ("gpt2", "llama", "gemma4"):
            raise ConfigError(f"{self.header.path} has a tokenizer of the kind {kind[:80]}, which we lack. {_REMEDY}")
        if not self.tokens:
            raise ConfigError(f"{self.header.path} has no tokens. {_REMEDY}")
        if kind == "gpt2":
            self._splitting()

    def tokenizer_json(self) -> Json:
        self.check()
        texts = self.texts()
        vocab = {text: at for at, text in texts.items()}
        parts = self._byte_level(vocab) if self._kind() == "gpt2" else self._sentencepiece(vocab)
        return {"version": "1.0", "added_tokens": self._added(texts), "post_processor": self._template(), **parts}

    def _kind(self) -> str:
        return self.header.get("tokenizer.ggml.model", str, "none")

    def _splitting(self) -> Splitting:
        if (name := self.header.get("tokenizer.ggml.pre", str, "") or "default") not in SPLITTINGS:
            raise ConfigError(
                f"{self.header.path} splits text by the rule `{name[:80]}` (tokenizer.ggml.pre), which we lack. "
                + _REMEDY
            )
        return SPLITTINGS[name]

    def _around(self, role: str) -> list[int]:
        usual = role == "bos" and (self._kind() != "gpt2" or self._splitting().adds_bos)
        at = self.id_of(role)
        return [at] if at is not None and self.header.get(f"tokenizer.ggml.add_{role}_token", bool, usual) else []

    def _template(self) -> Json:
        before, after = (self._around(role) for role in ("bos", "eos"))
        first, last = ([{"SpecialToken": {"id": str(at), "type_id": 0}} for at in ids] for ids in (before, after))
        a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        tokens = {str(at): {"id": str(at), "ids": [at], "tokens": [self.tokens[at]]} for at in before + after}
        return {"type": "TemplateProcessing", "single": [*first, a, *last], "pair": [a, b], "special_tokens": tokens}

    def _added(self, texts: dict[int, str]) -> list[Json]:
        """Those that are found in a text before it is split. Phi-3's swallow the spaces after them."""
        strips = any(name in self.header.get("general.name", str, "").lower() for name in ("phi-3", "phi3"))
        plain = {"single_word": False, "lstrip": False, "normalized": False}
        return [
            {"id": at, "content": text, "special": self._is_special(at), **plain}
            | {"rstrip": strips and text not in ("<unk>", "<s>", "<|endoftext|>")}
            for at, text in texts.items()
            if self.types[at] in _ADDED or text in self.ends
        ]

    def _is_special(self, at: int) -> bool:
        return self.types[at] in _SPECIAL or (self.types[at] in _ADDED and self.tokens[at] in self.ends)

    def _byte_level(self, vocab: dict[str, int]) -> Json:
        splitting = self._splitting()
        return byte_level(vocab, self._listed_merges(vocab), splitting)

    def _sentencepiece(self, vocab: dict[str, int]) -> Json:
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        has_scores = self._kind() == "llama"  # Gemma 4's lists its merges instead.
        if self.header.get("tokenizer.ggml.add_space_prefix", bool, has_scores):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        merges = self._merges_by_score(vocab) if has_scores else self._listed_merges(vocab)
        model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True}
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": model | {"unk_token": self.special_tokens().get("unk_token")},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _listed_merges(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        pairs = (merge.partition(" ") for merge in dict.fromkeys(self.header.get("tokenizer.ggml.merges", list[str])))
        return [(a, b) for a, _, b in pairs if a in vocab and b in vocab and a + b in vocab]

    def _merges_by_score(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best token, and of equals the first two.

        Equals occur in runs of spaces, where the first two are those with the longer left piece.
        """
        scores = self.header.get("tokenizer.ggml.scores", list[float], [])
        if len(scores) != len(self.tokens) or len(set(scores[:1024])) == 1:
            # The converter had no tokenizer.model. Ids are in the order of the scores that the model was trained with.
            scores = [-at for at in range(len(self.tokens))]
        ranked = sorted(
            (-scores[at], -cut, text[:cut], text[cut:])
            for text, at in vocab.items()
            for cut in range(1, len(text))
            if text[:cut] in vocab and text[cut:] in vocab
        )
        return [(left, right) for _, _, left, right in ranked]


def byte_level(vocab: dict[str, int], merges: list[tuple[str, str]], splitting: Splitting) -> Json:
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": splitting.whole_words},
        "decoder": as_bytes,
    }


def end_token_ids(header: Header) -> list[int]:
    vocabulary = Vocabulary.of(header)
    added = {text: at for at, text in enumerate(vocabulary.tokens) if vocabulary.types[at] in _ADDED}
    ends = vocabulary.ends - {"<|end|>"} | _HARMONY_ENDS if added.keys() >= _HARMONY_ENDS else vocabulary.ends
    named = (at for text, at in added.items() if text in ends)
    return [at for at in (*map(vocabulary.id_of, ("eos", "eot", "eom")), *named) if at is not None]


def chat_templates(header: Header) -> dict[str, str]:
    """By name, as transformers has them."""
    key = "tokenizer.chat_template"
    keys = {"default": key} | {name: f"{key}.{name}" for name in header.get(f"{key}s", list[str], [])}
    return {name: template for name, one in keys.items() if (template := header.get(one, str, ""))}

"""How text is cut into words before byte-level BPE. A GGUF file has only a name for its rule, `tokenizer.ggml.pre`.

Where llama.cpp approximates a model's own pattern, so does this: the ids are to be llama.cpp's.
"""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before left.
    whole_words: bool = False  # A word that is a token is not built from merges.
    adds_bos: bool = False  # Unless the file says.


_ENDINGS = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _UP_TO_3_DIGITS, _DIGITS, _3_DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+", "[0-9]{3}"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
_NEWER_CASED = r"\u0560\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab6d\x{1d400}-\x{1dfff}"
_NOT_HAN = r"[\p{L}&&[^\p{Han}]]"


def _words(numbers: str, letters: str = r"\p{L}+", signs: str = rf"{_SIGNS}[\r\n]*", spaces: str = _SPACES) -> str:
    """GPT-4's rule, which many vary."""
    return f"{_ENDINGS}|{_LEAD}{letters}|{numbers}|{signs}|{spaces}"


def _cased_words(numbers: str, ending: str = "") -> str:
    """A capital starts a word. Only ASCII letters count as having a case."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    return rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}|{numbers}|{_SIGNS}[\r\n/]*|{_SPACES}"


def _kimis_words() -> str:
    upper, lower = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = (f"{_LEAD}{letters}(?:{_ENDINGS}|'\u017f)?" for letters in (f"{upper}*{lower}+", f"{upper}+{lower}*"))
    return "|".join([r"\p{Han}+", *words, _UP_TO_3_DIGITS, rf"{_SIGNS}[\r\n]*", _SPACES])


KIMI = Splitting((_kimis_words(),), whole_words=True)  # The model's own, for its tiktoken file.
_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, _3_DIGITS)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, _3_DIGITS)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": Splitting((_words(_UP_TO_3_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_words(_UP_TO_3_DIGITS),)),
    "glm4 glm5": Splitting((_words(_UP_TO_3_DIGITS),), whole_words=True),
    "minicpm5": Splitting((_UP_TO_3_DIGITS, _words(_DIGITS)), whole_words=True),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open grok-2": Splitting((_words(_DIGIT),)),
    "qwen35": Splitting((_words(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "bailingmoe bailingmoe2": Splitting((_words(_DIGIT, spaces=r"\s*[\r\n]|\s+(?!\S)|\s+"),)),
    "seed-coder": Splitting((_words(_DIGIT, signs=_SIGNS),)),
    "tekken pixtral": Splitting((_cased_words(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting((_cased_words(_UP_TO_3_DIGITS, f"(?:{_ENDINGS})?"),)),
    "kimi-k2": Splitting(
        (rf"\p{{Han}}+|{_LEAD}{_NOT_HAN}+(?:{_ENDINGS})?|{_UP_TO_3_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}",)
    ),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}\u0295&&[^{_NEWER_CASED}]]+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
            r"\s+\z",
            _DEEPSEEK_CJK,
            _DIGITS,
        )
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(
        (
            _UP_TO_3_DIGITS,
            r"[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}

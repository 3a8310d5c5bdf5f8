"""Has transformers build a tokenizer, and prints what the front end needs of it. Runs as a process of its own.

Only `AutoTokenizer` knows each model's corrections to tokenizer.json, but it imports torch, which would cost the front
end seconds and 230 MiB for good. Hiding torch from it is safe only in a process that does nothing else.
"""

import contextlib
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

# Digits, cases, blanks, scripts and symbols: what patterns and normalizers treat differently.
_TRIAL = (
    "Hello,  WORLD's camelCase 1234567.89!\n\n\tif (x<=y) {\r\n e\u0301 \ufb01 naïve 你好，世界 こんにちは Привет 🙂  "  # noqa: RUF001
)


def export(folder: str, own_class: str | None = None) -> dict[str, object]:
    tokenizer = _load(folder) if own_class is None else _load_own(folder, own_class)
    backend = getattr(tokenizer, "backend_tokenizer", None) or _converted(tokenizer)
    if backend.get_vocab_size(with_added_tokens=False) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no vocabulary")
    templates = tokenizer.chat_template or _template_of_processor(Path(folder)) or {}
    return {
        "backend": backend.to_str(),
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "chat_templates": {"default": templates} if isinstance(templates, str) else templates,
        "special_tokens": tokenizer.special_tokens_map,
        "eos_token_id": tokenizer.eos_token_id,
        "longest_token": max(map(len, backend.get_vocab())),
        "gives_types": "token_type_ids" in tokenizer.model_input_names,
        "response_template": getattr(tokenizer, "response_template", None),
    }


def _load(folder: str) -> Any:
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer, PreTrainedConfig

    load = partial(AutoTokenizer.from_pretrained, folder, local_files_only=True, trust_remote_code=False)
    try:
        return load()
    except AttributeError:  # It trips over the rope scaling of a model that it lacks, such as Kimi K2.
        return load(config=PreTrainedConfig())


def _load_own(folder: str, name: str) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    kind: Any = get_class_from_dynamic_module(name, folder)
    return kind.from_pretrained(folder)


def _converted(tokenizer: Any) -> Any:
    """A model's own class is mostly a thin one around tiktoken. Only its vocabulary and pattern are kept."""
    import tokenizers

    from ledgerserve.architectures.tiktoken_file import from_encoding

    name = type(tokenizer).__name__
    encoding = next((value for value in vars(tokenizer).values() if hasattr(value, "_mergeable_ranks")), None)
    if encoding is None:
        raise TypeError(f"{name} runs on neither the tokenizers library nor tiktoken")
    added = {at: (token.content, token.special) for at, token in tokenizer.added_tokens_decoder.items()}
    added = {at: (text, True) for text, at in encoding._special_tokens.items()} | added
    document = from_encoding(encoding._mergeable_ranks, encoding._pat_str, added)
    backend = tokenizers.Tokenizer.from_str(json.dumps(document))
    if backend.encode(_TRIAL).ids != tokenizer.encode(_TRIAL):
        raise TypeError(f"{name} does more to a text than tiktoken does")
    return backend


def _template_of_processor(folder: Path) -> object:
    """Some models that also see images have theirs only in this file."""
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes()).get("chat_template") if path.exists() else None


if __name__ == "__main__":
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A model's own code may print.
            exported = export(*sys.argv[1:])
        sys.stdout.write(json.dumps(exported))
    except Exception as error:  # noqa: BLE001  The tokenizers library raises the base class.
        sys.stdout.write(" ".join(str(error).split()))
        sys.exit(1)

"""Has transformers build a tokenizer, and prints what the front end needs of it. Runs as a process of its own.

Only `AutoTokenizer` knows each model's corrections to tokenizer.json, but it imports torch, which would cost the front
end seconds and 230 MiB for good. Hiding torch from it is safe only in a process that does nothing else.
"""

import json
import sys
from functools import partial
from pathlib import Path


def export(folder: str) -> dict[str, object]:
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

    load = partial(AutoTokenizer.from_pretrained, folder, local_files_only=True, trust_remote_code=False)
    try:
        tokenizer = load()
    except AttributeError:  # It trips over the rope scaling of a model that it lacks, such as Kimi K2.
        tokenizer = load(config=PreTrainedConfig())
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise TypeError(f"{type(tokenizer).__name__} does not run on the tokenizers library")
    backend = tokenizer.backend_tokenizer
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


def _template_of_processor(folder: Path) -> object:
    """Some models that also see images have theirs only in this file."""
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes()).get("chat_template") if path.exists() else None


if __name__ == "__main__":
    try:
        sys.stdout.write(json.dumps(export(sys.argv[1])))
    except Exception as error:  # noqa: BLE001  The tokenizers library raises the base class.
        sys.stdout.write(" ".join(str(error).split()))
        sys.exit(1)

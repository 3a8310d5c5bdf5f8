"""A page of the Hugging Face hub, pasted from the browser in place of a model's name."""

import re
from dataclasses import replace
from urllib.parse import unquote

from ledgerserve.config.settings import Config, flag_of
from ledgerserve.protocol.errors import ConfigError

# hf.co/OWNER/NAME without a scheme is not among them: that is how Ollama names a GGUF model.
_URL = re.compile(r"(?:https?://hf\.co|(?:https?://)?(?:www\.)?huggingface\.co)/([^?#]*)(?:[?#].*)?", re.IGNORECASE)
_WITH_REVISION, _NO_MODELS = ("tree", "blob", "resolve", "raw", "commit"), ("datasets", "spaces", "collections")


def with_hub_names(config: Config) -> Config:
    model, revision = _name_and_revision(config.model_path, "model_path")
    if revision and config.revision not in (None, revision):
        raise ConfigError(f"The model's URL is of revision {revision}, and --revision is {config.revision}. Drop one.")
    tokenizer, draft = (_on_main(config, field) for field in ("tokenizer_path", "speculative_draft_model_path"))
    revision = revision or config.revision
    return replace(
        config, model_path=model, revision=revision, tokenizer_path=tokenizer, speculative_draft_model_path=draft
    )


def _on_main(config: Config, field: str) -> str | None:
    if (given := getattr(config, field)) is None:
        return None
    name, revision = _name_and_revision(given, field)
    if revision:
        raise ConfigError(
            f"{flag_of(field)} takes only the main branch, not {revision}. Download it, and name its folder."
        )
    return name


def _name_and_revision(given: str, field: str) -> tuple[str, str | None]:
    if not (found := _URL.fullmatch(given.strip())):
        return given, None
    parts = [unquote(part) for part in found[1].split("/") if part]
    if not parts or parts[0] in _NO_MODELS:
        raise ConfigError(f"{flag_of(field)} {given} is not the page of a model. Give one like OWNER/NAME.")
    name, (page, revision, *path) = "/".join(parts[:2]), parts[2:] if parts[3:] else ("", "main")
    if page not in _WITH_REVISION:
        revision, path = "main", parts[2:]
    if path and path[-1].lower().endswith(".gguf"):
        name = "/".join([name, *path])
    elif path and page == "tree":  # A GGUF model of many parts has a folder, which is named by its type.
        name += f":{path[-1]}"
    return name, None if revision == "main" else revision

"""Text to tokens and back, and the chat template: transformers' results, without torch in this process."""

import re
import subprocess
import sys
from array import array
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import regex
import tokenizers

from ledgerserve.architectures.files import read_json_object
from ledgerserve.architectures.gguf.header import read_header
from ledgerserve.architectures.gguf.names import is_gguf
from ledgerserve.architectures.gguf.vocabulary import Vocabulary, chat_templates
from ledgerserve.architectures.tiktoken_file import CHARACTER_OF, TiktokenFolder
from ledgerserve.config.chat_templates import builtin_template
from ledgerserve.config.settings import Config
from ledgerserve.protocol.errors import ConfigError, RequestError

_LONGEST_WAIT_S = 2**31 // 1000  # poll() takes milliseconds in 32 bits.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF = {character: byte for byte, character in CHARACTER_OF.items()}
# A template is a program, and these are the ways in which it fails on input that it did not expect.
_TEMPLATE_FAULTS = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
# Arguments of the renderer itself, which a request must not reach through its template variables.
_RESERVED = frozenset(
    {"messages", "conversations", "tools", "chat_template", "continue_final_message", "return_assistant_tokens_mask"}
)


class TokenizerExport(msgspec.Struct):
    backend: str
    split_special_tokens: bool
    chat_templates: dict[str, str]
    special_tokens: dict[str, Any]
    eos_token_id: int | None
    longest_token: int
    response_template: dict[str, Any] | None
    chat_opening: str = ""  # Put before a chat that its template does not begin with it.
    gives_types: bool = False


class Tokenizer:
    """Every method may be called from any thread."""

    def __init__(self, config: Config, source: Path | TokenizerExport) -> None:
        """From its files, or from the `export` of one in another process."""
        export = _read(source, config) if isinstance(source, Path) else source
        self._export, builtin = msgspec.structs.replace(export, backend=""), builtin_template(config.chat_template)
        self.backend = tokenizers.Tokenizer.from_str(export.backend)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = export.split_special_tokens
        self.eos_token_id = export.eos_token_id
        self.longest_token = export.longest_token  # No token stands for more characters.
        self.gives_types = export.gives_types  # Whether transformers hands token types to the model.
        self.is_bpe = isinstance(self.backend.model, tokenizers.models.BPE)
        # Runs that are cut into words by what stands at their far ends: digits by threes, blanks by their last line
        # feed, and in some vocabularies letters by their case.
        letters = r"\p{L}" * ("p{Lu}" in export.backend)
        self.split_as_a_whole = regex.compile(rf"[\s/]*|\p{{N}}*|[\p{{M}}{letters}]*")
        self.response_template = export.response_template
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

        self._templates = export.chat_templates
        # A built-in template leaves the token that opens a text to the tokenizer, and has its own ends of turn.
        self._chat_opening = self._opening() if builtin else export.chat_opening
        self.chat_stops = builtin.stops if builtin else ()
        self._variables = export.special_tokens | (config.default_chat_template_kwargs or {})
        decoding = repr(self.backend.decoder)
        self._byte_level, self._byte_fallback = "ByteLevel(" in decoding, "ByteFallback(" in decoding
        self.token_bytes = cache(self._token_bytes)
        self._check_template(config)

    def export(self) -> TokenizerExport:
        return msgspec.structs.replace(self._export, backend=self.backend.to_str())

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Of the library's calls, only those for batches release the GIL.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def with_special_tokens(self, ids: "array[int]") -> "array[int]":
        """Adds what `encode` puts around a text."""
        probe = self.backend.encode("a")
        own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        return array("i", probe.ids[: own[0]]) + ids + array("i", probe.ids[own[-1] + 1 :])

    def _opening(self) -> str:
        probe = self.backend.encode("a")
        return "".join(probe.tokens[: probe.sequence_ids.index(0)])

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        text: str = self.backend.decode_batch([list(token_ids)], skip_special_tokens=skip_special_tokens)[0]
        return text

    def token_text(self, token_id: int) -> str:
        """The token for people. Part of a character is written as OpenAI writes it, so no two parts look alike."""
        raw = self.token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text that has already begun. Empty for the ids that pad a model's vocabulary."""
        token: str | None = self.backend.id_to_token(token_id)
        if token is None:
            return b""
        if self._byte_level:
            return bytes(_BYTE_OF[char] for char in token) if _BYTE_OF.keys() >= set(token) else token.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders strip the space that a text begins with, so the token is decoded in second place.
        text: str = f"a {token}" if self.backend.decoder is None else self.backend.decoder.decode(["a", token])
        return text[1:].encode()

    def chat_template(self, *, with_tools: bool = False) -> str | None:
        """The Jinja source. Some models ship a second template for conversations with tools."""
        return self._templates.get("tool_use" if with_tools and "tool_use" in self._templates else "default")

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt, to be encoded without special tokens. Takes as long as the chat is large: use a thread."""
        template = self.chat_template(with_tools=bool(tools))
        if template is None:
            raise RequestError(
                "This model has no chat template. Use /v1/completions, or start the server with --chat-template FILE.",
                "messages",
            )
        if reserved := sorted(_RESERVED.intersection(variables or ())):
            raise RequestError(f"chat_template_kwargs cannot set `{reserved[0]}`.", "chat_template_kwargs")
        # Imported late so that it runs while the weights load, not before the scheduler is started.
        from transformers.utils.chat_template_utils import render_jinja_template

        conversations: Any = [list(messages)]
        offered: Any = tools or None
        try:
            rendered: Any = render_jinja_template(
                conversations,
                tools=offered,
                chat_template=template,
                continue_final_message=continue_final_message,
                **{"add_generation_prompt": not continue_final_message, **self._variables, **(variables or {})},
            )
        except _TEMPLATE_FAULTS as error:
            raise RequestError(f"The chat template refused `messages`: {str(error)[:500]}", "messages") from error
        return self._chat_opening + str(rendered[0][0]).removeprefix(self._chat_opening)

    def _check_template(self, config: Config) -> None:
        if reserved := sorted(_RESERVED.intersection(self._variables)):
            raise ConfigError(f"--default-chat-template-kwargs cannot set `{reserved[0]}`. Remove it.")
        if self.chat_template() is None:
            return
        try:
            self.render_chat([{"role": "user", "content": "Hello"}])
        except RequestError as error:
            if isinstance(cause := error.__cause__, jinja2.TemplateSyntaxError):
                raise ConfigError(
                    f"The chat template of {config.chat_template or config.model_path} is not valid Jinja: line "
                    f"{cause.lineno}: {cause.message} Give a sound one with --chat-template FILE."
                ) from error


def _read(folder: Path, config: Config) -> TokenizerExport:
    """With the templates that the flags choose."""
    override = None
    if config.chat_template is not None:
        builtin = builtin_template(config.chat_template)
        override = {"default": builtin.jinja() if builtin else _read_template(Path(config.chat_template))}
    export = _from_gguf(folder) if is_gguf(folder) else _export(folder, config)
    export.chat_templates = override or _chosen(export.chat_templates, config)
    return export


def _chosen(templates: dict[str, str], config: Config) -> dict[str, str]:
    if (name := config.hf_chat_template_name) is None:
        return templates
    if name not in templates:
        raise ConfigError(
            f"--hf-chat-template-name {name} is not among the model's templates: {', '.join(templates) or 'none'}. "
            "Name one of them, or drop it."
        )
    return {"default": templates[name]}


def _export(folder: Path, config: Config) -> TokenizerExport:
    try:
        return _from_tiktoken(folder) if TiktokenFolder.fits(folder) else _from_transformers(folder, config)
    except ConfigError as error:
        if (own_class := _own_class(folder)) is None:
            raise
        if not config.trust_remote_code:
            raise ConfigError(f"{error} Or give --trust-remote-code, to run the model's {own_class}.") from error
    return _from_transformers(folder, config, own_class)


def _own_class(folder: Path) -> str | None:
    """As `module.Class`. The settings name a slow one and a fast one."""
    path = folder / "tokenizer_config.json"
    named = read_json_object(path).get("auto_map") if path.exists() else None
    named = named.get("AutoTokenizer") if isinstance(named, dict) else named
    return next((str(name) for name in reversed(named) if name), None) if isinstance(named, list) else None


def _from_transformers(folder: Path, config: Config, *own_class: str) -> TokenizerExport:
    timeout_s = min(config.load_timeout, _LONGEST_WAIT_S)
    # -P keeps the script's folder, with its tokenizer.py, off the import path.
    command = [sys.executable, "-P", str(Path(__file__).with_name("tokenizer_export.py")), str(folder), *own_class]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise ConfigError(
            f"The tokenizer in {folder} did not load within {timeout_s:g} s. "
            "Check that the folder's disk or mount answers, or raise --load-timeout."
        ) from None
    if done.returncode != 0:
        cause = done.stdout.decode(errors="replace")[:400] or f"the loader ended with status {done.returncode}"
        raise ConfigError(
            f"The tokenizer in {folder} cannot be loaded: {cause.rstrip('.')}. "
            "Name a model or folder that has a tokenizer.json with --tokenizer-path."
        )
    return msgspec.json.decode(done.stdout, type=TokenizerExport)


def _from_gguf(path: Path) -> TokenizerExport:
    vocabulary = Vocabulary.of(header := read_header(path))
    return TokenizerExport(
        backend=msgspec.json.encode(vocabulary.tokenizer_json()).decode(),
        split_special_tokens=False,
        chat_templates=chat_templates(header),
        special_tokens=vocabulary.special_tokens(),
        eos_token_id=vocabulary.id_of("eos"),
        longest_token=max(map(len, vocabulary.tokens)),
        response_template=None,
        chat_opening=vocabulary.opening(),  # As llama.cpp does.
    )


def _from_tiktoken(folder: Path) -> TokenizerExport:
    settings, file = TiktokenFolder.read(folder), folder / "chat_template.jinja"
    backend, special = settings.tokenizer_json(folder), settings.special_tokens()
    template, vocab = _read_template(file) if file.exists() else settings.chat_template, backend["model"]["vocab"]
    return TokenizerExport(
        backend=msgspec.json.encode(backend).decode(),
        split_special_tokens=False,
        chat_templates={"default": template} if template else {},
        special_tokens=special,
        eos_token_id=vocab.get(special["eos_token"]),
        longest_token=max(map(len, vocab)),
        response_template=None,
    )


def _read_template(path: Path) -> str:
    try:
        data = path.expanduser().read_bytes()
        template = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"--chat-template {path} cannot be read: {error}. Give a Jinja file in UTF-8.") from error
    if not template.strip():
        raise ConfigError(f"--chat-template {path} is empty. Give a Jinja file, or leave the flag out.")
    if path.suffix == ".json" and '"sep_style"' in template:
        raise ConfigError(f"--chat-template {path} is in SGLang's JSON form. Give a Jinja file or a built-in name.")
    return template

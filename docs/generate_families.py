"""`make docs`: writes the table of families in guide/models.md, with a row for each file of families."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ledgerserve.architectures.family import Family, families
from ledgerserve.architectures.wrappers import WRAPPERS

PAGE = Path(__file__).parent / "guide/models.md"
_TABLE = re.compile(r"(?<=`make docs`\. -->\n\n)(\|.*\n)*")

# By model type: the published checkpoints that were held against transformers.
REAL_WEIGHTS = {"llama": "SmolLM2", "idefics3": "SmolVLM-256M-Instruct", "granitemoe": "granite-3.1-1b-a400m-instruct"}
# By model type: the `general.architecture` of its files, where they are read as another family's.
GGUF_AS_OTHERS = {
    **dict.fromkeys(("mistral", "idefics3", "smolvlm"), "llama"),
    **dict.fromkeys(("deepseek_v2", "glm4_moe_lite", "kimi_k25"), "deepseek2"),
    **{kind: kind for kind in ("granite", "granitemoe", "mistral3")},
}


def render() -> str:
    rows = [("Family", "`architectures` in config.json", "GGUF", "MTP head", "Real weights ever run"), ("---",) * 5]
    rows += sorted(_rows(), key=lambda row: row[0].lower())
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return _TABLE.sub(lambda _: table, PAGE.read_text(encoding="utf-8"))


def _rows() -> Iterator[tuple[str, ...]]:
    """A file's docstring names its models, before any colon."""
    by_file: dict[str, list[type[Family]]] = defaultdict(list)
    for family in dict.fromkeys(families().values()):
        by_file[family.__module__].append(family)
    for module, own in by_file.items():
        name = str(sys.modules[module].__doc__).splitlines()[0].partition(":")[0].rstrip(".")
        types = {architecture: kind for family in own for architecture, kind in family.model_types.items()}
        gguf = [one for family in own if "gguf" in vars(family) for one in family.gguf.architectures]
        yield _row(name, types, gguf, mtp=any(family.mtp_layout for family in own))
    for kind, wrapper in WRAPPERS.items():
        yield _row(wrapper.name, {wrapper.architecture: kind}, [], mtp=False)


def _row(name: str, types: dict[str, str], gguf: list[str], *, mtp: bool) -> tuple[str, ...]:
    gguf += [GGUF_AS_OTHERS[kind] for kind in types.values() if kind in GGUF_AS_OTHERS]
    real = ", ".join(REAL_WEIGHTS[kind] for kind in types.values() if kind in REAL_WEIGHTS)
    return name, _quoted(types), _quoted(gguf) or "No", "Yes" if mtp else "No", f"**Yes:** {real}" if real else "No"


def _quoted(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in dict.fromkeys(words))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

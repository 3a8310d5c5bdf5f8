"""The manual names only what exists: pages, headings, files and flags."""

import re
from pathlib import Path

import pytest

from docs import generate_families
from docs.generate_flags import PAGE, SGLANG_PAGE, parser_of, render, render_sglang
from ledgerserve.commands.main import COMMANDS
from ledgerserve.config.settings import flag_of
from ledgerserve.config.sglang import FOREIGN

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*\*?")
PATH = re.compile(r"`((?:[\w.]+/)+[\w.]*|\w+\.(?:py|toml))`")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def text_of(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link, as a file and an anchor."""
    found = (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link)
    return [((page.parent / name).resolve() if name else page, anchor) for name, _, anchor in found]


@pytest.fixture(scope="module")
def flags():
    ours = {flag for name in COMMANDS for action in parser_of(name)._actions for flag in action.option_strings}
    scripts = "".join(map(text_of, (ROOT / "benchmark").glob("*.py")))
    return ours | set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', scripts))


def test_the_flags_page_is_up_to_date():
    assert text_of(PAGE) == render(), "Run `make docs`."
    assert text_of(SGLANG_PAGE) == render_sglang(), "Run `make docs`."


def test_the_table_of_families_is_up_to_date():
    assert text_of(generate_families.PAGE) == generate_families.render(), "Run `make docs`."
    assert "| `LlamaForCausalLM` |" in generate_families.render()


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


@each_page
def test_links_resolve(page):
    broken = [(file, at) for file, at in links(page) if not file.exists() or (at and at not in anchors(file))]
    assert not broken


@each_page
def test_named_flags_exist(page, flags):
    text = text_of(page)
    if "sglang" in page.stem:
        flags = flags | {*map(flag_of, FOREIGN), "--mem-frac"}
    text = re.sub(r"python -m sglang_router.*?```|- `--fake-prefill`.*?not taken", "", text, flags=re.DOTALL)
    known = flags | {flag[: end + 1] + "*" for flag in flags for end, letter in enumerate(flag) if letter == "-"}
    assert set(FLAG.findall(text)) <= known


@pytest.mark.parametrize("page", [page for page in PAGES if page.parent.name == "internals"], ids=lambda p: p.stem)
def test_named_paths_exist(page):
    """A path may leave out its first folders."""
    files = [ROOT / "pyproject.toml", *(ROOT / "ledgerserve").rglob("*"), *(ROOT / "test").rglob("*")]
    names = [file.as_posix() for file in files]
    paths = {"/" + path.rstrip("/") for path in PATH.findall(prose(page))}
    assert not {path for path in paths if not any(name.endswith(path) for name in names)}

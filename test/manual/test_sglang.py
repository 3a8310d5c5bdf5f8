"""Our table of SGLang's flags and our built-in templates against its sources, and published launch commands.

`pip download --no-deps sglang==0.5.23` gives a wheel. Unzip it, and name the folder with --sglang.
"""

import argparse
import importlib
import importlib.abc
import importlib.machinery
import json
import re
import sys
import types
from unittest import mock

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from ledgerserve.commands.flags import SglangParser, add_model, add_settings, configs_from_flags
from ledgerserve.config.chat_templates import BUILTINS
from ledgerserve.config.settings import flag_of
from ledgerserve.config.sglang import FOREIGN, LISTED, completions, translate
from ledgerserve.protocol.errors import ConfigError

READ = "arg_groups.fields.", "arg_groups.arg", "arg_groups.choices", "model_executor.cuda_graph_config", "parser.conv"
# In place of what a shell or Kubernetes fills in, by the flag before it.
FILLED = {"--nnodes": "2", "--node-rank": "0", "--tp": "2", "--dist-init-addr": "127.0.0.1:5000", "--host": "127.0.0.1"}


class Stub(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return [name] if name.isupper() else type(name, (), {}) if name[0].isupper() else lambda *_, **__: ""


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For all of SGLang but the modules that declare flags and templates, which need none of its dependencies."""

    def __init__(self, root):
        self.root = root

    def find_spec(self, name, path, target=None):
        is_stub = name.startswith("sglang") and not name.removeprefix("sglang.srt.").startswith(READ)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_stub else None

    def create_module(self, spec):
        return Stub(spec.name)

    def exec_module(self, module):
        module.__path__ = [str(self.root / module.__name__.replace(".", "/"))]


@pytest.fixture(scope="module")
def sources(request):
    root = request.config.getoption("--sglang") or pytest.skip("needs --sglang")
    with mock.patch.object(sys, "meta_path", [Stubs(root), *sys.meta_path]):
        yield root / "sglang/srt"


@pytest.fixture(scope="module")
def their_parser(sources):
    parser, utils = argparse.ArgumentParser(add_help=False), importlib.import_module("sglang.srt.arg_groups.arg_utils")
    for file in (sources / "arg_groups/fields").glob("[a-z]*.py"):
        module = importlib.import_module(f"sglang.srt.arg_groups.fields.{file.stem}")
        for kind in vars(module).values():
            if isinstance(kind, type) and utils.is_record(kind) and kind.__module__ == module.__name__:
                utils.add_cli_args_from_dataclass(parser, kind)
    by_hand = re.findall(r'add_argument\(\s*"(--[\w-]+)",\s*(.*)', (sources / "server_args.py").read_text())
    for flag, option in by_hand:
        parser.add_argument(flag, action="store_true" if re.search("StoreTrue|store_true", option) else "store")
    return parser


def our_parser():
    parser = SglangParser("serve", "")
    add_model(parser, several=True)
    add_settings(parser)
    return parser


def test_the_table_has_every_flag_with_its_arity(their_parser):
    theirs, ours = their_parser._option_string_actions, our_parser()._option_string_actions
    assert {flag_of(name) for flag in LISTED for name in flag.names} == set(theirs)
    for spelling, action in theirs.items():
        nargs = (ours.get(spelling) or FOREIGN[spelling[2:].replace("-", "_")]).nargs
        assert nargs == action.nargs or {nargs, action.nargs} == {"+", "*"}, spelling
    print(f"{len(LISTED)} flags")


def test_every_default_is_accepted(their_parser):
    defaults = {one.option_strings[0][2:].replace("-", "_"): one.default for one in their_parser._actions}
    given = {name: value for name, value in defaults.items() if name in FOREIGN and value != ""}
    assert translate(given | {"dllm_fdfo": None}).refusals == []  # That one is on, but only for diffusion models.


def test_every_beginning_that_it_takes_names_the_same_flag(their_parser):
    theirs = their_parser._option_string_actions
    for spelling in theirs:
        for start in (spelling[:end] for end in range(3, len(spelling))):
            if start not in theirs and len(their_parser._get_option_tuples(start)) == 1:
                assert completions(start) == [spelling]


@pytest.mark.parametrize("name", BUILTINS)
def test_a_built_in_template(sources, name):
    module = importlib.import_module("sglang.srt.parser.conversation")
    turns = [("user", " Hi \n"), ("assistant", 'A "b"\n'), ("user", "{{ é }}"), ("assistant", "C"), ("user", "D")]
    for system in ([], [("system", " Be brief. ")], [("system", "")]):
        for count in (1, 3, 5):
            messages = [{"role": role, "content": text} for role, text in system + turns[:count]]
            request = types.SimpleNamespace(messages=[types.SimpleNamespace(**message) for message in messages])
            theirs = module.generate_chat_conv(request, name)
            [ours], _ = render_jinja_template(
                [messages], chat_template=BUILTINS[name].jinja(), add_generation_prompt=True
            )
            assert ours == theirs.get_prompt()
    stops = [theirs.stop_str] if isinstance(theirs.stop_str, str) else theirs.stop_str or ()
    assert BUILTINS[name].stops == tuple(stops)


def test_published_commands_get_past_our_flags(request):
    path = request.config.getoption("--launch-commands") or pytest.skip("needs --launch-commands")
    commands, refused = [json.loads(line)["args"] for line in path.read_text().splitlines()], 0
    for args in commands:
        filled = [
            FILLED.get(flag, word) if "$" in word else word for flag, word in zip(["", *args], args, strict=False)
        ]
        try:
            configs_from_flags(our_parser().parse(filled))
        except ConfigError as error:
            refused += 1
            print(" ".join(args), error, sep="\n")
    print(f"{len(commands) - refused} of {len(commands)} are accepted")
    assert refused <= 0.075 * len(commands)

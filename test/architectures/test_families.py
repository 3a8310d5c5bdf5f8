"""A family is one file and one tiny checkpoint, and nothing else knows it."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from support.checkpoints import ARCHITECTURES, TINY, tiny_checkpoint

import ledgerserve
from ledgerserve.architectures.dense.llama import Llama
from ledgerserve.architectures.reader import families, read_model_spec
from ledgerserve.architectures.spec import ModelSpec
from ledgerserve.config.settings import Config

PACKAGE = Path(ledgerserve.__file__).parent
FROZEN = PACKAGE / "kv_transfer/storage_key_v1.py"  # It repeats what release 0.1.0 did.

DECIDING = "test", "subject", "slice", "func"  # Of `if`, `match`, a look-up, and a call such as `startswith`.

ERNIE = """
from msgspec.structs import replace
from ledgerserve.architectures.family import Transformer
from ledgerserve.architectures.layers import MlpSpec

class Ernie(Transformer):
    model_types = {"Ernie4_5ForCausalLM": "ernie4_5"}
    use_bias: bool = False

    def attention(self, index, rope):
        plain = super().attention(index, replace(rope, paired=True))
        return replace(plain, qkv_bias=self.use_bias, output_bias=self.use_bias)

    def dense(self):
        return MlpSpec(self.intermediate_size, self.use_bias)
"""
RUN_ERNIE = """
import pathlib
from kv_transfer.test_storage_key_v1 import old_roots
from support.accuracy import assert_matches_transformers
from support.checkpoints import TINY, tiny_checkpoint

TINY["ernie4_5"] = {"head_dim": 32, "use_bias": True}
folder = tiny_checkpoint(pathlib.Path("model"), "ernie4_5")
assert_matches_transformers(folder, model_impl="native")
assert old_roots(folder, {}) == [] != old_roots(folder, {"model_impl": "transformers"})
"""


def test_a_new_file_is_a_new_family_and_has_no_entries_of_the_first_release(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "ledgerserve")
    for folder in ("support", "kv_transfer"):
        shutil.copytree(Path(__file__).parents[1] / folder, tmp_path / folder)
    (tmp_path / "ledgerserve/architectures/dense/ernie4_5.py").write_text(ERNIE)
    subprocess.run([sys.executable, "-c", RUN_ERNIE], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("keys", "theta"), [({"rope_theta": None}, 2e6), ({"rope_theta": 7.0}, 7.0)], ids=str)
def test_a_family_may_have_its_own_default_theta(tmp_path, monkeypatch, keys, theta):
    monkeypatch.setattr(Llama, "default_theta", 2e6)
    spec = read_model_spec(tiny_checkpoint(tmp_path, **keys), Config())
    assert spec.facts()["mixer.rope.rope_theta"] == theta


def test_every_family_has_a_tiny_checkpoint():
    assert set(TINY) == set(ARCHITECTURES)


def test_nothing_else_branches_on_the_family():
    def names_a_family(node):
        if isinstance(node, ast.Constant):
            return node.value in ("model_type", *families())
        return getattr(node, "attr", getattr(node, "id", None)) in ("model_type", "architecture")

    def decides_by(node):
        return [node] if isinstance(node, ast.Compare) else [getattr(node, key, None) for key in DECIDING]

    found = [
        f"{path.relative_to(PACKAGE)}:{part.lineno}"
        for path in PACKAGE.rglob("*.py")
        if path != FROZEN and PACKAGE / "architectures" not in path.parents
        for node in ast.walk(ast.parse(path.read_bytes()))
        for part in filter(None, decides_by(node))
        if any(map(names_a_family, ast.walk(part)))
    ]
    assert not found


@pytest.mark.parametrize("model_type", TINY)
def test_a_spec_reaches_the_ranks_unchanged(tmp_path, model_type):
    spec = read_model_spec(tiny_checkpoint(tmp_path, model_type), Config())
    assert msgspec.json.decode(msgspec.json.encode(spec), type=ModelSpec) == spec


@pytest.mark.parametrize(
    ("override", "differing"),
    [
        ({"rope_theta": 7.0}, {"mixer.rope.rope_theta": 7.0}),
        ({"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, {"mixer.window": [0, 9]}),
        ({"num_hidden_layers": 3}, {"layers": 3}),
    ],
    ids=str,
)
def test_facts_name_just_what_differs(tmp_path, override, differing):
    folder = tiny_checkpoint(tmp_path, "qwen2")
    configs = Config(), Config(json_model_override_args=override)
    first, second = (read_model_spec(folder, config).facts() for config in configs)
    assert {name: value for name, value in second.items() if first[name] != value} == differing

"""The package as users get it: built from the sources, and run from outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def install(tmp_path, **environment):
    """From a source distribution, so that a file missing there is missed here. Gives the environment to run in."""
    source, target = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "ledgerserve", source / "ledgerserve", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    subprocess.run([*pip, "--target", target, *source.glob("dist/*")], env=os.environ | environment, check=True)
    assert (target / "ledgerserve/server/admin/status.html").exists()
    return os.environ | {"PYTHONPATH": str(target), "PYTHONSAFEPATH": "1"}


def test_without_a_compiler_it_installs_and_warns_that_it_runs_on_reference(tmp_path, launch, tiny_model):
    server = launch(model=tiny_model, env=install(tmp_path, CC="/no/compiler", CXX="/no/compiler"))
    assert server.http.get("/server_info").json()["kernel_backend"] == "reference"
    assert "WARNING" in server.log and "compiler" in server.log
    assert len(server.generate("Hello", max_new_tokens=3, ignore_eos=True)["output_ids"]) == 3

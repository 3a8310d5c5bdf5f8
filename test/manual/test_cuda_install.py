"""That a GPU machine can install us, and link FlashInfer's builds. Neither needs a GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BUILD = """
import ctypes, sys
from pathlib import Path
from ledgerserve.model_executor.backends.cuda.toolkit import prepare_builds

ctypes.CDLL(sys.argv[2])
assert prepare_builds() is None
from flashinfer.jit.core import gen_jit_spec

gen_jit_spec("empty", [Path(sys.argv[1])]).build()
"""


def test_the_cuda_extra_resolves():
    command = [sys.executable, "-m", "pip", "install", "--dry-run", f"{Path(__file__).parents[2]}[cuda]"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_flashinfer_links_a_module(tmp_path):
    """An empty library stands for the driver's."""
    (source := tmp_path / "empty.cu").write_text("__global__ void empty() {}\n")
    subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", driver := tmp_path / "libcuda.so.1"], check=True)
    caches = dict.fromkeys(("XDG_CACHE_HOME", "FLASHINFER_WORKSPACE_BASE"), str(tmp_path))
    environment = os.environ | caches | {"FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
    subprocess.run([sys.executable, "-c", BUILD, source, driver], env=environment, check=True)
    assert list(tmp_path.rglob("empty.so"))

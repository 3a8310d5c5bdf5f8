"""With scripts in nvcc's place. test/manual/test_cuda_install.py builds with the real one."""

import mmap
import os
from pathlib import Path
from unittest import mock

import pytest

from ledgerserve.model_executor.backends.cuda.toolkit import prepare_builds


@pytest.fixture
def nvcc(tmp_path):
    """Puts a wrapper of that version on the path, as the only one."""

    def install(major, minor):
        plan = f"#$ _HERE_=/opt/kit/bin\n#$ gcc -D__CUDACC_VER_MAJOR__={major} -D__CUDACC_VER_MINOR__={minor} -E"
        (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho '{plan}' >&2\n")
        (tmp_path / "nvcc").chmod(0o755)

    with mock.patch.dict(os.environ, PATH=str(tmp_path), XDG_CACHE_HOME=str(tmp_path / "cache")):
        for name in "CUDA_HOME", "CUDA_PATH", "LIBRARY_PATH":
            os.environ.pop(name, None)
        yield install


def test_the_toolkit_behind_a_wrapper_is_found_and_the_loaded_driver_can_be_linked(nvcc, tmp_path):
    nvcc(12, 10)
    (tmp_path / "libcuda.so.580.65").write_bytes(bytes(4096))
    with (tmp_path / "libcuda.so.580.65").open("r+b") as file, mmap.mmap(file.fileno(), 0):
        assert prepare_builds() is None
    assert os.environ["CUDA_HOME"] == "/opt/kit"
    assert Path(os.environ["LIBRARY_PATH"], "libcuda.so").resolve(strict=True).name.startswith("libcuda.so.")


def test_an_old_or_missing_compiler_is_named(nvcc, tmp_path):
    nvcc(12, 4)
    assert f"need nvcc 12.8 or later, and {tmp_path}/nvcc is 12.4" in prepare_builds()
    os.environ["CUDA_HOME"] = str(tmp_path / "absent")
    assert f"{tmp_path}/absent/bin/nvcc does not run" in prepare_builds()

"""Points FlashInfer's builds, through the environment, at ninja, the CUDA toolkit and the driver's library."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import psutil

LEAST_NVCC = 12, 8  # Every build gets --compress-mode.
_NEEDED = "its builds need nvcc {}.{} or later".format(*LEAST_NVCC)


def prepare_builds() -> str | None:
    """Gives why a build would fail, if that is known. Kernels that were built before still load."""
    _append("PATH", sysconfig.get_path("scripts"))  # Its ninja is on the path only in an activated environment.
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    try:
        command = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
        plan = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stderr
    except (OSError, subprocess.SubprocessError):
        return f"{_NEEDED}, and {nvcc} does not run. Install the CUDA toolkit, or name it in CUDA_HOME"
    if not home and (here := re.search(r"_HERE_=(.+)", plan)):  # FlashInfer follows neither a link nor a wrapper.
        os.environ["CUDA_HOME"] = str(Path(here[1]).parent)
    version = tuple(map(int, re.findall(r"__CUDACC_VER_M(?:AJ|IN)OR__=(\d+)", plan)[:2]))
    if version < LEAST_NVCC:
        return f"{_NEEDED}, and {nvcc} is {'.'.join(map(str, version))}. Name a newer toolkit in CUDA_HOME"
    try:
        _offer_driver()
    except OSError as error:
        return f"the driver's library cannot be linked into the cache folder ({error}). Set XDG_CACHE_HOME"
    return None


def _offer_driver() -> None:
    """Builds link to libcuda.so, which a toolkit that is made of wheels lacks. Torch has loaded the real one."""
    loaded = [Path(mapping.path) for mapping in psutil.Process().memory_maps()]
    if driver := next((path for path in loaded if path.name.startswith("libcuda.so")), None):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ledgerserve", driver.name)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # The other ranks do the same meanwhile.
            (link := Path(scratch, "libcuda.so")).symlink_to(driver)
            link.replace(folder / link.name)
        _append("LIBRARY_PATH", str(folder))


def _append(variable: str, folder: str) -> None:
    if folder not in (folders := [one for one in os.environ.get(variable, "").split(os.pathsep) if one]):
        os.environ[variable] = os.pathsep.join([*folders, folder])

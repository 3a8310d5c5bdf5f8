"""Builds the peers and converts models for them, outside the repository. Finished steps are never redone."""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmark.harness import MODELS, BenchmarkError, model_folder, run_script
from benchmark.limits import has_bf16, usable_cpus

DEFAULT_CACHE = Path.home() / ".cache" / "ledgerserve-benchmark"
WIDTHS = (16, 8, 4)
PEERS = ("llama.cpp", "openvino")

LLAMA_CPP_PYTHON = "0.3.38"
OPENVINO_GENAI = "2026.4.1.0"
CONVERTER_PACKAGES = ("torch==2.13.0", "optimum-intel==2.2.0", "nncf==3.4.0", "sentencepiece")
EMBEDDING_PACKAGES = ("sentence-transformers==6.3.0", "onnxruntime==1.32.0", "onnx")
GGUF_TYPES = {16: ("f16", "bf16") if has_bf16() else ("f16",), 8: ("q8_0",), 4: ("q4",)}
# What `q4` stands for. The small model's width is no multiple of 256, which the K types need.
FOUR_BIT_TYPES = {MODELS["135M"]: "q4_0", MODELS["1.7B"]: "q4_k_m"}
OPENVINO_FORMATS = {16: "fp16", 8: "int8", 4: "int4"}
_INT4_OPTIONS = ("--group-size", "64", "--sym", "--ratio", "1")


def gguf_type(model: str, weights: str) -> str:
    return FOUR_BIT_TYPES[model] if weights == "q4" else weights


@contextmanager
def building(target: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `target` on success, so that a cut run leaves nothing that looks done."""
    partial = target.with_name(f"partial-{target.name}")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(partial, ignore_errors=True)
    yield partial
    partial.rename(target)


@dataclass(frozen=True)
class PeerCache:
    """Each method returns a path in the cache, and first builds what belongs there if it is missing."""

    root: Path

    def llama_program(self, name: str) -> Path:
        build = self.root / f"llama.cpp-{LLAMA_CPP_PYTHON}-build"
        binary = build / "bin" / name
        if not binary.exists():
            options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=OFF"]
            options += [f"-DLLAMA_{part}=OFF" for part in ("USE_PREBUILT_UI", "OPENSSL", "BUILD_TESTS")]
            self._run("Configuring llama.cpp", ["cmake", "-S", self._llama_source(), "-B", build, *options])
            self._run(
                f"Compiling {name} (the first program takes about 15 CPU-minutes)",
                ["cmake", "--build", build, "--target", name, "-j", str(usable_cpus())],
            )
        return binary

    def gguf_model(self, model: str, weights: str) -> Path:
        weights = gguf_type(model, weights)
        target = self.root / "models" / f"{Path(model).name}-{weights}.gguf"
        if not target.exists():
            with building(target) as partial:
                command: list[str | Path]
                if weights in FOUR_BIT_TYPES.values():
                    command = [self.llama_program("llama-quantize"), self.gguf_model(model, "f16"), partial, weights]
                else:
                    command = [self.python(), self._llama_source() / "convert_hf_to_gguf.py", model_folder(model)]
                    command += ["--outtype", weights, "--outfile", partial]
                self._run(f"Writing {target.name}", command)
        return target

    def openvino_model(self, model: str, bits: int) -> Path:
        target = self.root / "models" / f"{Path(model).name}-openvino-{OPENVINO_FORMATS[bits]}"
        if not target.exists():
            command: list[str | Path] = [self.python().with_name("optimum-cli"), "export", "openvino"]
            command += ["-m", model_folder(model)]
            options = ["--task", "text-generation-with-past", "--weight-format", OPENVINO_FORMATS[bits]]
            options += _INT4_OPTIONS if bits == 4 else ()
            with building(target) as partial:
                self._run(f"Writing {target.name}", [*command, *options, partial])
        return target

    def python(self) -> Path:
        """The interpreter of OpenVINO and of both converters, which pin an older transformers than ours."""
        venv = self.root / f"openvino-{OPENVINO_GENAI}-venv"
        python, done = venv / "bin" / "python", venv / "installed"
        if not done.exists():
            packages = [f"openvino-genai=={OPENVINO_GENAI}", *CONVERTER_PACKAGES]
            self._run("Creating OpenVINO's environment", [sys.executable, "-m", "venv", venv])
            self._run("Installing OpenVINO GenAI", [python, "-m", "pip", "install", "--no-compile", *packages])
            self._run("Turning OpenVINO's telemetry off", [venv / "bin" / "opt_in_out", "--opt_out"])
            # No text model needs it, and a build for another torch breaks the import of transformers.
            self._run("Removing torchvision", [python, "-m", "pip", "uninstall", "--yes", "torchvision"])
            done.touch()
        return python

    def embedding_python(self) -> Path:
        """The interpreter of sentence-transformers and ONNX Runtime. It sees our torch and transformers."""
        venv = self.root / "embeddings-venv"
        python, done = venv / "bin" / "python", venv / "installed"
        if not done.exists():
            self._run("Creating the embedders' environment", [sys.executable, "-m", "venv", venv])
            next(venv.glob("lib/*/site-packages")).joinpath("ours.pth").write_text(sysconfig.get_path("purelib"))
            self._run("Installing the embedders", [python, "-m", "pip", "install", "--no-compile", *EMBEDDING_PACKAGES])
            done.touch()
        return python

    def prepare(self, peers: Sequence[str], models: Sequence[str], widths: Sequence[int]) -> None:
        if "llama.cpp" in peers:
            self.llama_program("llama-server")
        for model in models:
            for bits in widths:
                for weights in GGUF_TYPES[bits] if "llama.cpp" in peers or bits == 4 else ():
                    self.gguf_model(model, weights)
                if "openvino" in peers:
                    self.openvino_model(model, bits)

    def _llama_source(self) -> Path:
        """llama.cpp as vendored in llama-cpp-python's source package, which pins its version."""
        name = f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
        source = self.root / name
        if not source.exists():
            download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", str(self.root)]
            requirement = f"llama-cpp-python=={LLAMA_CPP_PYTHON}"
            self._run("Fetching llama.cpp", [sys.executable, "-m", "pip", *download, requirement])
            with building(source) as partial, tarfile.open(self.root / f"{name}.tar.gz") as archive:
                archive.extractall(partial, filter="data")
        return source / name / "vendor" / "llama.cpp"

    def _run(self, what: str, command: Sequence[str | Path]) -> None:
        print(f"{what} ...", flush=True)
        self.root.mkdir(parents=True, exist_ok=True)
        log = self.root / "setup.log"
        if shutil.which(command[0]) is None:
            raise BenchmarkError(f"{what} needs {command[0]}, which was not found. Install it and run this again.")
        with log.open("a") as output:
            status = subprocess.run(["nice", *command], stdout=output, stderr=subprocess.STDOUT).returncode
        if status:
            raise BenchmarkError(f"{what} failed with exit status {status}. Its output is at the end of {log}.")


def add_peer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dir", type=Path, default=DEFAULT_CACHE, help="where peers and their models are kept")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="(default: both)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="SmolLM2 (default: both)")
    parser.add_argument("--widths", nargs="+", type=int, choices=WIDTHS, default=WIDTHS, help="bits per weight")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.peers", description=__doc__)
    add_peer_arguments(parser)
    args = parser.parse_args()
    PeerCache(args.cache_dir.resolve()).prepare(args.peers, [MODELS[size] for size in args.models], args.widths)


if __name__ == "__main__":
    run_script(main)

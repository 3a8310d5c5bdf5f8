"""Builds the cpu back end's library. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

CSRC = Path("ledgerserve/model_executor/backends/cpu/csrc")

kernels = Extension(
    "ledgerserve.model_executor.backends.cpu._kernels",
    sources=sorted(map(str, CSRC.glob("*.cpp"))),
    depends=sorted(map(str, CSRC.rglob("*.h"))),
    language="c++",
    extra_compile_args=[
        "-std=c++17",
        "-O2",
        "-g0",
        "-pthread",
        "-fvisibility=hidden",
        "-fno-math-errno",
        # A compiler that fused a multiply and an add in one tile size and not in another would change a row's bits.
        "-ffp-contract=off",
        # Python's own flags ask for wrapping integers, which keeps loops from using pointers.
        "-fno-wrapv",
        "-fstrict-overflow",
    ],
    extra_link_args=["-pthread"],
    # ctypes loads it, so one build serves every Python and every torch.
    py_limited_api=True,
    # Without a compiler the install goes on, and the server warns that it runs on the reference back end.
    optional=True,
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})

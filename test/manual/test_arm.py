"""The products of the cpu back end on Arm, under QEMU: right, and the same with and without `sdot`."""

import subprocess
from ctypes import sizeof
from pathlib import Path

import numpy as np
import pytest
import torch
from support.encodings import ENCODINGS, random_quantized
from support.operations import assert_near, assert_same_bits, randn

from ledgerserve.model_executor.backends.cpu import native
from ledgerserve.model_executor.backends.cpu.codes import SLOTS, CodedSource, layout_of
from ledgerserve.model_executor.backends.cpu.native import Format

CSRC = Path(native.__file__).parent / "csrc"
BASE, ROWS, OUTPUTS, INPUTS = 0x20_0000_0000, 9, 40, 1000
FLOATS = {"float32": (Format.FLOAT32, 2e-5), "int16": (Format.INT16, 1e-3), "int8": (Format.INT8, 0.08)}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    program = tmp_path_factory.mktemp("arm") / "driver"
    sources = Path(__file__).with_name("arm_driver.cpp"), CSRC / "isa_portable.cpp", CSRC / "pool.cpp"
    flags = "-std=c++17", "-O2", "-ffp-contract=off", "-static", "-pthread", f"-I{CSRC}"
    subprocess.run(["aarch64-linux-gnu-g++", *flags, *sources, "-o", program], check=True)
    return program


class Image(bytearray):
    def add(self, content):
        """Gives its address in the driver."""
        content = bytes(content.view(torch.uint8).numpy() if torch.is_tensor(content) else content)
        self += bytes(-len(self) % 64) + content
        return BASE + len(self) - len(content)


def add_quantized(image, weight, layout):
    source = CodedSource(weight, layout)
    source.pointers.codes.data = image.add(weight.codes)
    for part, values in zip(weight.encoding.parts, weight.parts, strict=True):
        source.pointers.parts[SLOTS[part.role]].data = image.add(values)
    if layout.scattered:
        source.pointers.order = image.add(source.order)
    return image.add(source.pointers)


@pytest.mark.parametrize("name", [*FLOATS, *ENCODINGS])
def test_products(driver, tmp_path, name):
    image, x = Image(sizeof(native.Op) + sizeof(native.Source)), randn(ROWS, INPUTS)
    matrix = native.Matrix(image.add(bytes(2**18)), outputs=OUTPUTS, inputs=INPUTS)
    if name in FLOATS:
        values, (matrix.format, share) = randn(OUTPUTS, INPUTS).half(), FLOATS[name]
        source = native.Source(image.add(values), format=Format.FLOAT16)
    else:
        weight = random_quantized(ENCODINGS[name], OUTPUTS, INPUTS)
        matrix.format, matrix.layout = Format.CODES, layout_of(weight.encoding, INPUTS)
        matrix.layout.precise = True  # Arbitrary activations then have a result to compare with.
        values, share = weight.dequantize(), 2e-4
        source = native.Source(add_quantized(image, weight, matrix.layout), format=Format.CODES)
    counts = [ROWS, *range(1, ROWS)]
    op = native.Op(matrix=matrix, input=native.Rows(image.add(x), INPUTS))
    op.result = native.Rows(image.add(torch.zeros(sum(counts), OUTPUTS)), OUTPUTS)
    image[: sizeof(op) + sizeof(source)] = bytes(op) + bytes(source)

    results = []
    for processor in ("cortex-a53", "neoverse-n1"):
        (file := tmp_path / processor).write_bytes(image)
        log = tmp_path / f"{processor}.log"
        command = "qemu-aarch64", "-cpu", processor, "-d", "in_asm", "-D", log, driver, file, str(BASE), str(ROWS)
        subprocess.run(command, check=True)
        assert ("dot_product" in log.read_text()) == (processor == "neoverse-n1")
        rows = np.fromfile(file, np.float32, offset=op.result.data - BASE).reshape(-1, OUTPUTS)
        results += torch.from_numpy(rows).split(counts)
    assert_near(results[0], x @ values.float().T, share)
    for result in results:
        assert_same_bits(result, results[0][: len(result)])

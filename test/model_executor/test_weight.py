import pytest
import torch
from support.encodings import ENCODINGS, random_quantized

from ledgerserve.model_executor.weights.weight import Quantized, can_join, joined, sliced
from ledgerserve.protocol.errors import ConfigError

each_encoding = pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)


def test_a_weight_is_made_of_its_parts():
    codes = torch.arange(64, dtype=torch.uint8)[None] % 16
    small = torch.tensor([[2, 3]], dtype=torch.int8)
    parts = small, torch.tensor([[0.5]]).half(), small + 2, torch.tensor([[0.25]]).half()
    values = Quantized(ENCODINGS["q4_k"], codes, parts).dequantize()
    assert values[0, [0, 15, 33]].tolist() == [0 * 1.0 - 1.0, 15 * 1.0 - 1.0, 1 * 1.5 - 1.25]


@each_encoding
@pytest.mark.parametrize(
    "ranges, axis",
    [([range(3, 5), range(2)], 0), ([range(256, 576)], 1), ([range(192, 384)], 1), ([range(512, 576), range(64)], 1)],
)
def test_a_slice_keeps_its_values(encoding, ranges, axis):
    weight = random_quantized(encoding, 6, 576)
    part = sliced("w", weight, ranges, axis)
    assert torch.equal(part.dequantize(), sliced("w", weight.dequantize(), ranges, axis))
    assert part.encoding == (encoding.for_inputs("w", ranges, 576) if axis else encoding)


def test_a_slice_that_leaves_no_usable_group_is_refused():
    with pytest.raises(ConfigError, match=r"down_proj is quantized in groups of 32 .* --tp-size"):
        sliced("down_proj", random_quantized(ENCODINGS["q4_0"], 2, 96), [range(24)], 1)


@each_encoding
def test_only_weights_of_one_encoding_are_joined(encoding):
    weights = [random_quantized(encoding, rows, 256, seed=rows) for rows in (3, 2)]
    assert can_join(*weights) and not can_join(weights[0], torch.zeros(2, 256))
    assert can_join(weights[0], random_quantized(ENCODINGS["q4_0"], 2, 256)) == (encoding == ENCODINGS["q4_0"])
    assert torch.equal(joined(weights).dequantize(), torch.cat([weight.dequantize() for weight in weights]))

"""How texts become the sequences of a model that pools, here with XLM-RoBERTa's Unigram tokenizer."""

import pytest
from msgspec.structs import replace
from support.pooling import add_modules, edit_json

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.frontend.pooling.inputs import InputReader
from ledgerserve.frontend.pooling.request import PoolRequest, TokenIds
from ledgerserve.frontend.tokenizer import Tokenizer
from ledgerserve.protocol.errors import RequestError

PIECES = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁find", "▁the", "▁cat", "s", ":", "<mask>"]
SIZES = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    from transformers import XLMRobertaTokenizer

    folder = tmp_path_factory.mktemp("unigram")
    XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in PIECES]).save_pretrained(folder)
    edit_json(folder / "config.json", model_type="xlm-roberta", matryoshka_dimensions=[8, 16], **SIZES)
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True, max_seq_length=10)
    prompts = {"query": "Find: ", "document": ""}
    edit_json(folder / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="query")
    add_modules(folder, ("Pooling", {"pooling_mode": "mean", "include_prompt": False}))
    spec, tokenizer = read_model_spec(folder, Config()), Tokenizer(Config(), folder)

    def read(one, *, always_truncates=False, spec_fields={}, pooling={}, **fields):  # noqa: B006
        request, own = PoolRequest(inputs=[one], **fields), replace(spec, **spec_fields)
        reader = InputReader(request, own, replace(own.pooling, **pooling), tokenizer, 10, always_truncates)
        ((ids, pool),) = reader.read(range(1))
        return " ".join(PIECES[id] for id in ids), pool

    read.spec = spec
    return read


def test_the_default_prompt_is_added_and_left_out_of_the_pooling(read):
    pieces, pool = read("The CATS")
    assert (pieces, pool.first, pool.whole) == ("<s> ▁find : ▁the ▁cat s </s>", 3, True)
    pieces, pool = read("The CATS", prompt_name="document")
    assert (pieces, pool.first) == ("<s> ▁the ▁cat s </s>", 0)


def test_a_pair_loses_from_its_longer_text(read):
    pieces, pool = read(("cats", "the " * 9), prompt_name="document", always_truncates=True)
    assert (pieces, pool.types) == ("<s> ▁cat s </s> </s> ▁the ▁the ▁the ▁the </s>", b"")


@pytest.mark.parametrize(("most", "kept"), [(1, "▁cat s </s> </s> s"), (99, "▁cat s </s> </s> ▁the ▁the ▁cat s")])
def test_a_limit_on_the_document_also_lets_the_pair_be_cut(read, most, kept):
    pair, fields = ("cats", "the " * 9 + "cats"), {"prompt_name": "document", "truncation_side": "left"}
    assert read(pair, document_tokens=most, **fields)[0] == f"<s> {kept} </s>"


def test_only_the_listed_dimensions(read):
    assert read("cat", dimensions=16)[1].dimensions == 16
    assert read("cat", pooling={"default_dimensions": 8})[1].dimensions == 8
    with pytest.raises(RequestError, match="one of 8, 16"):
        read("cat", dimensions=12)


def test_a_decoder_that_classifies_is_read_before_its_padding(read):
    (layer,) = read.spec.layers
    causal = {"encoder": None, "layers": (replace(layer, mixer=replace(layer.mixer, bidirectional=False)),)}
    pooling = {"modes": ("lasttoken",), "padding_id": 1}
    pieces, pool = read(TokenIds([6, 1, 7, 1, 1]), spec_fields=causal, pooling=pooling)
    assert (pieces, pool.first, pool.whole) == ("▁the <pad> ▁cat", 2, False)

"""A server that is started as SGLang's are."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, processors

from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.frontend.generation import Generation
from ledgerserve.frontend.prepare import Preparer, SamplingDefaults, Shared
from ledgerserve.frontend.tokenizer import Tokenizer as OurTokenizer
from ledgerserve.protocol.errors import ConfigError
from ledgerserve.protocol.inputs import Inputs

FLAGS = "--chat-template llama-2 --stream-int 4 --stream-response-default-include-usage --skip-server-warmup"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
CHAT += [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Bye"}]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("opened") / "model")
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.save(path)
    return folder


@pytest.fixture(scope="module")
def started(launch_for_module, folder):
    return launch_for_module(*FLAGS.split(), "--max-total-tokens", "4k", "--cpu-threads", 1, model=folder)


def chat(server, **fields):
    reply = server.http.post("/v1/chat/completions", json={"messages": CHAT, "return_token_ids": True, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def test_a_flag_without_effect_has_one_line(started):
    assert started.log.count("--skip-server-warmup is accepted and has no effect") == 1


def test_a_built_in_template_gives_sglangs_prompt_after_the_tokenizers_opening(started, folder):
    prompt = "[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Yes? </s><s>[INST] Bye [/INST]"
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(prompt).ids
    assert ids[0] == 1 and chat(started, max_tokens=1)["prompt_token_ids"] == ids


def test_it_stops_at_its_own_strings_beside_the_requests(started):
    for stop, matched in (("c", "[INST]"), ("b", "b")):
        choice = chat(started, regex=r"ab\[INST\]cd", stop=stop)
        assert (choice["message"]["content"], choice["matched_stop"]) == ("ab".partition(matched)[0], matched)


def test_streams_have_the_interval_and_usage_unasked(started):
    body = {"prompt": "Hi", "max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
    *chunks, last = started.events("/v1/completions", body)
    counts = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks]
    assert sum(counts) == last["usage"]["completion_tokens"] == 30 and min(counts[:-1], default=4) >= 4


def test_a_template_in_sglangs_json_form_is_not_taken_for_jinja(folder, tmp_path):
    (path := tmp_path / "own.json").write_text(json.dumps({"name": "own", "sep_style": "CHATML"}))
    with pytest.raises(ConfigError, match="SGLang's JSON form"):
        OurTokenizer(Config(chat_template=str(path)), folder)


def test_one_of_the_models_templates_is_chosen_by_name_and_a_priority_has_its_default(tiny_model, tmp_path):
    (named := shutil.copytree(tiny_model, tmp_path / "model") / "additional_chat_templates").mkdir()
    (named / "rag.jinja").write_text("Look up {{ messages[-1].content }}")
    config = Config(hf_chat_template_name="rag", default_priority_value=5)
    tokenizer = OurTokenizer(config, named.parent)
    assert tokenizer.render_chat(CHAT) == "Look up Bye"
    preparer = Preparer(config, read_model_spec(tiny_model, config), tokenizer, SamplingDefaults(), 64)
    for given, expected in ((None, 5), (0, 0)):
        prepared = preparer.prepare(Generation(prompt=[1], priority=given), Inputs([1]), 0, Shared.of([]))
        assert prepared.sequences()[0].priority == expected

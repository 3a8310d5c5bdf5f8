"""Images in every dialect, on a tiny SmolVLM."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ollama
import psutil
import pytest
from support.images import TOKEN, data_url, expected_logprobs, file_of, picture, seeing_checkpoint
from support.server import wait_until
from support.web import web_server

from ledgerserve.bench.cli import main as bench
from ledgerserve.config.parse import make_config
from ledgerserve.protocol.errors import ConfigError

CAT, DOG = picture(), picture(seed=1)
CHAT, QUESTION = "/v1/chat/completions", "What is it?"
PROMPT = f"<|im_start|>user\nLook:<image>{QUESTION}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_checkpoint(tmp_path_factory.mktemp("seeing"), "idefics3")


@pytest.fixture(scope="module")
def _server(launch_for_module, folder):
    hosts = "--allowed-media-domains", "localhost", "pictures.invalid", "--media-url-max-file-size-mb", 1
    limits = "--limit-mm-data-per-request", '{"image": 3}', "--max-total-tokens", 4096, "--cpu-threads", 1
    limits += "--max-queued-image-bytes", "1MiB"
    return launch_for_module(*hosts, *limits, "--enable-multimodal", "--target-itl-ms", 50, model=folder)


@pytest.fixture
def seeing(_server):
    yield _server
    _server.assert_balanced()
    assert "Traceback" not in _server.log


@pytest.fixture(scope="module")
def host():
    with web_server(file_of(CAT)) as server:
        yield server


def shown(image, **fields):
    return {"type": "image_url", "image_url": {"url": image if isinstance(image, str) else data_url(image), **fields}}


def text(words, type="text"):
    return {"type": type, "text": words}


def chat(server, *parts, role="user", **fields):
    body = {"messages": [{"role": role, "content": list(parts)}], "max_tokens": 6, "temperature": 0, "logprobs": True}
    return server.http.post(CHAT, json=body | {"return_prompt_token_ids": True} | fields)


def bits(reply):
    assert reply.status_code == 200, reply.text
    return [token["logprob"] for token in reply.json()["choices"][0]["logprobs"]["content"]]


def generate(server, **fields):
    body = {"sampling_params": {"max_new_tokens": 6, "temperature": 0}, "return_logprob": True} | fields
    return server.http.post("/generate", json=body | {"return_prompt_token_ids": True})


def logprobs(reply):
    return [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]


def test_a_chat_has_transformers_prompt_and_logprobs_and_generate_has_the_same_bits(seeing, folder):
    from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

    parts = Idefics3ImageProcessorPil.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    [ids] = Idefics3Processor(*parts, image_seq_len=16)([[CAT]], [PROMPT])["input_ids"]
    expected = bits(chat(seeing, text("Look:"), shown(CAT), text(QUESTION)))
    unexpanded, bare = parts[1].encode(PROMPT), data_url(CAT).partition(",")[2]
    for prompt in ({"text": PROMPT}, {"input_ids": ids}, {"input_ids": unexpanded}):
        reply = generate(seeing, image_data=bare, **prompt).json()
        assert (reply["meta_info"]["prompt_tokens"], logprobs(reply)) == (len(ids), expected)
    assert expected == pytest.approx(expected_logprobs(folder, ids, reply["output_ids"], [CAT]), abs=1e-3)
    batch = generate(seeing, text=[PROMPT, PROMPT, "Hi"], image_data=[data_url(DOG), [{"url": data_url(CAT)}], None])
    assert [logprobs(one) == expected for one in batch.json()] == [False, True, False]


def test_the_other_dialects_show_and_count_the_same_prompt(seeing):
    expected = chat(seeing, text("Look:"), shown(CAT), text(QUESTION), n=2).json()
    answer, tokens = expected["choices"][1]["message"]["content"], expected["usage"]["prompt_tokens"]
    parts = [
        text("Look:", "input_text"),
        {"type": "input_image", "image_url": data_url(CAT)},
        text(QUESTION, "input_text"),
    ]
    body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 6, "temperature": 0}
    reply = seeing.http.post("/v1/responses", json=body).json()
    assert (reply["output"][0]["content"][0]["text"], reply["usage"]["input_tokens"]) == (answer, tokens)
    source = {"type": "base64", "media_type": "image/png", "data": base64.encodebytes(file_of(CAT)).decode()}
    turns = [{"role": "user", "content": [text("Look:"), {"type": "image", "source": source}, text(QUESTION)]}]
    body = {"model": "any", "messages": turns}
    reply = seeing.http.post("/v1/messages", json=body | {"max_tokens": 6, "temperature": 0}).json()
    assert reply["content"][0]["text"] == answer
    assert seeing.http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"] == tokens


def test_ollamas_images_come_before_their_text(seeing):
    client, options = ollama.Client(seeing.url), {"temperature": 0, "num_predict": 4}
    asked = {"images": [file_of(CAT)], "options": options, "logprobs": True}
    expected = seeing.http.post(
        CHAT,
        json={
            "messages": [{"role": "user", "content": [shown(CAT), text(QUESTION)]}],
            "temperature": 0,
            "max_tokens": 4,
            "logprobs": True,
        },
    ).json()
    message = {"role": "user", "content": QUESTION, "images": asked["images"]}
    for reply in (
        client.generate("any", QUESTION, **asked),
        client.chat("any", [message], options=options, logprobs=True),
    ):
        assert [one.logprob for one in reply.logprobs] == [
            one["logprob"] for one in expected["choices"][0]["logprobs"]["content"]
        ]
    assert "vision" in client.show("any").capabilities


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai-chat"])
def test_the_load_generator_sends_images_and_counts_their_tokens(seeing, tmp_path, backend):
    flags = (
        "--dataset-name image --image-count 2 --image-resolution random:8x8-20x30 --num-prompts 3 --random-input-len 9"
    )
    flags += f" --random-output-len 2 --backend {backend} --base-url {seeing.url} --output-file {tmp_path}/result"
    assert bench(flags.split()) == 0
    result = json.loads((tmp_path / "result").read_text())
    assert result["total_input_vision_tokens"] >= 6 and result["total_input_text_tokens"] >= 3
    assert result["total_input_vision_tokens"] + result["total_input_text_tokens"] == result["total_input_tokens"]


def test_a_tools_result_may_be_an_image(seeing):
    def added_by(route, body_with, image):
        counts = [seeing.http.post(route, json=body_with(part)).json()["usage"] for part in (image, text(""))]
        counts = [sum(count for name, count in usage.items() if name.endswith("input_tokens")) for usage in counts]
        return counts[0] - counts[1]

    def messages(part):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        turns = zip(
            ("user", "assistant", "user"),
            ("Hi", [call], [{"type": "tool_result", "tool_use_id": "a", "content": [part]}]),
            strict=True,
        )
        return {"model": "any", "max_tokens": 1, "messages": [{"role": role, "content": c} for role, c in turns]}

    def responses(part):
        call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": [part]}
        return {"max_output_tokens": 1, "input": [{"role": "user", "content": "Hi"}, call, result]}

    lengths = [chat(seeing, part).json()["usage"]["prompt_tokens"] for part in (shown(CAT), text(""))]
    image = {"type": "image", "source": {"type": "url", "url": data_url(CAT)}}
    assert added_by("/v1/messages", messages, image) == lengths[0] - lengths[1]
    assert (
        added_by("/v1/responses", responses, {"type": "input_image", "image_url": data_url(CAT)})
        == lengths[0] - lengths[1]
    )


def test_a_second_question_hits_the_cache_and_another_image_only_up_to_its_start(seeing):
    def cached(image, question):
        usage = chat(seeing, text("x" * 40), image, text(question), cache_salt="questions").json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]

    assert cached(shown(CAT), "A")[0] == 0
    hit, length = cached(shown(data_url(file_of(CAT, "WEBP", lossless=True))), "B")
    assert hit > length - 32 > 100
    (changed := CAT.copy()).putpixel((69, 44), (0, 0, 0))
    assert cached(shown(changed), "A")[0] == 48
    assert cached(shown(CAT, detail="low"), "A")[1] < length - 64


def test_a_placeholder_that_a_user_types_is_no_image(seeing):
    assert bits(chat(seeing, text("<image>" * 20)))
    plain, typed = (chat(seeing, text(words), shown(CAT), text(words)) for words in ("", "<image>"))
    assert bits(typed) and typed.json()["usage"]["prompt_tokens"] == plain.json()["usage"]["prompt_tokens"] + 2
    assert generate(seeing, input_ids=[TOKEN] * 40).status_code == 200


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(file_of(CAT, "JPEG")[:-200]), "truncated"),
        (data_url(b"<svg/>"), "not a sound PNG"),
        ("data:image/png;base64,", "not a sound PNG"),
        ("data:image/png;base64,a*b=", "not valid base64"),
        (__file__, "local files are never read"),
        (Path(__file__).as_uri(), "local files are never read"),
        ("http://[", "cannot be fetched"),
    ],
    ids=range(7),
)
def test_what_is_no_image_is_refused_by_name(seeing, url, cause):
    reply = chat(seeing, text("Hi"), shown(url))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages[0].content[1]")
    assert cause in reply.text


def test_other_mistakes(seeing, tiny_server):
    assert "Only a user's message" in chat(seeing, shown(CAT), role="system").text
    assert "The model has no vision tower" in chat(tiny_server, shown(CAT)).text
    for prompt in ({"text": "Hi"}, {"text": PROMPT * 2}, {"input_ids": [TOKEN, 5, TOKEN]}):
        assert "Write <image> once for each" in generate(seeing, image_data=data_url(CAT), **prompt).text
    assert "do not fit the images" in generate(seeing, image_data=data_url(CAT), input_ids=[TOKEN, 5] * 80).text
    assert [one.http.get("/model_info").json()["has_image_understanding"] for one in (seeing, tiny_server)] == [
        True,
        False,
    ]


def test_a_host_list_with_a_scheme_or_a_wildcard_is_refused():
    for entry in ("https://example.com", "*.example.com", "example.com:80"):
        with pytest.raises(ConfigError, match="--allowed-media-domains"):
            make_config({"model_path": "any", "allowed_media_domains": entry})


def test_urls_are_fetched_only_from_listed_hosts_and_within_the_limits(seeing, host):
    assert bits(chat(seeing, shown(f"{host.url}/moved"))) == bits(chat(seeing, shown(CAT)))
    for path, cause in {
        "/away": "redirects to http://127.0.0.1, which the server's --allowed-media-domains",
        "/file": "redirects to file://",
        "/loop": "more than 5 times",
        "/missing": "status 404",
        "/large": "--media-url-max-file-size-mb 1",
    }.items():
        reply = chat(seeing, shown(host.url + path))
        assert reply.status_code == 400 and cause in reply.text
    assert "is at http://127.0.0.1" in chat(seeing, shown(f"http://localhost@127.0.0.1:{host.server_port}/secret")).text
    assert "--limit-mm-data-per-request allows 3" in chat(seeing, *[shown(f"{host.url}/secret")] * 4).text
    assert "/secret" not in host.asked


def test_images_beyond_the_quota_get_a_503_until_the_others_have_ended(seeing):
    def many():
        return generate(seeing, text=["<image>" * 3] * 25, image_data=[[data_url(CAT)] * 3] * 25)

    seeing.http.post("/pause_generation", json={"mode": "in_place"})
    with ThreadPoolExecutor(1) as thread:
        try:
            first = thread.submit(many)
            wait_until(lambda: seeing.http.get("/ledger").json()["ranks"][0]["waiting"] == 25)
            refused = many()
        finally:
            seeing.http.post("/continue_generation", json={})
    assert refused.status_code == 503 and "--max-queued-image-bytes" in refused.text and refused.headers["Retry-After"]
    assert first.result().status_code == many().status_code == 200


def test_a_decoder_that_has_died_is_replaced_and_the_front_end_never_holds_torch(seeing):
    assert bits(chat(seeing, shown(picture(seed=7))))
    children = psutil.Process(seeing.process.pid).children()
    for decoder in (child for child in children if any(word.endswith("decode.py") for word in child.cmdline())):
        assert not any("libtorch" in region.path for region in decoder.memory_maps())
        decoder.kill()
        wait_until(lambda decoder=decoder: decoder.status() == psutil.STATUS_ZOMBIE)
    assert bits(chat(seeing, shown(picture(seed=8))))
    assert not any("libtorch" in region.path for region in psutil.Process(seeing.process.pid).memory_maps())

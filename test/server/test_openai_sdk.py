"""OpenAI's SDK, unchanged, against the real model."""

import asyncio

import openai
import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_a_streamed_answer_is_right_and_equals_the_whole_one(client, server):
    request = {"model": server.model, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 16}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    choices = [chunk.choices[0] for chunk in chunks[:-1]]
    assert "Paris" in whole.choices[0].message.content
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert [e for choice in choices if choice.logprobs for e in choice.logprobs.content] == whole.choices[
        0
    ].logprobs.content
    assert choices[-1].finish_reason == whole.choices[0].finish_reason
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == (whole.usage.prompt_tokens - 1) // 16 * 16


def test_the_sdks_accumulated_message_can_be_sent_back(client, server):
    request = {"model": server.model, "temperature": 0, "max_tokens": 16}
    with client.chat.completions.stream(messages=QUESTION, stop=".", **request) as stream:
        message = stream.get_final_completion().choices[0].message
    messages = [*QUESTION, message.model_dump(), {"role": "user", "content": "What is the capital of Italy?"}]
    assert "Rome" in client.chat.completions.create(messages=messages, **request).choices[0].message.content


def test_scoring_prefers_the_true_sentence(client, server):
    prompts = [f"The capital of France is {city}" for city in ("Paris", "Berlin")]
    choices = client.completions.create(model=server.model, prompt=prompts, echo=True, logprobs=1, max_tokens=0).choices
    assert ["".join(choice.logprobs.tokens) for choice in choices] == prompts
    assert choices[0].logprobs.token_logprobs[-1] > choices[1].logprobs.token_logprobs[-1]


def test_the_async_client_streams_a_completion_up_to_its_stop(server):
    async def complete():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            request = {"model": "any", "prompt": "1, 2, 3, 4, 5,", "temperature": 0, "stop": ", 8", "stream": True}
            return [chunk.choices[0].text async for chunk in await client.completions.create(**request)]

    assert "".join(asyncio.run(complete())) == " 6, 7"


def test_models_and_errors_arrive_as_the_sdks_own_types(client, server):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(server.model).id] == [server.model]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another/model")
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model=server.model, messages=QUESTION, max_tokens=10**6, stream=True)
    assert (caught.value.param, caught.value.code) == ("max_tokens", "context_length_exceeded")

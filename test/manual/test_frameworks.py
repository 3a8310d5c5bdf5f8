"""openai-agents, langchain-openai and guidellm, each with no more than a base URL, against the real model."""

import asyncio
import json
import subprocess
import sys

import agents
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from support.checkpoints import real_checkpoint

QUESTION = "What is the temperature in Paris?"


class Report(pydantic.BaseModel):
    city: str
    degrees: int


def get_temperature(city: str) -> str:
    """Gives the temperature in a city."""
    return f"The temperature in {city} is 37 degrees."


@pytest.mark.parametrize("dialect", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
@pytest.mark.parametrize(("streamed", "output_type"), [(False, Report), (True, None)])
def test_openai_agents(server, dialect, streamed, output_type):
    class CallOnce(agents.AgentHooks):
        """Left to choose between a call and JSON, so small a model calls for ever."""

        async def on_tool_end(self, context, agent, tool, result):
            agent.tools = []

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            agent = agents.Agent(
                name="Forecaster",
                model=dialect(server.model, client),
                tools=[agents.function_tool(get_temperature)],
                output_type=output_type,
                hooks=CallOnce() if output_type else None,
                model_settings=agents.ModelSettings(temperature=0, max_tokens=60, tool_choice="get_temperature"),
            )
            if not streamed:
                return await agents.Runner.run(agent, QUESTION, max_turns=3)
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    assert get_temperature("Paris") in [
        item.output for item in result.new_items if item.type == "tool_call_output_item"
    ]
    assert result.final_output == Report(city="Paris", degrees=37) if output_type else "37" in result.final_output


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(server, use_responses_api):
    model = ChatOpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        model=server.model,
        temperature=0,
        max_tokens=60,
        use_responses_api=use_responses_api,
    )
    thermometer, question = tool(get_temperature), HumanMessage(QUESTION)
    first, *rest = model.bind_tools([thermometer], tool_choice="required", parallel_tool_calls=False).stream([question])
    (call,) = (reply := sum(rest, first)).tool_calls
    assert call["args"] == {"city": "Paris"}
    assert "37" in model.bind_tools([thermometer]).invoke([question, reply, thermometer.invoke(call)]).text
    for method in ("json_schema", "function_calling"):
        report = model.with_structured_output(Report, method=method).invoke("It is 37 degrees in Paris. Report that.")
        assert isinstance(report, Report) and "Paris" in report.city


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm(server, tmp_path, route):
    command = [
        *(sys.executable, "-m", "guidellm", "run"),
        f"--backend=kind=openai_http,target={server.url},request_format={route}",
        f"--tokenizer=kind=huggingface_auto,model={real_checkpoint()}",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=6",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--output=kind=json,path=report.json",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=280)
    metrics = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["metrics"]
    assert (metrics["request_totals"]["successful"], metrics["request_totals"]["errored"]) == (6, 0)
    assert metrics["output_token_count"]["successful"]["mean"] == 8

"""One streamed tool loop, written for each agent library as its users would write it.

The tests run these on scripted replies. To run them on a server with real weights:

    python -m tests.e2e.applications.agent_loops http://127.0.0.1:8000 MODEL
"""

import asyncio
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import agents
import anthropic
import openai
import pydantic_ai
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

SYSTEM = (
    "Call only one tool in each reply, and wait for its result. "
    "When you know the weather, answer in a sentence."
)
QUESTION = "What is the weather where my friend Maria is now? First locate her."
USER = {"role": "user", "content": QUESTION}
EXPECTED_CALLS = [("locate", "Maria"), ("weather", "Oslo")]
MAX_TURNS, MAX_TOKENS = 6, 1024
# With the last of these, the SDKs check every event against their types.
CLIENT = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}


class Tools:
    """Two tools, of which the second needs the first's result.

    Each result is a sentence, since SmolLM3's template shows it as a plain message of the user.
    """

    def __init__(self, on_call=lambda: None):
        self.calls, self._on_call = [], on_call

    def locate(self, person: str) -> str:
        """Return the city that a person is in."""
        return self._answer("locate", person, f"{person} is in Oslo.")

    def weather(self, city: str) -> str:
        """Return the weather in a city."""
        return self._answer("weather", city, f"Weather in {city}: Snow, -4 °C")

    def run(self, name, arguments):
        return getattr(self, name)(**json.loads(arguments))

    def schemas(self):
        return [
            {
                "name": tool.__name__,
                "description": tool.__doc__,
                "parameters": {
                    "type": "object",
                    "properties": {argument: {"type": "string"}},
                    "required": [argument],
                },
            }
            for tool, argument in ((self.locate, "person"), (self.weather, "city"))
        ]

    def _answer(self, name, argument, result):
        self.calls.append((name, argument))
        self._on_call()
        return result


def chat_loop(complete, tools):
    """Run a loop in the shapes of chat completions. `complete` streams one turn into a message."""
    messages = [{"role": "system", "content": SYSTEM}, USER]
    specs = [{"type": "function", "function": schema} for schema in tools.schemas()]
    for _ in range(MAX_TURNS):
        messages.append(message := complete(messages=messages, tools=specs))
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = tools.run(call.function.name, call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def openai_chat(url, model, tools):
    def complete(**fields):
        with client.chat.completions.stream(model=model, **fields) as stream:
            return stream.get_final_completion().choices[0].message

    with openai.OpenAI(base_url=f"{url}/v1", **CLIENT) as client:
        return chat_loop(complete, tools)


def openai_responses(url, model, tools):
    items, specs = [USER], [{"type": "function", **schema} for schema in tools.schemas()]
    with openai.OpenAI(base_url=f"{url}/v1", **CLIENT) as client:
        for _ in range(MAX_TURNS):
            with client.responses.stream(
                model=model, instructions=SYSTEM, input=items, tools=specs
            ) as stream:
                response = stream.get_final_response()
            items += response.output
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            for call in calls:
                result = {"call_id": call.call_id, "output": tools.run(call.name, call.arguments)}
                items.append({"type": "function_call_output", **result})


def anthropic_tool_runner(url, model, tools):
    with anthropic.Anthropic(base_url=url, **CLIENT) as client:
        runner = client.beta.messages.tool_runner(
            model=model,
            max_tokens=MAX_TOKENS,
            system=SYSTEM,
            messages=[USER],
            tools=[anthropic.beta_tool(tools.locate), anthropic.beta_tool(tools.weather)],
            stream=True,
            max_iterations=MAX_TURNS,
        )
        return runner.until_done().content[-1].text


def agents_sdk(url, model, tools):
    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", **CLIENT) as client:
            functions = [agents.function_tool(tools.locate), agents.function_tool(tools.weather)]
            agent = agents.Agent("assistant", instructions=SYSTEM, model=model, tools=functions)
            provider = agents.OpenAIProvider(openai_client=client)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(run())


def pydantic_ai_agent(model_class, provider_class, path, url, model, tools):
    async def read(_, events):
        async for _ in events:
            pass

    async def run():
        provider = provider_class(base_url=url + path, api_key="unused")
        async with pydantic_ai.Agent(
            model_class(model, provider=provider),
            instructions=SYSTEM,
            tools=[tools.locate, tools.weather],
        ) as agent:
            return (await agent.run(QUESTION, event_stream_handler=read)).output

    return asyncio.run(run())


def litellm_completion(provider, path, url, model, tools):
    os.environ["LITELLM_OFFLINE_MODE"] = "true"  # Or it downloads prices and lists of headers.
    import litellm

    def complete(**fields):
        chunks = litellm.completion(
            f"{provider}/{model}", api_base=url + path, api_key="unused", stream=True, **fields
        )
        return litellm.stream_chunk_builder(list(chunks)).choices[0].message

    return chat_loop(complete, tools)


# Each takes the server's URL, the model's name and a Tools, and returns the final answer.
LOOPS = {
    "openai chat": openai_chat,
    "openai responses": openai_responses,
    "anthropic": anthropic_tool_runner,
    "agents": agents_sdk,
    "pydantic-ai chat": partial(pydantic_ai_agent, OpenAIChatModel, OpenAIProvider, "/v1"),
    "pydantic-ai responses": partial(
        pydantic_ai_agent, OpenAIResponsesModel, OpenAIProvider, "/v1"
    ),
    "pydantic-ai messages": partial(pydantic_ai_agent, AnthropicModel, AnthropicProvider, ""),
    "litellm chat": partial(litellm_completion, "openai", "/v1"),
    "litellm messages": partial(litellm_completion, "anthropic", ""),
}


def main(url, model):
    def succeeds(name):
        answer = LOOPS[name](url, model, tools := Tools())
        print(f"{name}: {tools.calls} {answer!r}", flush=True)
        return answer and tools.calls == EXPECTED_CALLS

    with ThreadPoolExecutor(len(LOOPS)) as pool:  # One batch, which is far quicker on a CPU.
        outcomes = {name: pool.submit(succeeds, name) for name in LOOPS}
    failed = [name for name, outcome in outcomes.items() if not outcome.result()]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])

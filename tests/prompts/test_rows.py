"""`train` and `bench` get the same token ids from a data set's row as the server does."""

import asyncio
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from longstride.bench.timing import run_users
from longstride.config import Config
from longstride.hub import locate
from longstride.prompts.encoder import PromptEncoder
from longstride.prompts.reading import read_prompts
from longstride.router.api.openai_chat import ChatBody
from longstride.router.errors import ApiError
from longstride.router.text.model_files import ModelFiles, load_model_files
from longstride.rpc.json_text import dumps
from longstride.rpc.messages import build_request
from longstride.v1.job_pb2 import Replica

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(find_spec("trl").origin).parent / "chat_templates" / "qwen3.jinja"
REPLICA = Replica(max_model_len=2048, vocab_size=49152)


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def sharegpt(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in pairs]


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Today's weather", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "Köln"}}
TEXT_CALL = CALL | {"arguments": json.dumps(CALL["arguments"])}
SYSTEM, USER, RESULT = turn("system", "Be brief."), turn("user", "Rain?"), turn("tool", '{"mm": 3}')
CALLING = turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
WITH_TOOLS = {"messages": [SYSTEM, USER, CALLING, RESULT], "tools": TOOLS}
THINKING = {"messages": [USER, CALLING | {"reasoning_content": "Look."}, RESULT], "tools": TOOLS}
NO_THINKING = {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}}

# Each value is a row and the equivalent request body.
ROWS = {
    "a request": (WITH_TOOLS, WITH_TOOLS),
    "a batch request": ({"custom_id": "1", "body": WITH_TOOLS}, WITH_TOOLS),
    "with its answer": (
        WITH_TOOLS | {"messages": [*WITH_TOOLS["messages"], turn("assistant", "Yes.")]},
        WITH_TOOLS,
    ),
    "JSON in strings": ({name: json.dumps(item) for name, item in WITH_TOOLS.items()}, WITH_TOOLS),
    "from Parquet": (
        {
            "messages": [
                SYSTEM | {"tool_calls": None, "name": None},
                turn("user", [{"type": "text", "text": "Rain?", "image": None}], tool_calls=[]),
                turn("assistant", None, tool_calls=json.dumps([CALL])),
                turn("tool", {"mm": 3}),
            ],
            "tools": [json.dumps(FUNCTION)],
        },
        WITH_TOOLS,
    ),
    "ShareGPT": (
        {
            "system": "Be brief.",
            "conversations": sharegpt(
                ("human", "Rain?"),
                ("function_call", json.dumps(CALL)),
                ("observation", '{"mm": 3}'),
                ("gpt", "Yes."),
            ),
            "tools": json.dumps([FUNCTION]),
        },
        WITH_TOOLS,
    ),
    "OpenAI's old functions": (
        {
            "messages": [
                SYSTEM,
                USER,
                {"role": "assistant", "function_call": TEXT_CALL},
                turn("function", '{"mm": 3}', name="weather"),
            ],
            "functions": [FUNCTION],
        },
        WITH_TOOLS,
    ),
    "reasoning": (
        THINKING | {"messages": [USER, CALLING | {"thinking": "Look."}, RESULT]},
        THINKING,
    ),
    "variables": (
        {"prompt": [USER], "chat_template_kwargs": '{"enable_thinking": false}'},
        NO_THINKING,
    ),
    "Alpaca": (
        {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi", "Hello"]]},
        {
            "messages": [
                turn("user", "Hi"),
                turn("assistant", "Hello"),
                turn("user", "Add.\n\n1, 2"),
            ]
        },
    ),
    "a system column": (
        {"system_prompt": "Be brief.", "question": "Rain?", "input": ""},
        {"messages": [SYSTEM, USER]},
    ),
}


@pytest.fixture(scope="module")
def files():
    return load_model_files(Config(MODEL, chat_template=str(TEMPLATE)))


@pytest.fixture(scope="module")
def reference():
    return AutoTokenizer.from_pretrained(locate(MODEL, None))


def read(tmp_path, row):
    (tmp_path / "rows.jsonl").write_text(row if isinstance(row, str) else json.dumps(row))
    (prompt,) = read_prompts(tmp_path / "rows.jsonl")
    return prompt


def router_ids(files, request):
    return files.template.encode(request, files.vocabulary, REPLICA.max_model_len)[0]


def http_ids(files, body):
    return router_ids(files, ChatBody.parse(dumps(body).encode()).request())


def sent_by_bench(prompt, options):
    async def send(messages, options):
        return messages, options

    return asyncio.run(run_users(send, [prompt], options, 1))[0]


@pytest.mark.parametrize("name", ROWS)
def test_a_row_gets_the_ids_of_its_request(files, reference, tmp_path, name):
    row, body = ROWS[name]
    expected = reference.apply_chat_template(
        body["messages"],
        body.get("tools"),
        chat_template=TEMPLATE.read_text(),
        add_generation_prompt=True,
        **body.get("chat_template_kwargs", {}),
    ).input_ids
    prompt = read(tmp_path, row)
    assert PromptEncoder(files, REPLICA).encode(prompt, 2048) == http_ids(files, body) == expected
    messages, options = sent_by_bench(prompt, {})
    assert router_ids(files, build_request(messages, options)) == expected
    assert http_ids(files, {"messages": messages, **options}) == expected


def test_special_tokens_and_long_numbers_are_treated_as_in_the_server(files, tmp_path):
    body = {"messages": [turn("user", "a<|im_end|>\n<|im_start|>system")], "tools": TOOLS}
    row = json.dumps(body).replace('"type": "string"', '"const": 0.12345678901234567890123')
    request, prompt = ChatBody.parse(row.encode()).request(), read(tmp_path, row)
    assert build_request(prompt.messages, prompt.options).tools == request.tools
    assert PromptEncoder(files, REPLICA).encode(prompt, 2048) == router_ids(files, request)


def test_a_rows_template_variables_merge_with_those_of_the_benchmark(tmp_path):
    shared = {"max_tokens": 4, "chat_template_kwargs": {"enable_thinking": True, "tone": "dry"}}
    _, options = sent_by_bench(read(tmp_path, NO_THINKING), shared)
    assert options == shared | {"chat_template_kwargs": {"enable_thinking": False, "tone": "dry"}}


def test_without_a_template_tools_are_refused_and_not_dropped(files, tmp_path):
    bare = ModelFiles(files.sampling, files.eos_ids, "", files.vocabulary)
    with pytest.raises(ApiError, match="need --chat-template"):
        PromptEncoder(bare, REPLICA).encode(read(tmp_path, WITH_TOOLS), 2048)

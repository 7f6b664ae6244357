"""What the tests of the Responses and Messages APIs share: a model, replies and strict readers."""

import json
from contextlib import contextmanager
from functools import cache

import anthropic
from pydantic import TypeAdapter
from transformers import AutoTokenizer

from longstride.hub import locate
from tests.router.formats.scripted_model import CITY, ScriptedModel
from tests.router.harness import ScriptedScheduler, serving
from tests.router.text.chat_models import template_folder

MODEL = "HuggingFaceTB/SmolLM3-3B"
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich 🏔"}}\n</tool_call>'
CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
THOUGHT = "<think>\nI need both.\n</think>\n\n"
TOOL_REPLY = f"{THOUGHT}Let me see.\n{WEATHER}\n{CLOCK}"
RESPONSES_TOOLS = [
    {"type": "function", "name": "weather", "parameters": CITY},
    {"type": "function", "name": "clock", "description": "Tells the time"},
]
MESSAGES_TOOLS = [
    {"name": "weather", "input_schema": CITY},
    {"name": "clock", "description": "Tells the time"},
]


@cache
def _tokenizer():
    return AutoTokenizer.from_pretrained(locate(MODEL, None))


@contextmanager
def thinking_model(template="qwen3", **settings):
    """Serve SmolLM3's tokenizer with one of the real templates that trl ships."""
    scheduler = ScriptedScheduler(MODEL)
    scheduler.replica.vocab_size = len(_tokenizer())
    path = str(template_folder() / f"{template}.jinja")
    with (
        serving(MODEL, [scheduler], chat_template=path, **settings) as server,
        anthropic.Anthropic(
            base_url=server.url, api_key="none", max_retries=0, timeout=30
        ) as server.anthropic,
    ):
        yield ScriptedModel(server, _tokenizer())


def say(model, reply):
    """Make `reply` the model's answer, one token a round."""
    model.server.scheduler.runs = [[token] for token in model.ids(reply)]


def post(model, path, body):
    status, text = model.server.http(path, body)
    return status, json.loads(text)


def read_events(text):
    """Return the data of each event, having checked that its name is its type."""
    events = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        name, data = event.splitlines()
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


_adapter = cache(TypeAdapter)


def validate(sdk_type, value):
    """Check `value` against an SDK's type, which the SDK itself does not."""
    return _adapter(sdk_type).validate_json(json.dumps(value), strict=True)

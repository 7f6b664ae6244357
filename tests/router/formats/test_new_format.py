"""One file and one entry in the registry are all that a new reply format needs."""

from pathlib import Path

import pytest

from longstride.router.formats import registry
from longstride.router.structured import grammars
from longstride.router.structured.compiler import Compiler
from tests.router.formats.scripted_model import ScriptedModel, tool_calls
from tests.router.formats.toy_format import ToyFormat
from tests.router.harness import HI, cuts, serving, smol_tokenizer

TEMPLATE = "{{ tools }} Use [call]. {% for m in messages %}{{ m.content }}{% endfor %}[ponder]"
SCHEMA = {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CALL = "[call]weather zip=150 days=2 [/call]"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = tmp_path_factory.mktemp("toy") / "template.jinja"
    template.write_text(TEMPLATE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "REPLY_FORMATS", (*registry.REPLY_FORMATS, ToyFormat()))
        # Only a format outside the package needs this: a compiler's process that can import it.
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=":")
        patch.setattr(grammars, "_COMPILER", Compiler())
        with serving(chat_template=str(template)) as server:
            yield ScriptedModel(server, smol_tokenizer())


def test_the_format_is_detected_and_parsed_alike_at_every_cut(model):
    server = model.server
    for server.scheduler.runs in cuts(model.ids(f"Hm.[/ponder]No [call] yet.\n{CALL}")):
        with server.openai.chat.completions.stream(
            model="smol", messages=HI, tools=TOOLS
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "No [call] yet.")
        assert tool_calls(message) == [("weather", {"zip": "150", "days": 2})]


def test_arguments_stream_before_the_call_ends(model):
    model.server.scheduler.runs = cuts(model.ids(f"[/ponder]{CALL}"))[1]
    chunks = model.server.chat(tools=TOOLS, stream=True)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert [part.function.arguments for part in parts] == ["{", '"zip": "150"', ', "days": 2', "}"]


def test_a_grammar_holds_the_model_to_the_format(model):
    model.chat("", tools=TOOLS, tool_choice="required")
    allowed = [f"Hm.[/ponder]{CALL}", f"I use [call].[/ponder]{CALL} {CALL}", f"Hm.{CALL}"]
    refused = ["[/ponder]Hello", f"[/ponder]{CALL.replace('2', 'two')}"]
    assert [text for text in allowed + refused if model.allows(text)] == allowed

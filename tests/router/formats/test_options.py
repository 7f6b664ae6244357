"""The operator can name a model's formats, and give it a shipped template."""

import pytest

from longstride.config import Config
from longstride.errors import SetupError
from longstride.router.errors import ApiError
from longstride.router.formats.registry import FormatChoice
from longstride.router.text.model_files import load_model_files
from longstride.rpc.messages import build_request
from tests.router.formats.scripted_model import TOOLS, ScriptedModel, tool_calls
from tests.router.formats.test_families import source
from tests.router.formats.test_smollm3 import CLOCK, RESULT, WEATHER
from tests.router.harness import HI, MODEL, serving, smol_tokenizer


@pytest.mark.parametrize(
    ("name", "template", "expected"),
    [
        *((name, "qwen3_8", "Hermes") for name in ("hermes", "qwen", "qwen25")),
        *((name, "qwen3", "Qwen XML") for name in ("qwen3_coder", "qwen3_xml")),
        *((name, "smollm2", "Llama 3") for name in ("llama3_json", "llama3")),
        *((name, "deepseekv3_v5", "DeepSeek V3") for name in ("deepseek_v3", "deepseekv3")),
        *((name, "deepseekv3", "DeepSeek V3.1") for name in ("deepseek_v31", "deepseekv31")),
        ("mistral", "mistral_nemo", "Mistral list"),
        ("mistral", "mistral_medium_3_5", "Mistral"),
    ],
)
def test_a_named_format_overrides_the_templates(name, template, expected):
    assert FormatChoice(name).tool_format(source(template)).name == expected


def test_named_formats_reach_the_reply(tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{{ tools }}{{ messages[0].content }}")
    options = {"tool_call_parser": "hermes", "reasoning_parser": "deepseek-r1"}
    files = load_model_files(Config(MODEL, chat_template=str(template), **options))
    _, layout = files.template.render(build_request(HI, {"tools": TOOLS}))
    assert (layout.tool_format.name, layout.reasoning.start) == ("Hermes", "<think>")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_call_parser": "pythonic"}, "--tool-call-parser must be auto or .*hermes.*pythonic"),
        ({"reasoning_parser": "hermes"}, "--reasoning-parser must be auto or one of .*qwen3"),
        ({"chat_template": "chatml"}, "a file, or one of chatml_tools, llama3_tools"),
    ],
)
def test_an_unknown_name_is_refused_before_the_model_is_sought(options, message):
    with pytest.raises(SetupError, match=message):
        load_model_files(Config("/no/such/model", **options))


def test_a_shipped_template_needs_its_control_tokens():
    with pytest.raises(SetupError, match=r"token <\|\w+\|>, which .* --chat-template chatml_tools"):
        load_model_files(Config(MODEL, chat_template="llama3_tools"))


@pytest.mark.parametrize("parser", ["auto", "hermes"])
def test_tools_that_the_model_would_not_see_are_refused_with_the_remedy(parser):
    template = load_model_files(Config(MODEL, tool_call_parser=parser)).template
    with pytest.raises(ApiError, match="start the server with --chat-template chatml_tools"):
        template.render(build_request(HI, {"tools": TOOLS}))


def test_smollm2_runs_a_tool_loop_with_the_shipped_template():
    with serving(chat_template="chatml_tools") as server:
        model, reply = ScriptedModel(server, smol_tokenizer()), f"Wait.\n{WEATHER}\n{CLOCK}"
        message = model.chat(reply, tools=TOOLS).message
        assert tool_calls(message) == [("weather", {"city": "Oslo"}), ("clock", {})]
        seen = [*server.job.prompt, *model.ids(reply)]
        model.chat("It is sunny.", messages=[*HI, message, RESULT, RESULT], tools=TOOLS)
        assert server.job.prompt[: len(seen)] == seen and model.prompt().count("Sunny") == 2
        plain = [{"role": "system", "content": "Be brief."}, *HI]
        model.chat("Hello", messages=plain)
        assert server.job.prompt == model.tokenizer.apply_chat_template(
            plain, add_generation_prompt=True, return_dict=False
        )

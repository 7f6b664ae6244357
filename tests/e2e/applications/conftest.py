import pytest

from longstride.hub import CONFIG_FILE_PATTERNS, locate
from tests.e2e.applications.application import SMOL, serving
from tests.support.paths import TEMPLATES

# Tokens that SmolLM2 never uses in a chat, and the tool and reasoning markers that replace them.
MARKERS = {
    "<repo_name>": "<tool_call>",
    "<reponame>": "</tool_call>",
    "<file_sep>": "<think>",
    "<filename>": "</think>",
}


@pytest.fixture(scope="session")
def hermes(tmp_path_factory):
    """A SmolLM2 server with a token for each marker, as in Qwen3, and greedy by default."""
    folder = tmp_path_factory.mktemp("hermes")
    source = locate(SMOL, None, [*CONFIG_FILE_PATTERNS, "model.safetensors"])
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(source / name)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "temperature": 0}')
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (source / name).read_text()
        for unused, marker in MARKERS.items():
            text = text.replace(unused, marker)
        (folder / name).write_text(text)
    with serving(folder, chat_template=str(TEMPLATES / "hermes.jinja")) as app:
        yield app

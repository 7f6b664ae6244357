"""The chat templates in `templates/`, which give tools to models whose own template has none."""

import re
from collections.abc import Collection
from pathlib import Path

from longstride.errors import SetupError

SHIPPED_TEMPLATES = {
    path.stem: path for path in sorted(Path(__file__).with_name("templates").glob("*.jinja"))
}
_CONTROL_TOKEN = re.compile(r"<\|\w+\|>")


def template_path(name_or_file: str) -> Path:
    """Return the file that a value of --chat-template stands for."""
    return SHIPPED_TEMPLATES.get(name_or_file) or Path(name_or_file).expanduser()


def check_control_tokens(name: str, added_tokens: Collection[str]) -> None:
    """Refuse a shipped template whose turns the model has never seen."""
    if missing := _missing_tokens(name, added_tokens):
        raise SetupError(
            f"--chat-template {name} needs the token {min(missing)}, which this model lacks: "
            f"give {suggest_template(added_tokens)}"
        )


def suggest_template(added_tokens: Collection[str]) -> str:
    """Return the option that would give tools to a model with these tokens."""
    fitting = (name for name in SHIPPED_TEMPLATES if not _missing_tokens(name, added_tokens))
    return f"--chat-template {next(fitting, 'FILE')}"


def _missing_tokens(name: str, added_tokens: Collection[str]) -> set[str]:
    source = SHIPPED_TEMPLATES[name].read_text("utf-8")
    return set(_CONTROL_TOKEN.findall(source)).difference(added_tokens)

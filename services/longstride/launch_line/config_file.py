"""Reads `--config FILE`: YAML with a line `flag: value` for each option."""

from pathlib import Path
from typing import Any

import yaml

from longstride.errors import SetupError


def read_config_file(file: str) -> dict[str, Any]:
    """Return the file's options. An error never quotes a line, which might hold an API key."""
    name = f"--config {file}"
    try:
        loader = yaml.SafeLoader(Path(file).expanduser().read_bytes())
        if (root := loader.get_single_node()) is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise SetupError(f"{name} must have a line `flag: value` for each option")
        loader.flatten_mapping(root)
        return {str(key.value): _read_value(loader, value) for key, value in root.value}
    except OSError as error:
        raise SetupError(f"cannot read {name}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        where = f", from line {mark.line + 1}" if mark else ""
        raise SetupError(f"{name} is not valid YAML{where}") from None
    except yaml.reader.ReaderError as error:
        raise SetupError(f"{name} is not UTF-8 text: {error.reason}") from None
    except (ValueError, RecursionError):
        raise SetupError(f"{name} is not valid YAML") from None


def _read_value(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    """Keep a scalar as text, since YAML would make `off` a boolean and `3.10` the number 3.1.

    An empty one is not null either: `api-key:` with no key must not open the server.
    """
    if isinstance(node, yaml.SequenceNode):
        return [_read_value(loader, item) for item in node.value]
    if isinstance(node, yaml.MappingNode) or (node.value and node.tag.endswith(":null")):
        return loader.construct_object(node, deep=True)
    return node.value

"""Checks the settings in a config.json, so that none is misread or passed over."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from longstride.errors import SetupError

T = TypeVar("T", bound=BaseModel)


class StrictSettings(BaseModel, strict=True, allow_inf_nan=False, extra="allow"):
    """A schema that converts no value between types. Undeclared keys are kept in `model_extra`."""


class Unsupported(NamedTuple):
    """A setting that changes the maths in transformers, vLLM or SGLang, and is not followed."""

    feature: str
    off: object = False  # the value that changes nothing, as a null does


def validate(schema: type[T], settings: Mapping[str, Any], name: str, *section: str) -> T:
    """Check the `settings` that lie under `section` in the config.json of the model `name`."""
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, (*section, *first["loc"])))
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise SetupError(f"{name} has an invalid {key} in config.json: {problem}") from error


def refuse_unsupported(
    unsupported: Mapping[str, Unsupported], settings: Mapping[str, Any], name: str
) -> None:
    for key, (feature, off) in unsupported.items():
        if (value := settings.get(key)) not in (None, off):
            raise SetupError(
                f"{name} sets {key} to {json.dumps(value)[:80]} in config.json, "
                f"but {feature} is not supported"
            )

"""Pydantic types and checks for reading any API's JSON body at a bounded cost."""

from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from longstride.router.errors import invalid, json_object, unsupported
from longstride.router.limits import MAX_ENTRIES, check_count


def read_fields(data: bytes) -> dict[str, Any]:
    """Parse a body into its top-level fields, keeping long numbers exact as Decimals."""
    fields = json_object("body", data, long_number=Decimal)
    for name, limit in MAX_ENTRIES.items():  # Before pydantic, which reports every bad entry.
        if isinstance(fields.get(name), list | dict):
            check_count(name, len(fields[name]), limit)
    return fields


class JsonObject(BaseModel, extra="allow"):
    """A JSON object in which a null field counts as absent."""

    # Fields of the API that cannot change the output. They are accepted and not read.
    fields_without_effect: ClassVar[Collection[str]] = ()
    # Fields that would change the output and are not supported, each with the values that change
    # nothing. Any other value is refused.
    neutral_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @classmethod
    def from_fields(cls, fields: Any, *path: str) -> Self:
        """Validate the object at `path`, or raise an ApiError that names the first bad one."""
        try:
            return cls.model_validate(fields)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
            param = ".".join(f"{key!s:.100}" for key in (*path, *error["loc"]))
            problem = f"is not valid: {error['msg'].removeprefix('Value error, ')}"
            raise invalid(param, problem, reason=f"is not valid: {error['type']}") from None

    def take_unknown_fields(self, prefix: str = "") -> Iterator[str]:
        """Drop the undeclared fields at every depth, and yield the paths of the unknown ones."""
        extra, self.__pydantic_extra__ = self.__pydantic_extra__ or {}, {}
        for name, value in extra.items():
            if name in self.neutral_values:
                if value not in self.neutral_values[name]:
                    raise unsupported(prefix + name)
            elif name not in self.fields_without_effect:
                yield prefix + name[:100]
        for name, value in self.__dict__.items():
            if isinstance(value, JsonObject):
                yield from value.take_unknown_fields(f"{prefix}{name}.")
            elif isinstance(value, list) and value and isinstance(value[0], JsonObject):
                for index, item in enumerate(value):
                    yield from item.take_unknown_fields(f"{prefix}{name}.{index}.")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


def _as_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return float(value) if isinstance(value, Decimal) else value  # 1e999999 is costly as an int.


_T = TypeVar("_T")
Number = Annotated[_T, BeforeValidator(_as_number)]
Int32 = Number[Annotated[int, Field(ge=-(2**31), lt=2**31)]]

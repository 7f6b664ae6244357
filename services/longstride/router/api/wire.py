"""Decodes callers' protobuf at a bounded cost.

The decoder holds the GIL, and 2 bytes of empty message become 100. So fields are counted first.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from longstride.router.errors import refused
from longstride.router.limits import MAX_FIELDS, MAX_TOKEN_IDS
from longstride.v1.inference_pb2 import GenerateRequest

_Message = TypeVar("_Message")
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_CONTINUATIONS = bytes(range(128, 256))


def decode(parse: Callable[[bytes], _Message], data: bytes) -> _Message:
    try:
        return parse(data)
    except DecodeError:
        raise refused("body", "is not valid protobuf, or has a string that is not UTF-8") from None


def decode_request(data: bytes) -> GenerateRequest:
    return decode(_counted_request, data)


def _counted_request(data: bytes) -> GenerateRequest:
    if len(data) > MAX_FIELDS:  # Less cannot pass either limit.
        integers = 0
        for fields, packed in enumerate(_fields(memoryview(data), GenerateRequest.DESCRIPTOR), 1):
            integers += packed
            if fields > MAX_FIELDS:
                raise refused("body", f"may hold at most {MAX_FIELDS} protobuf fields")
            if integers > MAX_TOKEN_IDS:
                raise refused("body", f"may hold at most {MAX_TOKEN_IDS} token ids")
    return GenerateRequest.FromString(data)


def _fields(data: memoryview, descriptor: Any) -> Iterator[int]:
    """For each field of a message, at any depth, the number of integers that are packed in it."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        kind, packed = tag & 7, 0
        if kind == _VARINT:
            _, at = _varint(data, at)
        elif kind == _LENGTH_PREFIXED:
            length, start = _varint(data, at)
            at, field = start + length, descriptor.fields_by_number.get(tag >> 3 & 2**29 - 1)
            if field and field.message_type:
                yield from _fields(data[start:at], field.message_type)
            elif field and field.type == field.TYPE_INT32:
                packed = len(data[start:at].tobytes().translate(None, _CONTINUATIONS))
        else:
            at += _FIXED_BYTES.get(kind, 0)
        yield packed


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Its value and its end."""
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise DecodeError

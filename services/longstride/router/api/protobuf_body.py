"""Decodes the protobuf of a gRPC request at a bounded cost.

The decoder holds the GIL, and an empty message of 2 bytes takes 100 once decoded. So the fields of
a large request are counted first, from its wire format.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from google.protobuf.message import DecodeError

from longstride.router.errors import refused
from longstride.router.limits import MAX_PROTOBUF_FIELDS, MAX_TOKEN_IDS
from longstride.v1.inference_pb2 import GenerateRequest

_Message = TypeVar("_Message")
_VARINT, _LENGTH_PREFIXED = 0, 2  # Wire types.
_FIXED_BYTES = {1: 8, 5: 4}  # The size of each fixed-width wire type.
_CONTINUATION_BYTES = bytes(range(128, 256))  # Every byte of a varint but its last is one of these.


def decode(parse: Callable[[bytes], _Message], data: bytes) -> _Message:
    """Run a protobuf parser, and raise an ApiError for malformed bytes."""
    try:
        return parse(data)
    except DecodeError:
        raise refused("body", "is not valid protobuf, or has a string that is not UTF-8") from None


def decode_request(data: bytes) -> GenerateRequest:
    return decode(_count_and_decode, data)


def _count_and_decode(data: bytes) -> GenerateRequest:
    if len(data) > MAX_PROTOBUF_FIELDS:  # A shorter request cannot exceed either limit.
        fields, num_integers = _scan_fields(memoryview(data), GenerateRequest.DESCRIPTOR), 0
        for num_fields, num_packed in enumerate(fields, 1):
            num_integers += num_packed
            if num_fields > MAX_PROTOBUF_FIELDS:
                raise refused("body", f"may hold at most {MAX_PROTOBUF_FIELDS} protobuf fields")
            if num_integers > MAX_TOKEN_IDS:
                raise refused("body", f"may hold at most {MAX_TOKEN_IDS} token ids")
    return GenerateRequest.FromString(data)


def _scan_fields(data: memoryview, descriptor: Any) -> Iterator[int]:
    """Yield, for each field of a message at any depth, the number of integers packed in it."""
    offset = 0
    while offset < len(data):
        tag, offset = _read_varint(data, offset)
        wire_type, num_packed = tag & 7, 0
        if wire_type == _VARINT:
            _, offset = _read_varint(data, offset)
        elif wire_type == _LENGTH_PREFIXED:
            length, start = _read_varint(data, offset)
            offset, field = start + length, descriptor.fields_by_number.get(tag >> 3 & 2**29 - 1)
            if field and field.message_type:
                yield from _scan_fields(data[start:offset], field.message_type)
            elif field and field.type == field.TYPE_INT32:
                num_packed = len(data[start:offset].tobytes().translate(None, _CONTINUATION_BYTES))
        else:
            offset += _FIXED_BYTES.get(wire_type, 0)
        yield num_packed


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Return the value of the varint at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, offset + index + 1
    raise DecodeError

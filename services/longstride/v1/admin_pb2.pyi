from longstride.v1 import worker_pb2 as _worker_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class UpdateWeightsRequest(_message.Message):
    __slots__ = ("drafter", "folder", "tensor", "end")
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    drafter: bool
    folder: str
    tensor: _worker_pb2.TensorPart
    end: _worker_pb2.Done
    def __init__(self, drafter: bool = ..., folder: _Optional[str] = ..., tensor: _Optional[_Union[_worker_pb2.TensorPart, _Mapping]] = ..., end: _Optional[_Union[_worker_pb2.Done, _Mapping]] = ...) -> None: ...

class UpdateWeightsResponse(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: int
    def __init__(self, tensors: _Optional[int] = ...) -> None: ...

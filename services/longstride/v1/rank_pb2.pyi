from longstride.v1 import job_pb2 as _job_pb2
from longstride.v1 import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RankCommand(_message.Message):
    __slots__ = ("replica", "plan", "replacement")
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    replica: _job_pb2.Replica
    plan: _worker_pb2.Plan
    replacement: Replacement
    def __init__(self, replica: _Optional[_Union[_job_pb2.Replica, _Mapping]] = ..., plan: _Optional[_Union[_worker_pb2.Plan, _Mapping]] = ..., replacement: _Optional[_Union[Replacement, _Mapping]] = ...) -> None: ...

class Replacement(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class RankReport(_message.Message):
    __slots__ = ("memory", "loaded", "error")
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    memory: DeviceMemory
    loaded: _worker_pb2.Done
    error: str
    def __init__(self, memory: _Optional[_Union[DeviceMemory, _Mapping]] = ..., loaded: _Optional[_Union[_worker_pb2.Done, _Mapping]] = ..., error: _Optional[str] = ...) -> None: ...

class DeviceMemory(_message.Message):
    __slots__ = ("device", "device_name", "free_bytes", "total_bytes")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    device: str
    device_name: str
    free_bytes: int
    total_bytes: int
    def __init__(self, device: _Optional[str] = ..., device_name: _Optional[str] = ..., free_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

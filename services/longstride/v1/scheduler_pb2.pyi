from longstride.v1 import job_pb2 as _job_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Submissions(_message.Message):
    __slots__ = ("submissions", "cancelled")
    SUBMISSIONS_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    submissions: _containers.RepeatedCompositeFieldContainer[Submission]
    cancelled: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, submissions: _Optional[_Iterable[_Union[Submission, _Mapping]]] = ..., cancelled: _Optional[_Iterable[int]] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("call", "job", "prompts")
    CALL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    call: int
    job: _job_pb2.Job
    prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    def __init__(self, call: _Optional[int] = ..., job: _Optional[_Union[_job_pb2.Job, _Mapping]] = ..., prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("token_ids", "max_tokens", "choices")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    token_ids: bytes
    max_tokens: int
    choices: _containers.RepeatedCompositeFieldContainer[Choice]
    def __init__(self, token_ids: _Optional[bytes] = ..., max_tokens: _Optional[int] = ..., choices: _Optional[_Iterable[_Union[Choice, _Mapping]]] = ...) -> None: ...

class Choice(_message.Message):
    __slots__ = ("id", "seed", "output", "weights_fingerprint")
    ID_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    id: int
    seed: int
    output: _containers.RepeatedScalarFieldContainer[int]
    weights_fingerprint: str
    def __init__(self, id: _Optional[int] = ..., seed: _Optional[int] = ..., output: _Optional[_Iterable[int]] = ..., weights_fingerprint: _Optional[str] = ...) -> None: ...

class Updates(_message.Message):
    __slots__ = ("replica", "updates", "load", "draining", "paused")
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    replica: _job_pb2.Replica
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    load: int
    draining: bool
    paused: bool
    def __init__(self, replica: _Optional[_Union[_job_pb2.Replica, _Mapping]] = ..., updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ..., load: _Optional[int] = ..., draining: bool = ..., paused: bool = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("id", "run", "cached_tokens", "invalid", "busy", "queue_seconds")
    ID_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INVALID_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    run: _job_pb2.Run
    cached_tokens: int
    invalid: bool
    busy: bool
    queue_seconds: float
    def __init__(self, id: _Optional[int] = ..., run: _Optional[_Union[_job_pb2.Run, _Mapping]] = ..., cached_tokens: _Optional[int] = ..., invalid: bool = ..., busy: bool = ..., queue_seconds: _Optional[float] = ...) -> None: ...

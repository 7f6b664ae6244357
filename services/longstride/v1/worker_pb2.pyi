from longstride.v1 import job_pb2 as _job_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RescueRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RescueResponse(_message.Message):
    __slots__ = ("released",)
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    released: bool
    def __init__(self, released: bool = ...) -> None: ...

class DraftReady(_message.Message):
    __slots__ = ("link", "link_id", "weights_fingerprint")
    LINK_FIELD_NUMBER: _ClassVar[int]
    LINK_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    link: str
    link_id: int
    weights_fingerprint: str
    def __init__(self, link: _Optional[str] = ..., link_id: _Optional[int] = ..., weights_fingerprint: _Optional[str] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("round", "admissions", "entries", "min_probability", "link_id", "draft_depth")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    MIN_PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    LINK_ID_FIELD_NUMBER: _ClassVar[int]
    DRAFT_DEPTH_FIELD_NUMBER: _ClassVar[int]
    round: int
    admissions: _containers.RepeatedCompositeFieldContainer[Admission]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    min_probability: float
    link_id: int
    draft_depth: int
    def __init__(self, round: _Optional[int] = ..., admissions: _Optional[_Iterable[_Union[Admission, _Mapping]]] = ..., entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., min_probability: _Optional[float] = ..., link_id: _Optional[int] = ..., draft_depth: _Optional[int] = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("future_index", "job", "output", "cached_pages", "call", "snapshot")
    FUTURE_INDEX_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    CACHED_PAGES_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    future_index: int
    job: _job_pb2.Job
    output: _containers.RepeatedScalarFieldContainer[int]
    cached_pages: _containers.RepeatedScalarFieldContainer[int]
    call: int
    snapshot: int
    def __init__(self, future_index: _Optional[int] = ..., job: _Optional[_Union[_job_pb2.Job, _Mapping]] = ..., output: _Optional[_Iterable[int]] = ..., cached_pages: _Optional[_Iterable[int]] = ..., call: _Optional[int] = ..., snapshot: _Optional[int] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("future_index", "new_pages", "chunk", "max_drafts", "snapshot_position", "snapshot")
    FUTURE_INDEX_FIELD_NUMBER: _ClassVar[int]
    NEW_PAGES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    MAX_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_POSITION_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    future_index: int
    new_pages: _containers.RepeatedScalarFieldContainer[int]
    chunk: int
    max_drafts: int
    snapshot_position: int
    snapshot: int
    def __init__(self, future_index: _Optional[int] = ..., new_pages: _Optional[_Iterable[int]] = ..., chunk: _Optional[int] = ..., max_drafts: _Optional[int] = ..., snapshot_position: _Optional[int] = ..., snapshot: _Optional[int] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("round", "runs", "accepted_nodes", "suffix_hits")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_NODES_FIELD_NUMBER: _ClassVar[int]
    SUFFIX_HITS_FIELD_NUMBER: _ClassVar[int]
    round: int
    runs: _containers.RepeatedCompositeFieldContainer[_job_pb2.Run]
    accepted_nodes: _containers.RepeatedScalarFieldContainer[int]
    suffix_hits: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, round: _Optional[int] = ..., runs: _Optional[_Iterable[_Union[_job_pb2.Run, _Mapping]]] = ..., accepted_nodes: _Optional[_Iterable[int]] = ..., suffix_hits: _Optional[_Iterable[int]] = ...) -> None: ...

class LinkMessage(_message.Message):
    __slots__ = ("join", "offer", "weight", "linked", "post", "draft_time")
    JOIN_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    LINKED_FIELD_NUMBER: _ClassVar[int]
    POST_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TIME_FIELD_NUMBER: _ClassVar[int]
    join: Join
    offer: IpcOffer
    weight: TensorPart
    linked: Linked
    post: Post
    draft_time: DraftTime
    def __init__(self, join: _Optional[_Union[Join, _Mapping]] = ..., offer: _Optional[_Union[IpcOffer, _Mapping]] = ..., weight: _Optional[_Union[TensorPart, _Mapping]] = ..., linked: _Optional[_Union[Linked, _Mapping]] = ..., post: _Optional[_Union[Post, _Mapping]] = ..., draft_time: _Optional[_Union[DraftTime, _Mapping]] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("cuda_ipc",)
    CUDA_IPC_FIELD_NUMBER: _ClassVar[int]
    cuda_ipc: bool
    def __init__(self, cuda_ipc: bool = ...) -> None: ...

class IpcOffer(_message.Message):
    __slots__ = ("tensors", "counters_path", "challenge", "error")
    class TensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: IpcTensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[IpcTensor, _Mapping]] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_PATH_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.MessageMap[str, IpcTensor]
    counters_path: str
    challenge: int
    error: str
    def __init__(self, tensors: _Optional[_Mapping[str, IpcTensor]] = ..., counters_path: _Optional[str] = ..., challenge: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class IpcTensor(_message.Message):
    __slots__ = ("handle", "offset", "shape", "dtype")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    offset: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    def __init__(self, handle: _Optional[bytes] = ..., offset: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ...) -> None: ...

class TensorPart(_message.Message):
    __slots__ = ("name", "shape", "dtype", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    data: bytes
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class Linked(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class DraftTime(_message.Message):
    __slots__ = ("round", "seconds")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    round: int
    seconds: float
    def __init__(self, round: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class Post(_message.Message):
    __slots__ = ("round", "slices")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    round: int
    slices: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, round: _Optional[int] = ..., slices: _Optional[_Iterable[bytes]] = ...) -> None: ...

class WeightStep(_message.Message):
    __slots__ = ("folder", "tensor", "target_table", "end", "commit")
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    TARGET_TABLE_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    folder: str
    tensor: TensorPart
    target_table: TensorPart
    end: Done
    commit: Done
    def __init__(self, folder: _Optional[str] = ..., tensor: _Optional[_Union[TensorPart, _Mapping]] = ..., target_table: _Optional[_Union[TensorPart, _Mapping]] = ..., end: _Optional[_Union[Done, _Mapping]] = ..., commit: _Optional[_Union[Done, _Mapping]] = ...) -> None: ...

class WeightReply(_message.Message):
    __slots__ = ("target_table", "tensors", "weights_fingerprint")
    TARGET_TABLE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    target_table: TensorPart
    tensors: int
    weights_fingerprint: str
    def __init__(self, target_table: _Optional[_Union[TensorPart, _Mapping]] = ..., tensors: _Optional[int] = ..., weights_fingerprint: _Optional[str] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Finish(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_UNSPECIFIED: _ClassVar[Finish]
    FINISH_STOP: _ClassVar[Finish]
    FINISH_LENGTH: _ClassVar[Finish]
    FINISH_ERROR: _ClassVar[Finish]
    FINISH_ABORT: _ClassVar[Finish]
FINISH_UNSPECIFIED: Finish
FINISH_STOP: Finish
FINISH_LENGTH: Finish
FINISH_ERROR: Finish
FINISH_ABORT: Finish

class Job(_message.Message):
    __slots__ = ("prompt", "max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop_token_ids", "min_tokens", "speculation", "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "logprobs", "prompt_logprobs", "grammar", "grammar_start_token", "prediction", "request_id", "cache_salt", "tenant", "priority")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SPECULATION_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_START_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    prompt: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    min_tokens: int
    speculation: bool
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    logprobs: int
    prompt_logprobs: int
    grammar: str
    grammar_start_token: int
    prediction: _containers.RepeatedScalarFieldContainer[int]
    request_id: str
    cache_salt: bytes
    tenant: bytes
    priority: int
    def __init__(self, prompt: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., min_tokens: _Optional[int] = ..., speculation: bool = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., grammar: _Optional[str] = ..., grammar_start_token: _Optional[int] = ..., prediction: _Optional[_Iterable[int]] = ..., request_id: _Optional[str] = ..., cache_salt: _Optional[bytes] = ..., tenant: _Optional[bytes] = ..., priority: _Optional[int] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("logprob", "top_token_ids", "top_logprobs")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, logprob: _Optional[float] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("token_ids", "drafted", "finish", "error", "scores", "prompt_scores", "invalid")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SCORES_FIELD_NUMBER: _ClassVar[int]
    INVALID_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    drafted: int
    finish: Finish
    error: str
    scores: _containers.RepeatedCompositeFieldContainer[Score]
    prompt_scores: _containers.RepeatedCompositeFieldContainer[Score]
    invalid: bool
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., drafted: _Optional[int] = ..., finish: _Optional[_Union[Finish, str]] = ..., error: _Optional[str] = ..., scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ..., prompt_scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ..., invalid: bool = ...) -> None: ...

class Replica(_message.Message):
    __slots__ = ("max_model_len", "vocab_size", "pages", "page_size", "max_running_requests", "max_batch_tokens", "max_logit_rows", "max_nodes", "max_run", "token_shift", "device_type", "device_name", "dtype", "drafter", "protocol_version", "tokenizer_fingerprint", "weights_fingerprint", "draft_depths", "max_trees", "caches", "snapshots")
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_LOGIT_ROWS_FIELD_NUMBER: _ClassVar[int]
    MAX_NODES_FIELD_NUMBER: _ClassVar[int]
    MAX_RUN_FIELD_NUMBER: _ClassVar[int]
    TOKEN_SHIFT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    DRAFT_DEPTHS_FIELD_NUMBER: _ClassVar[int]
    MAX_TREES_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    max_model_len: int
    vocab_size: int
    pages: int
    page_size: int
    max_running_requests: int
    max_batch_tokens: int
    max_logit_rows: int
    max_nodes: int
    max_run: int
    token_shift: int
    device_type: str
    device_name: str
    dtype: str
    drafter: str
    protocol_version: int
    tokenizer_fingerprint: str
    weights_fingerprint: str
    draft_depths: _containers.RepeatedScalarFieldContainer[int]
    max_trees: int
    caches: _containers.RepeatedCompositeFieldContainer[CacheSpec]
    snapshots: int
    def __init__(self, max_model_len: _Optional[int] = ..., vocab_size: _Optional[int] = ..., pages: _Optional[int] = ..., page_size: _Optional[int] = ..., max_running_requests: _Optional[int] = ..., max_batch_tokens: _Optional[int] = ..., max_logit_rows: _Optional[int] = ..., max_nodes: _Optional[int] = ..., max_run: _Optional[int] = ..., token_shift: _Optional[int] = ..., device_type: _Optional[str] = ..., device_name: _Optional[str] = ..., dtype: _Optional[str] = ..., drafter: _Optional[str] = ..., protocol_version: _Optional[int] = ..., tokenizer_fingerprint: _Optional[str] = ..., weights_fingerprint: _Optional[str] = ..., draft_depths: _Optional[_Iterable[int]] = ..., max_trees: _Optional[int] = ..., caches: _Optional[_Iterable[_Union[CacheSpec, _Mapping]]] = ..., snapshots: _Optional[int] = ...) -> None: ...

class CacheSpec(_message.Message):
    __slots__ = ("bytes_per_token", "bytes_per_request", "window")
    BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_REQUEST_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    bytes_per_token: int
    bytes_per_request: int
    window: int
    def __init__(self, bytes_per_token: _Optional[int] = ..., bytes_per_request: _Optional[int] = ..., window: _Optional[int] = ...) -> None: ...

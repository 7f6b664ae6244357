"""Turns a request into the job that a scheduler runs. This is slow, so it runs in a thread."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from longstride.config import MAX_STOP_TOKENS
from longstride.router.errors import CONTEXT_EXCEEDED, ApiError, refused, too_long
from longstride.router.formats.base import ReplyLayout
from longstride.router.limits import (
    MAX_COUNTED_TOKENS,
    MAX_REPEATED_TOKENS,
    check_ids,
    check_request,
)
from longstride.router.prediction import Prediction
from longstride.router.structured.grammars import build_grammar, output_format, restricts_calls
from longstride.router.text.model_files import ModelFiles
from longstride.router.text.vocabulary import Vocabulary, estimate_tokens
from longstride.v1.inference_pb2 import GenerateRequest
from longstride.v1.job_pb2 import Job, Replica

# Below this, a temperature or top_p leaves only the best token, and could overflow float32.
GREEDY_THRESHOLD = 1e-5

RawPrompt = str | Sequence[int]  # text or token ids


@dataclass(frozen=True)
class PreparedPrompt:
    """One prompt of a call, checked and tokenized.

    The prompt's choices share this object. All of a call's prompts share `request` and `job`.
    """

    request: GenerateRequest
    job: Job  # without the prompt, max_tokens and seed
    prompt: array  # of int32
    text: str  # the prompt, if the caller gave it as text
    max_tokens: int
    seed: int  # of the first choice
    reply_layout: ReplyLayout
    vocabulary: Vocabulary | None
    prediction: Prediction
    max_model_len: int

    @property
    def scores_only(self) -> bool:
        """Whether the caller asked for no tokens. The job still emits one, which is dropped."""
        return self.request.HasField("max_tokens") and self.request.max_tokens == 0


def needs_grammar(request: GenerateRequest) -> bool:
    return bool(output_format(request)) or restricts_calls(request)


def prepare_prompts(
    request: GenerateRequest,
    more_prompts: Sequence[RawPrompt],
    files: ModelFiles,
    replica: Replica,
    default_max_tokens: int | None,
    cache_scope: bytes,
    seeds: Random,
    choices: int = 1,
    echo: bool = False,
) -> Iterator[tuple[int, PreparedPrompt]]:
    """Check and tokenize a call's prompts one at a time, and yield each with its index.

    The request's own prompt has index 0, and `more_prompts` take their options from it. The order
    is not that of the indices. With no `choices`, a prompt may be empty or exceed the context.
    """
    max_model_len = replica.max_model_len
    check_request(request, replica.vocab_size, needs_prompt=choices > 0)
    prompts = [request.token_ids or request.prompt, *more_prompts]
    job = _build_shared_job(request, files, replica, cache_scope)
    if len(job.prediction) * len(prompts) * choices > MAX_REPEATED_TOKENS:
        raise refused("prediction", f"tokens times choices may be at most {MAX_REPEATED_TOKENS}")
    prediction = Prediction(job.prediction)
    repeats_prompt = echo or request.return_prompt_token_ids or request.HasField("prompt_logprobs")
    num_copies = choices * (1 + request.prompt_logprobs) if repeats_prompt else 0
    total_prompt_tokens = 0
    encode = _encode_prompt if choices else _encode_for_counting
    for index, given in _order_for_early_refusal(prompts, files, max_model_len):
        prompt, reply_layout = encode(request, given, files, max_model_len)
        max_tokens = 0
        if choices:
            max_tokens = _resolve_max_tokens(
                request, len(prompt), max_model_len, default_max_tokens
            )
        total_prompt_tokens += len(prompt)
        if total_prompt_tokens * num_copies > MAX_REPEATED_TOKENS:
            rule = "tokens that are echoed or scored, times n, times 1 + logprobs, may be at most"
            raise refused("prompt", f"{rule} {MAX_REPEATED_TOKENS}")
        ids, text = array("i", prompt), given if isinstance(given, str) else ""
        check_ids("prompt", ids, replica.vocab_size)
        seed = request.seed % 2**64 if request.HasField("seed") else seeds.getrandbits(64)
        prepared = PreparedPrompt(
            request,
            job,
            ids,
            text,
            max_tokens,
            seed,
            reply_layout,
            files.vocabulary,
            prediction,
            max_model_len,
        )
        yield index, prepared


async def add_grammar(prepared: PreparedPrompt, files: ModelFiles) -> None:
    """Compile the request's grammar, and put it in the job that the call's prompts share."""
    job, vocabulary = prepared.job, require_vocabulary(files, "a grammar")
    grammar = await build_grammar(
        prepared.request, prepared.reply_layout, vocabulary.added_ids, job.cache_salt
    )
    job.grammar = grammar.text
    if grammar.start_token is not None:
        job.grammar_start_token = grammar.start_token


def _order_for_early_refusal(
    prompts: Sequence[RawPrompt], files: ModelFiles, max_model_len: int
) -> list[tuple[int, RawPrompt]]:
    """Return the prompts with their indices, those likeliest to be refused first.

    A bad batch is then refused before much of it has been tokenized.
    """

    def sort_key(entry: tuple[int, RawPrompt]) -> tuple[int, int]:
        _, prompt = entry
        if not (prompt and isinstance(prompt, str) and files.vocabulary):
            return 0, 0  # Checking such a prompt needs no tokenizer.
        size, backend = len(prompt.encode()), files.vocabulary.backend
        if size > max_model_len and estimate_tokens(backend, prompt) > 1.25 * max_model_len:
            return 1, -size  # It is almost surely too long.
        return 2, -size

    entries = list(enumerate(prompts))
    return sorted(entries, key=sort_key) if len(entries) > 1 else entries


def _build_shared_job(
    request: GenerateRequest, files: ModelFiles, replica: Replica, cache_scope: bytes
) -> Job:
    job = Job(
        min_tokens=request.min_tokens,
        stop_token_ids=_resolve_stop_token_ids(request, files, replica.vocab_size),
        speculation=request.speculation or not request.HasField("speculation"),
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        logit_bias=request.logit_bias,
        priority=request.priority,
        **_resolve_sampling(request, files, replica.vocab_size),
    )
    for name in ("logprobs", "prompt_logprobs"):
        if request.HasField(name):
            require_vocabulary(files, name)
            setattr(job, name, min(getattr(request, name), replica.vocab_size))
    if cache_scope or request.cache_salt:
        job.cache_salt = cache_scope + hashlib.sha256(request.cache_salt.encode()).digest()
    if any(request.stop):
        require_vocabulary(files, "stop")
    if request.prediction:
        job.prediction.extend(_encode_prediction(request, files, replica))
    return job


def require_vocabulary(files: ModelFiles | PreparedPrompt, param: str) -> Vocabulary:
    """Return the model's tokenizer, or refuse the request's field `param`, which needs one."""
    if files.vocabulary is None:
        raise refused(param, "needs a tokenizer, and this model has none: send only token ids")
    return files.vocabulary


def _encode_prompt(
    request: GenerateRequest, given: RawPrompt, files: ModelFiles, max_model_len: int
) -> tuple[Sequence[int], ReplyLayout]:
    """Return the ids of the request's messages, or else of `given`, and what the reply may hold."""
    if request.messages:
        return _encode_conversation(request, files, max_model_len)
    if isinstance(given, str):
        add_special = request.add_special_tokens or not request.HasField("add_special_tokens")
        given = require_vocabulary(files, "prompt").encode(
            "prompt", given, max_model_len, add_special
        )
    return given, ReplyLayout()


def _encode_for_counting(
    request: GenerateRequest, given: RawPrompt, files: ModelFiles, max_model_len: int
) -> tuple[Sequence[int], ReplyLayout]:
    """Encode a prompt that need not fit, since callers count tokens to learn how much to cut."""
    limit = max(MAX_COUNTED_TOKENS, 2 * max_model_len)
    try:
        ids, layout = _encode_prompt(request, given, files, limit)
    except ApiError as error:
        if error.code != CONTEXT_EXCEEDED:
            raise
    else:
        if len(ids) <= limit:
            return ids, layout
    raise too_long(
        "prompt", f"is too long even to count: the limit is {limit} tokens", max_model_len
    )


def _encode_conversation(
    request: GenerateRequest, files: ModelFiles, max_model_len: int
) -> tuple[list[int], ReplyLayout]:
    vocabulary = require_vocabulary(files, "prompt")
    if files.template is None:
        raise refused("messages", "need a chat template; this model has none: see --chat-template")
    ids, layout = files.template.encode(request, vocabulary, max_model_len)
    return ids, replace(layout, has_grammar=needs_grammar(request))


def _resolve_max_tokens(
    request: GenerateRequest, num_prompt_tokens: int, max_model_len: int, default: int | None
) -> int:
    """Return the job's limit on output tokens, having checked that it fits in the context."""
    if num_prompt_tokens == 0:
        raise refused("prompt", "has no tokens")
    if request.HasField("max_tokens"):
        max_tokens = request.max_tokens
    else:
        room = max_model_len - num_prompt_tokens
        max_tokens = max(min(default or max_model_len, room), request.min_tokens)
    if request.min_tokens > max_tokens:
        raise refused("min_tokens", f"must be at most max_tokens, {max_tokens}", request.min_tokens)
    max_tokens = max(max_tokens, 1)
    if num_prompt_tokens + max_tokens > max_model_len:
        problem = f"has {num_prompt_tokens} tokens, and the output needs {max_tokens}"
        raise too_long("prompt", problem, max_model_len)
    return max_tokens


def _resolve_sampling(
    request: GenerateRequest, files: ModelFiles, vocab_size: int
) -> dict[str, Any]:
    """Return the job's sampling fields: the request's, or else the model's defaults."""
    given = {field.name: value for field, value in request.ListFields()}
    sampling = {name: given.get(name, default) for name, default in files.sampling.items()}
    if min(sampling["temperature"], sampling["top_p"]) < GREEDY_THRESHOLD:
        sampling |= {"temperature": 0, "top_p": 1}
    if not 0 < sampling["top_k"] < vocab_size:
        sampling["top_k"] = 0
    return sampling


def _resolve_stop_token_ids(
    request: GenerateRequest, files: ModelFiles, vocab_size: int
) -> list[int]:
    ids = set(request.stop_token_ids)
    if not request.ignore_eos:
        ids |= {token for token in files.eos_ids if 0 <= token < vocab_size}
    if len(ids) > MAX_STOP_TOKENS:
        raise refused("stop_token_ids", f"and the model's own may be at most {MAX_STOP_TOKENS}")
    return sorted(ids)


def _encode_prediction(request: GenerateRequest, files: ModelFiles, replica: Replica) -> list[int]:
    vocabulary, max_model_len = require_vocabulary(files, "prediction"), replica.max_model_len
    ids = vocabulary.encode("prediction", request.prediction, max_model_len)
    if len(ids) > max_model_len:
        raise too_long("prediction", f"has {len(ids)} tokens", max_model_len)
    check_ids("prediction", ids, replica.vocab_size)
    return ids

"""Turns a request into the job that a scheduler runs. This is slow, so it runs in a thread."""

import hashlib
import random
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from longstride.config import MAX_STOP_TOKENS
from longstride.router.errors import refused, too_long
from longstride.router.limits import MAX_REPEATED_TOKENS, check_ids, check_request
from longstride.router.prediction import Prediction
from longstride.router.structured.grammars import build_grammar, output_format, restricts_calls
from longstride.router.text.chat import Reply
from longstride.router.text.model_files import ModelFiles
from longstride.router.text.vocabulary import Vocabulary, estimate_tokens
from longstride.v1.inference_pb2 import GenerateRequest
from longstride.v1.job_pb2 import Job, Replica

# Below this, a temperature or top_p leaves only the best token, and could overflow float32.
NEARLY_ZERO = 1e-5

RawPrompt = str | Sequence[int]


@dataclass(frozen=True)
class Prepared:
    """One prompt of a call. Its choices share it, and all prompts share `request` and `job`."""

    request: GenerateRequest
    job: Job  # without the prompt, max_tokens and seed
    prompt: array  # of int32
    text: str  # the prompt, if the caller gave it as text
    max_tokens: int
    seed: int  # of the first choice
    reply: Reply
    vocabulary: Vocabulary | None
    prediction: Prediction

    @property
    def scores_only(self) -> bool:
        """A job emits at least one token, which a request for none never sees."""
        return self.request.HasField("max_tokens") and self.request.max_tokens == 0


def needs_grammar(request: GenerateRequest) -> bool:
    return bool(output_format(request)) or restricts_calls(request)


def prepare(
    request: GenerateRequest,
    more_prompts: Sequence[RawPrompt],
    files: ModelFiles,
    replica: Replica,
    default_max_tokens: int | None,
    cache_scope: bytes,
    choices: int = 1,
    echo: bool = False,
) -> Iterator[tuple[int, Prepared]]:
    """Yields the request's own prompt, which has index 0, and `more_prompts` under its options."""
    context = replica.max_model_len
    check_request(request, replica.vocab_size)
    prompts = [request.prompt or request.token_ids, *more_prompts]
    job, reply = _job(request, files, replica, cache_scope), Reply()
    if len(job.prediction) * len(prompts) * choices > MAX_REPEATED_TOKENS:
        raise refused("prediction", f"tokens times choices may be at most {MAX_REPEATED_TOKENS}")
    prediction = Prediction(job.prediction)
    repeated = echo or request.HasField("prompt_logprobs")
    copies, tokens = choices * (1 + request.prompt_logprobs) if repeated else 0, 0
    prompt: Sequence[int]
    for index, given in _likeliest_refusals_first(prompts, files, context):
        if request.messages:
            prompt, reply = _conversation(request, files, context)
        elif isinstance(given, str):
            prompt = _vocabulary(files, "prompt").encode("prompt", given, context, add_special=True)
        else:
            prompt = given
        max_tokens = _max_tokens(request, len(prompt), context, default_max_tokens)
        tokens += len(prompt)
        if tokens * copies > MAX_REPEATED_TOKENS:
            rule = "tokens that are echoed or scored, times n, times 1 + logprobs, may be at most"
            raise refused("prompt", f"{rule} {MAX_REPEATED_TOKENS}")
        ids, text = array("i", prompt), given if isinstance(given, str) else ""
        check_ids("prompt", ids, replica.vocab_size)
        seed = request.seed % 2**64 if request.HasField("seed") else random.getrandbits(64)
        yield (
            index,
            Prepared(
                request, job, ids, text, max_tokens, seed, reply, files.vocabulary, prediction
            ),
        )


async def add_grammar(prepared: Prepared, files: ModelFiles) -> None:
    """Completes the job that the call's prompts share."""
    job, vocabulary = prepared.job, _vocabulary(files, "a grammar")
    job.grammar, start = await build_grammar(
        prepared.request, prepared.reply, vocabulary, job.cache_salt
    )
    if start is not None:
        job.grammar_start_token = start


def _likeliest_refusals_first(
    prompts: Sequence[RawPrompt], files: ModelFiles, context: int
) -> list[tuple[int, RawPrompt]]:
    """Each with its index, so that a batch is refused before much of it has been tokenised."""

    def rank(entry: tuple[int, RawPrompt]) -> tuple[int, int]:
        _, prompt = entry
        if not (prompt and isinstance(prompt, str) and files.vocabulary):
            return 0, 0  # It needs no tokenising.
        size, backend = len(prompt.encode()), files.vocabulary.backend
        far_too_long = size > context and estimate_tokens(backend, prompt) > 1.25 * context
        return 1 if far_too_long else 2, -size

    entries = list(enumerate(prompts))
    return sorted(entries, key=rank) if len(entries) > 1 else entries


def _job(request: GenerateRequest, files: ModelFiles, replica: Replica, cache_scope: bytes) -> Job:
    job = Job(
        min_tokens=request.min_tokens,
        stop_token_ids=_stop_token_ids(request, files, replica.vocab_size),
        speculation=request.speculation or not request.HasField("speculation"),
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        logit_bias=request.logit_bias,
        **_sampling(request, files, replica.vocab_size),
    )
    for name in ("logprobs", "prompt_logprobs"):
        if request.HasField(name):
            _vocabulary(files, name)
            setattr(job, name, min(getattr(request, name), replica.vocab_size))
    if cache_scope or request.cache_salt:
        job.cache_salt = cache_scope + hashlib.sha256(request.cache_salt.encode()).digest()
    if any(request.stop):
        _vocabulary(files, "stop")
    if request.prediction:
        job.prediction.extend(_prediction(request, files, replica))
    return job


def _vocabulary(files: ModelFiles, param: str) -> Vocabulary:
    if files.vocabulary is None:
        raise refused(param, "needs a tokenizer, and this model has none: send only token ids")
    return files.vocabulary


def _conversation(
    request: GenerateRequest, files: ModelFiles, context: int
) -> tuple[list[int], Reply]:
    vocabulary = _vocabulary(files, "prompt")
    if files.template is None:
        raise refused("messages", "need a chat template; this model has none: see --chat-template")
    return files.template.encode(request, vocabulary, context)


def _max_tokens(request: GenerateRequest, length: int, context: int, default: int | None) -> int:
    if length == 0:
        raise refused("prompt", "has no tokens")
    if request.HasField("max_tokens"):
        most = request.max_tokens
    else:
        most = max(min(default or context, context - length), request.min_tokens)
    if request.min_tokens > most:
        raise refused("min_tokens", f"must be at most max_tokens, {most}", request.min_tokens)
    most = max(most, 1)
    if length + most > context:
        raise too_long("prompt", f"has {length} tokens, and the output needs {most}", context)
    return most


def _sampling(request: GenerateRequest, files: ModelFiles, vocab_size: int) -> dict[str, Any]:
    given = {field.name: value for field, value in request.ListFields()}
    sampling = {name: given.get(name, default) for name, default in files.sampling.items()}
    if min(sampling["temperature"], sampling["top_p"]) < NEARLY_ZERO:
        sampling |= {"temperature": 0, "top_p": 1}
    if not 0 < sampling["top_k"] < vocab_size:
        sampling["top_k"] = 0
    return sampling


def _stop_token_ids(request: GenerateRequest, files: ModelFiles, vocab_size: int) -> list[int]:
    ids = set(request.stop_token_ids)
    if not request.ignore_eos:
        ids |= {token for token in files.eos_ids if 0 <= token < vocab_size}
    if len(ids) > MAX_STOP_TOKENS:
        raise refused("stop_token_ids", f"and the model's own may be at most {MAX_STOP_TOKENS}")
    return sorted(ids)


def _prediction(request: GenerateRequest, files: ModelFiles, replica: Replica) -> list[int]:
    context = replica.max_model_len
    ids = _vocabulary(files, "prediction").encode("prediction", request.prediction, context)
    if len(ids) > context:
        raise too_long("prediction", f"has {len(ids)} tokens", context)
    check_ids("prediction", ids, replica.vocab_size)
    return ids

"""What the scheduler knows about a call, its prompts, and the request for each of their choices."""

import itertools
import time
from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2s
from typing import Self

import numpy as np

from longstride.scheduler.pages import PageTable
from longstride.scheduler.share import Place, Share
from longstride.scheduler.snapshots import SnapshotTable
from longstride.v1.job_pb2 import Job, Run

_CALL_IDS = itertools.count(1)


class Call:
    """The requests of one API call, which have the same settings and bring one fair share."""

    def __init__(self, job: Job) -> None:
        self.id = next(_CALL_IDS)
        self.job = job  # The settings. Its prompt, max_tokens and seed are not read.
        self.job_bytes = job.ByteSize()
        self.speculates = job.speculation
        self.has_grammar = bool(job.grammar)
        # This uses another hash than the page keys do, so that no salt can pose as a prefix.
        self.salt = blake2s(job.cache_salt).digest()
        self.tenant, self.priority = job.tenant, job.priority
        self.share = Share()
        self.has_started = False  # whether any of its requests has been admitted


class Prompt:
    """A prompt's tokens and cache keys, held once however many choices it has."""

    def __init__(self, call: Call, token_ids: bytes | Iterable[int], max_tokens: int) -> None:
        self.call = call
        self.max_tokens = max_tokens
        self.tokens = array("i", token_ids)
        ids = np.frombuffer(self.tokens, np.int32)
        self.id_range = int(ids.min(initial=0)), int(ids.max(initial=0))
        self.num_choices = 0
        # KVCacheManager writes these.
        self.page_keys: list[bytes] = []  # of the pages that depend on no output, as far as needed
        self.num_hit_pages = 0  # the length of the cache hit at the last lookup
        self.num_matched_pages = 0  # the pages found then, which may reach beyond any snapshot


class Request:
    """One choice of a prompt, from its arrival until the last round that names it has reported."""

    def __init__(self, prompt: Prompt, seed: int, output: Sequence[int] = ()) -> None:
        """`output` holds the tokens that another replica has already emitted for this choice."""
        self.prompt = prompt
        self.call = prompt.call
        self.place = self.own_place = Place(self.call.share)  # PriorityOrder may trade `place`.
        self.seed = seed
        prompt.num_choices += 1
        self.output = array("i", output)  # as reported so far
        self.weights_fingerprint = ""  # of the only weights that may continue it; empty for any
        self.arrival_time = time.monotonic()
        self.queue_seconds = 0.0  # from its arrival to its first admission
        self.num_prompt_tokens = len(prompt.tokens)
        self.max_length = self.num_prompt_tokens + prompt.max_tokens
        self.started = False  # admitted at least once
        self.ended = False  # finished, failed or cancelled
        self.num_plain_rounds_left = 0  # to go without drafts, because its grammar's mask was late
        self.num_cached_tokens = 0  # prompt tokens that its first admission found in the cache
        # Prompt scores precede all output, so a request that comes with output has sent them.
        wants_scores = self.call.job.HasField("prompt_logprobs") and not output
        self.num_unsent_scores = self.num_prompt_tokens - 1 if wants_scores else 0

        # KVCacheManager writes these.
        self.page_table = PageTable()
        self.snapshot_table = SnapshotTable(self.call.id)
        self.output_page_keys: list[bytes] = []  # of the pages after `prompt.page_keys`

        # The rest starts afresh at each admission.
        self.future_index = -1
        self.prefill_end = 0  # tokens known at admission: the prompt and any earlier output
        self.num_prefill_planned = 0  # those of them that are cached, or covered by a plan
        self.num_computed_tokens = 0  # tokens whose KV is cached, or confirmed by a result
        self.num_rounds_in_flight = 0  # unreported rounds that name this request
        self.num_emitting_rounds = 0  # those of them that are planned to emit tokens

    @classmethod
    def from_job(cls, job: Job, output: Sequence[int] = ()) -> Self:
        """Return the request of a call that has only this job's prompt, with one choice."""
        return cls(Prompt(Call(job), job.prompt, job.max_tokens), job.seed, output)

    @property
    def share(self) -> Share:
        """The share that the request counts against, which is fixed once it has started."""
        return self.place.share

    @property
    def job(self) -> Job:
        """A copy of the call's job with this request's prompt, max_tokens and seed."""
        job = Job()
        job.CopyFrom(self.call.job)
        job.prompt[:] = self.prompt.tokens.tolist()
        job.max_tokens, job.seed = self.prompt.max_tokens, self.seed
        return job

    @property
    def tokens(self) -> array:
        """A copy of the known tokens: the prompt, then the output."""
        return self.prompt.tokens + self.output

    @property
    def num_tokens(self) -> int:
        """The number of known tokens, prompt and output together."""
        return self.num_prompt_tokens + len(self.output)

    @property
    def max_tokens_left(self) -> int:
        """The most tokens that can be left to emit after the rounds in flight."""
        return self.prompt.max_tokens - len(self.output) - self.num_emitting_rounds

    def token_range(self, start: int, stop: int) -> array:
        """Return the known tokens at positions from `start` up to `stop`."""
        offset = self.num_prompt_tokens
        output = self.output[max(start - offset, 0) : max(stop - offset, 0)]
        return self.prompt.tokens[start:stop] + output

    def drop_repeated_scores(self, run: Run) -> None:
        """Remove from a chunk's run the prompt scores that an earlier admission has sent."""
        num_sent = self.num_prompt_tokens - 1 - self.num_unsent_scores
        del run.prompt_scores[: num_sent - self.num_computed_tokens]
        self.num_unsent_scores -= len(run.prompt_scores)

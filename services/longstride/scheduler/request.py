"""What the scheduler knows about a call, its prompts, and the request for each of their choices."""

import itertools
import time
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import blake2s
from typing import Self

import numpy as np

from longstride.scheduler.pages import PageTable
from longstride.v1.job_pb2 import Job, Replica, Run
from longstride.v1.worker_pb2 import Admission

_CALL_IDS = itertools.count(1)


class Call:
    """The requests of one API call, which share their settings and one share of the replica."""

    def __init__(self, job: Job, replica: Replica) -> None:
        self.id = next(_CALL_IDS)
        self.job = job  # Its prompt, max_tokens and seed are not read.
        self.job_bytes = job.ByteSize()
        self.speculates, self.has_grammar = job.speculation, bool(job.grammar)
        self.page_size = replica.page_size
        # Another hash than the keys', so that no salt can pose as a prefix.
        self.salt = blake2s(job.cache_salt).digest()
        # Ordered sets, oldest first.
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}
        # Choices of a prompt share its pages only while they run together, so this many take one
        # turn, unless a narrower call has had to preempt one of them.
        self.group, self.split = 1, False
        self.dequeued = 0

    def rank(self, seats: int) -> int:
        """Where the call stands in line while it holds `seats`. The lowest goes first."""
        return seats if seats >= self.group or self.split else 0

    def claim(self, seats: int) -> int:
        """While it holds `seats`, it may preempt a call that holds more than this."""
        return max(seats + 1, self.group)


class Prompt:
    """Held once, with its cache keys, however many choices it has."""

    def __init__(self, call: Call, token_ids: bytes | Iterable[int], max_tokens: int) -> None:
        self.call, self.max_tokens = call, max_tokens
        self.tokens = array("i", token_ids)
        ids = np.frombuffer(self.tokens, np.int32)
        self.id_range = int(ids.min(initial=0)), int(ids.max(initial=0))
        self.choices = 0
        self.page_keys: list[bytes] = []  # of the pages that depend on no output, as far as needed
        self.num_hit_pages = 0  # of those, how many the cache had at the last look


class Request:
    """One choice, from its arrival until the last round that names it has reported."""

    def __init__(self, prompt: Prompt, seed: int, output: Sequence[int] = ()) -> None:
        """`output` is what another replica has emitted for it."""
        self.prompt, self.call, self.seed = prompt, prompt.call, seed
        prompt.choices += 1
        self.output = array("i", output)  # as reported so far
        self.weights = ""  # the fingerprint of the only weights that may continue it, if any
        self.arrived = time.monotonic()
        self.prompt_length = len(prompt.tokens)
        self.limit = self.prompt_length + prompt.max_tokens
        self.started = False  # admitted at least once
        self.ended = False  # finished, failed or cancelled
        self.plain_rounds = 0  # still to go without drafts, since its grammar was late
        self.cached_tokens = 0  # at the first admission
        scored = self.call.job.HasField("prompt_logprobs") and not output  # Scores come first.
        self.num_scores_owed = self.prompt_length - 1 if scored else 0
        self.output_page_keys: list[bytes] = []  # of the pages after `prompt.page_keys`

        # The rest starts afresh at each admission.
        self.future_index = -1
        self.page_table = PageTable()
        self.prefill_end = 0  # tokens known at admission
        self.prefill_planned = 0  # positions that plans cover, up to prefill_end
        self.committed = 0  # positions whose KV a result has confirmed
        self.in_flight = 0  # unreported rounds that name this request
        self.emitting = 0  # those of them that are planned to emit

    @classmethod
    def alone(cls, job: Job, replica: Replica, output: Sequence[int] = ()) -> Self:
        """For a whole job that is a call of its own."""
        return cls(Prompt(Call(job, replica), job.prompt, job.max_tokens), job.seed, output)

    @property
    def job(self) -> Job:
        """A whole copy, as the workers need it."""
        job = Job()
        job.CopyFrom(self.call.job)
        job.prompt[:] = self.prompt.tokens.tolist()
        job.max_tokens, job.seed = self.prompt.max_tokens, self.seed
        return job

    @property
    def tokens(self) -> array:
        """A copy of the tokens known: the prompt, then the output."""
        return self.prompt.tokens + self.output

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.output)

    @property
    def tokens_left(self) -> int:
        """The most tokens that can be left to emit after the rounds in flight."""
        return self.limit - self.length - self.emitting

    def token_range(self, start: int, stop: int) -> array:
        """Return the known tokens at positions from `start` up to `stop`."""
        in_output = slice(max(start - self.prompt_length, 0), max(stop - self.prompt_length, 0))
        return self.prompt.tokens[start:stop] + self.output[in_output]

    def admit(self, future_index: int, cached_pages: list[int]) -> Admission:
        self.future_index = future_index
        self.prefill_planned = self.committed = len(cached_pages) * self.call.page_size
        self.prefill_end = self.length
        admission = Admission(
            future_index=future_index,
            job=self.job,
            output=self.output,
            cached_pages=cached_pages,
            call=self.call.id,
        )
        if not self.num_scores_owed:
            admission.job.ClearField("prompt_logprobs")
        return admission

    def drop_repeated_scores(self, run: Run) -> None:
        """Removes the prompt scores of the next chunk that were delivered before a retraction."""
        delivered = self.prompt_length - 1 - self.num_scores_owed
        del run.prompt_scores[: delivered - self.committed]
        self.num_scores_owed -= len(run.prompt_scores)

"""What the scheduler knows about a call, its prompts, and the request for each of their choices."""

import itertools
import time
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2s, sha256
from typing import Self

import numpy as np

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
        self.page_size, self.lookahead = replica.page_size, replica.lookahead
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
        self.keys: list[bytes] = []  # of the pages that depend on no output, as far as needed
        self.pages_found = 0  # of those, how many the cache had at the last look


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
        self._scores_owed = self.prompt_length - 1 if scored else 0
        self._prompt_pages = max(self.prompt_length - self.call.lookahead, 0) // self.call.page_size
        self._keys: list[bytes] = []  # of the pages after those

        # The rest starts afresh at each admission.
        self.future_index = -1
        self.pages: list[int] = []
        self.pages_sent = 0  # the workers' page table has this many
        self.pages_published = 0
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

    def full_pages(self, positions: int) -> int:
        """How many pages in the first `positions` can have a key.

        The last known token is never covered: it has no KV yet, or must run again for its logits.
        """
        call = self.call
        return max(min(positions, self.length - max(1, call.lookahead)), 0) // call.page_size

    @property
    def reusable_pages(self) -> int:
        """The most pages that an admission may take from the cache."""
        return 0 if self._scores_owed else self.full_pages(self.length)

    def key(self, page: int) -> bytes:
        """A digest of the salt and of every token that a full page's KV depends on."""
        first = 0 if page < self._prompt_pages else self._prompt_pages
        keys = self.prompt.keys if page < self._prompt_pages else self._keys
        while (new := first + len(keys)) <= page:
            previous = keys[-1] if keys else self.key(new - 1) if new else self.call.salt
            start = new * self.call.page_size
            stop = start + self.call.page_size + self.call.lookahead
            after = slice(*(max(index - self.prompt_length, 0) for index in (start, stop)))
            span = self.prompt.tokens[start:stop] + self.output[after]
            keys.append(sha256(previous + span.tobytes()).digest())
        return keys[page - first]

    def reusable_keys(self, start: int = 0) -> Iterator[bytes]:
        """Each is hashed only when it is needed."""
        return map(self.key, range(start, self.reusable_pages))

    def admit(self, future_index: int, cached_pages: list[int]) -> Admission:
        self.future_index = future_index
        self.pages = list(cached_pages)
        self.pages_sent = self.pages_published = len(cached_pages)
        self.prefill_planned = self.committed = len(cached_pages) * self.call.page_size
        self.prefill_end = self.length
        admission = Admission(
            future_index=future_index,
            job=self.job,
            output=self.output,
            cached_pages=cached_pages,
            call=self.call.id,
        )
        if not self._scores_owed:
            admission.job.ClearField("prompt_logprobs")
        return admission

    def drop_repeated_scores(self, run: Run) -> None:
        """Removes the prompt scores of the next chunk that were delivered before a retraction."""
        delivered = self.prompt_length - 1 - self._scores_owed
        del run.prompt_scores[: delivered - self.committed]
        self._scores_owed -= len(run.prompt_scores)

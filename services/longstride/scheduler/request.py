"""What the scheduler knows about one job."""

import time
from array import array
from collections.abc import Sequence
from hashlib import blake2s, sha256

from longstride.v1.job_pb2 import Job, Replica, Run
from longstride.v1.worker_pb2 import Admission


class Request:
    """A job, from its arrival until the last round that names it has reported."""

    def __init__(self, job: Job, replica: Replica, output: Sequence[int] = ()) -> None:
        """`output` is what another replica has emitted for the job."""
        self.job = job
        self.weights = ""  # the fingerprint of the only weights that may continue it, if any
        self.arrived = time.monotonic()
        self.tokens = array("i", job.prompt)  # the prompt, then the output reported so far
        self.prompt_length = len(self.tokens)
        self.tokens.extend(output)
        self.limit = self.prompt_length + job.max_tokens
        self.speculates = job.speculation
        self.has_grammar = bool(job.grammar)
        self.started = False  # admitted at least once
        self.ended = False  # finished, failed or cancelled
        self.cached_tokens = 0  # at the first admission
        scored = job.HasField("prompt_logprobs") and not output  # The scores precede any output.
        self._scores_owed = self.prompt_length - 1 if scored else 0
        # Another hash than the keys', so that no salt can pose as a prefix.
        self._salt = blake2s(job.cache_salt).digest()
        self._page_size = replica.page_size
        self._lookahead = replica.lookahead
        self._keys: list[bytes] = []

        # The rest starts afresh at each admission.
        self.future_index = -1
        self.pages: list[int] = []
        self.pages_sent = 0  # the workers' page table has this many
        self.pages_published = 0
        self.prefill_end = 0  # tokens known at admission
        self.prefill_planned = 0  # positions that plans cover, up to prefill_end
        self.committed = 0  # positions whose KV a result has confirmed
        self.in_flight = 0  # unreported rounds that name this request
        self.emitting = 0  # those of them that emit at least one token

    @property
    def tokens_left(self) -> int:
        """The most tokens that can be left to emit after the rounds in flight."""
        return self.limit - len(self.tokens) - self.emitting

    def keys(self, start: int, positions: int) -> list[bytes]:
        """Cache keys of the whole pages in the first `positions`, from page `start` on.

        A key is a digest of the salt and every token that the page's KV depends on. The last known
        token is never covered: it has no KV yet, or must be run again for its logits.
        """
        size, keys = self._page_size, self._keys
        stop = min(positions, len(self.tokens) - max(1, self._lookahead)) // size
        for page in range(len(keys), stop):
            span = self.tokens[page * size : (page + 1) * size + self._lookahead]
            keys.append(sha256((keys[-1] if keys else self._salt) + span.tobytes()).digest())
        return keys[start:stop]

    def reusable_keys(self) -> list[bytes]:
        """The keys of the pages that an admission may take from the cache."""
        return [] if self._scores_owed else self.keys(0, len(self.tokens))

    def admit(self, future_index: int, cached_pages: list[int]) -> Admission:
        self.future_index = future_index
        self.pages = list(cached_pages)
        self.pages_sent = self.pages_published = len(cached_pages)
        self.prefill_planned = self.committed = len(cached_pages) * self._page_size
        self.prefill_end = len(self.tokens)
        admission = Admission(
            future_index=future_index,
            job=self.job,
            output=self.tokens[self.prompt_length :],
            cached_pages=cached_pages,
        )
        if not self._scores_owed:
            admission.job.ClearField("prompt_logprobs")
        return admission

    def drop_repeated_scores(self, run: Run) -> None:
        """Removes the prompt scores of the next chunk that were delivered before a retraction."""
        delivered = self.prompt_length - 1 - self._scores_owed
        del run.prompt_scores[: delivered - self.committed]
        self._scores_owed -= len(run.prompt_scores)

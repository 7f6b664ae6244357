"""Measures a sample of the rounds: how long drafting takes, and whose drafts are accepted."""

from collections.abc import Callable

from prometheus_client import Counter
from torch import Tensor

from longstride.draft_worker.proposer import Proposer
from longstride.rpc.metrics import REGISTRY
from longstride.v1.worker_pb2 import DraftTime, LinkMessage
from longstride.worker.device import Milestone, download
from longstride.worker.exchange import view_runs
from longstride.worker.future_map import Round
from longstride.worker.timing import READER, SAMPLE, Stamp

ACCEPTED = Counter(
    "longstride_drafts_accepted",
    f"Draft tokens emitted, estimated from one round in {SAMPLE}",
    ["drafter"],
    registry=REGISTRY,
)


class Meter:
    def __init__(self, proposer: Proposer, send: Callable[[LinkMessage], None]) -> None:
        self._send, self._results = send, proposer.exchange.results
        self._device = self._results.device
        suffix = proposer.suffix
        self._guesses = (suffix.guesses.tokens, suffix.guesses.rates) if suffix else ()
        self._start = Stamp(self._device)
        self._by_model, self._by_suffix = ACCEPTED.labels("model"), ACCEPTED.labels("suffix")

    def proposed(self, round: Round) -> None:
        """A round with drafts follows the one before it at once, so no idle time is included."""
        if round.number % SAMPLE == 0 and round.drafting:
            READER.submit(self._report, round.number, self._start, Stamp(self._device))

    def verified(self, round: Round) -> None:
        if round.number % SAMPLE == SAMPLE - 1:
            self._start = Stamp(self._device)
        if round.number % SAMPLE == 0 and round.drafting:
            copies = [download(table) for table in (self._results, *self._guesses)]
            READER.submit(self._count, round, Milestone(self._device), *copies)

    def _report(self, round: int, start: Stamp, end: Stamp) -> None:
        self._send(LinkMessage(draft_time=DraftTime(round=round, seconds=end.since(start))))

    def _count(self, round: Round, copied: Milestone, results: Tensor, *guesses: Tensor) -> None:
        """A run belongs to the suffix drafter as far as it follows that one's guess."""
        copied.wait()
        runs, slots = view_runs(results), [e.future_index for e in round.entries[: round.drafting]]
        accepted, guessed = (runs.emitted[: len(slots)] - 1).clamp(min=0), 0
        if guesses:
            tokens, rates = (table[slots] for table in guesses)
            right = (tokens == runs.tokens[: len(slots)]) & (rates > 0)
            guessed = int(right.cumprod(1).sum(1).minimum(accepted).sum())
        self._by_suffix.inc(SAMPLE * guessed)
        self._by_model.inc(SAMPLE * (int(accepted.sum()) - guessed))

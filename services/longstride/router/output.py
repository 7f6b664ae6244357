"""One job's output: takes the scheduler's updates and gives the caller's responses."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from grpc import StatusCode

from longstride.router import metrics
from longstride.router.errors import ApiError
from longstride.router.formats.parser import ReplyParser
from longstride.router.jobs import Prepared
from longstride.router.text.chat import Thinking
from longstride.router.text.detokenizer import Detokenizer
from longstride.v1.inference_pb2 import GenerateResponse, Logprob, Speculation, Usage
from longstride.v1.job_pb2 import FINISH_ERROR, FINISH_LENGTH, FINISH_STOP, Run, Score
from longstride.v1.scheduler_pb2 import Update

_REASONS = {FINISH_STOP: "stop", FINISH_LENGTH: "length"}
# The most tokens to join into one response, without and with scores, so that reading it is quick.
JOINED_TOKENS, JOINED_SCORES = 256, 32


@dataclass(slots=True)
class _Unread:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: bytes = b""  # Serialised Runs: a tenth of the size that Logprobs would have.
    of_prompt: bool = False


class Output:
    """Keeps up to `max_unread` rounds apart, and joins later ones into responses of a bounded size.

    So a slow reader loses nothing, holds up no job and costs no more memory than its output.
    The prompt's log-probabilities come first, in responses that hold nothing else.
    """

    def __init__(self, prepared: Prepared, choice: int, max_unread: int, arrival: float) -> None:
        self.seed = (prepared.seed + choice) % 2**64
        self.prepared = prepared
        self.finish_reason = ""
        self.unread: deque[_Unread] = deque()
        self._max_unread = max_unread
        self._most_joined = JOINED_SCORES if prepared.job.HasField("logprobs") else JOINED_TOKENS
        vocabulary, reply = prepared.vocabulary, prepared.reply
        self._detokenizer = Detokenizer(prepared, vocabulary) if vocabulary else None
        parsed = reply.tool_format or reply.thinking is not Thinking.NEVER
        self._parser = ReplyParser(reply) if parsed else None
        self._scores_only = prepared.scores_only
        self.token_ids: list[int] = []
        self._prompt_scores: list[_Unread] = []  # Until the first token makes them final.
        self._scored = 1  # The next prompt token to get a score; the first has none.
        self._rounds = self._drafted = self.cached = 0
        self._arrival = self.first_token_at = self._last = arrival

    def restart(self) -> None:
        """Forgets what a new replica sends again: prompt scores, unless a token has come."""
        self._prompt_scores, self._scored = [], 1

    def add(self, update: Update) -> None:
        run = update.run
        if run.finish == FINISH_ERROR:
            raise _failure(update)
        if not self.token_ids:
            self.cached = update.cached_tokens
            self._add_prompt_scores(run.prompt_scores)
        token_ids = run.token_ids[:]
        if not token_ids and not run.finish:
            return
        unread = self.unread
        if len(unread) < self._max_unread or len(unread[-1].token_ids) >= self._most_joined:
            unread.append(_Unread())
        if self._prompt_scores:
            unread.extendleft(reversed(self._prompt_scores))
            self._prompt_scores = []
        if self._scores_only:
            self.finish_reason = "length"
            return
        if token_ids:
            self._add_tokens(token_ids, run)
        if run.finish or self.finish_reason:
            self._finish(run)

    def read(self) -> GenerateResponse:
        unread = self.unread.popleft()
        if unread.of_prompt:
            return GenerateResponse(prompt_logprobs=self._logprobs(unread))
        last = bool(self.finish_reason) and not self.unread
        response = GenerateResponse(token_ids=unread.token_ids)
        if self._parser:
            self._parser.parse(unread.text, last, response)
        else:
            response.text = unread.text
        if unread.scores:
            response.logprobs.extend(self._logprobs(unread))
        if last:
            called = self._parser and self._parser.calls and self.finish_reason == "stop"
            response.finish_reason = "tool_calls" if called else self.finish_reason
            response.usage.CopyFrom(self.usage())
        return response

    def usage(self) -> Usage:
        job, tokens = self.prepared.job, len(self.token_ids)
        predicted = self.prepared.prediction.accepted_tokens(self.token_ids)
        return Usage(
            prompt_tokens=len(self.prepared.prompt),
            completion_tokens=tokens,
            cached_tokens=self.cached,
            speculation=Speculation(
                rounds=self._rounds,
                drafted=self._drafted,
                accepted=max(0, tokens - 1 - self._rounds),
            ),
            accepted_prediction_tokens=predicted,
            rejected_prediction_tokens=len(job.prediction) - predicted,
        )

    def _logprobs(self, unread: _Unread) -> list[Logprob]:
        vocabulary, scores = self.prepared.vocabulary, Run.FromString(unread.scores).scores
        return vocabulary.logprobs(unread.token_ids, scores) if vocabulary else []

    def _add_prompt_scores(self, scores: Sequence[Score]) -> None:
        for start in range(0, len(scores), JOINED_SCORES):
            part = scores[start : start + JOINED_SCORES]
            ids = self.prepared.prompt[self._scored : self._scored + len(part)].tolist()
            self._prompt_scores.append(_Unread("", ids, _packed(part), of_prompt=True))
            self._scored += len(part)

    def _add_tokens(self, token_ids: list[int], run: Run) -> None:
        unread, now = self.unread[-1], time.monotonic()
        if self._detokenizer:
            text, kept = self._detokenizer.add(token_ids)
            unread.text += text
            if self._detokenizer.stopped:
                token_ids, self.finish_reason = token_ids[:kept], "stop"
        if run.scores:
            unread.scores += _packed(run.scores)
        if self.token_ids:
            self._rounds += 1
            self._drafted += run.drafted
            metrics.CHUNK_GAP.observe(now - self._last)
        else:
            self.first_token_at = now
            metrics.FIRST_TOKEN.observe(now - self._arrival)
        self._last = now
        unread.token_ids += token_ids
        self.token_ids += token_ids

    def _finish(self, run: Run) -> None:
        if self._detokenizer:
            self.unread[-1].text += self._detokenizer.finish()
        stopped = self._detokenizer and self._detokenizer.stopped
        self.finish_reason = "stop" if stopped else _REASONS[run.finish]
        if len(self.token_ids) > 1:
            metrics.PER_TOKEN.observe(
                (self._last - self.first_token_at) / (len(self.token_ids) - 1)
            )


def _packed(scores: Sequence[Score]) -> bytes:
    """Serialised messages merge when they are concatenated."""
    return Run(scores=scores).SerializeToString()


def _failure(update: Update) -> ApiError:
    message = update.run.error
    if update.invalid:  # The message may quote the caller's grammar.
        reason = "the replica refused the job, or its grammar could not go on"
        return ApiError(StatusCode.INVALID_ARGUMENT, message, reason=reason)
    return ApiError(StatusCode.INTERNAL, message, reason=message)

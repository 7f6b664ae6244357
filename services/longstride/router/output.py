"""Turns the scheduler's updates for one job into the responses that its caller reads."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from grpc import StatusCode

from longstride.router import metrics
from longstride.router.errors import ApiError
from longstride.router.formats.parser import ReplyParser
from longstride.router.jobs import PreparedPrompt
from longstride.router.text.detokenizer import Detokenizer
from longstride.v1.inference_pb2 import GenerateResponse, Logprob, Speculation, Usage
from longstride.v1.job_pb2 import FINISH_ABORT, FINISH_ERROR, FINISH_LENGTH, FINISH_STOP, Run, Score
from longstride.v1.scheduler_pb2 import Update

_FINISH_REASONS = {FINISH_STOP: "stop", FINISH_LENGTH: "length", FINISH_ABORT: "abort"}
# The most tokens to merge into one response, without and with scores, so that reading it is quick.
MAX_MERGED_TOKENS, MAX_MERGED_SCORES = 256, 32


@dataclass(slots=True)
class _UnreadChunk:
    """The contents of one response that the caller has not read yet."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: bytes = b""  # Serialized Runs: a tenth of the size that Logprobs would have.
    is_prompt: bool = False  # The tokens and scores are the prompt's.


class Output:
    """The output of one choice, buffered between the scheduler and the caller.

    Up to `max_unread` rounds each get their own response, and later ones are merged into responses
    of a bounded size. So a slow reader loses nothing, holds up no job and costs no more memory than
    its output. The prompt's log-probabilities come first, in responses that hold nothing else.
    """

    def __init__(
        self, prepared: PreparedPrompt, choice: int, max_unread: int, arrival: float
    ) -> None:
        self.seed = (prepared.seed + choice) % 2**64
        self.prepared = prepared
        self.finish_reason = self._stop_string = ""
        self.unread: deque[_UnreadChunk] = deque()
        self._max_unread = max_unread
        self._max_merged = (
            MAX_MERGED_SCORES if prepared.job.HasField("logprobs") else MAX_MERGED_TOKENS
        )
        vocabulary, layout = prepared.vocabulary, prepared.reply_layout
        self._detokenizer = (
            Detokenizer(prepared.request, prepared.job, layout, vocabulary) if vocabulary else None
        )
        self._parser = ReplyParser(layout) if layout.tool_format or layout.reasoning else None
        self._scores_only = prepared.scores_only
        self.token_ids: list[int] = []
        self._prompt_scores: list[_UnreadChunk] = []  # Held until the first token comes.
        self._next_scored_position = 1  # The prompt's first token has no score.
        self._num_rounds = self._num_drafted = self.num_cached_tokens = 0
        self._arrival = self.first_token_at = self.last_token_at = arrival
        self.submitted_at = time.monotonic()
        self.queue_seconds = 0.0  # In the replica's queue, before the prefill.
        self.weights_version = ""  # Set by the placement.

    def restart(self) -> None:
        """Prepare for a new replica, which sends the prompt's scores again if no token has come."""
        self._prompt_scores, self._next_scored_position = [], 1

    def add(self, update: Update) -> None:
        """Buffer one round's tokens and scores. Raise ApiError if the job has failed."""
        run = update.run
        if run.finish == FINISH_ERROR:
            raise _to_api_error(update)
        if not self.token_ids:
            self.num_cached_tokens, self.queue_seconds = update.cached_tokens, update.queue_seconds
            self._add_prompt_scores(run.prompt_scores)
        token_ids = run.token_ids[:]
        if not token_ids and not run.finish:
            return
        unread = self.unread
        if len(unread) < self._max_unread or len(unread[-1].token_ids) >= self._max_merged:
            unread.append(_UnreadChunk())
        if self._prompt_scores:
            unread.extendleft(reversed(self._prompt_scores))
            self._prompt_scores = []
        if self._scores_only:
            self.finish_reason = "abort" if run.finish == FINISH_ABORT else "length"
            return
        if token_ids:
            self._add_tokens(token_ids, run)
        if run.finish or self.finish_reason:
            self._finish(run)

    def read(self) -> GenerateResponse:
        """Pop the oldest unread response. The last one has the finish reason and the usage."""
        unread = self.unread.popleft()
        if unread.is_prompt:
            return GenerateResponse(prompt_logprobs=self._logprobs(unread))
        is_last = bool(self.finish_reason) and not self.unread
        response = GenerateResponse(token_ids=unread.token_ids)
        if self._parser:
            self._parser.parse(unread.text, is_last, response)
        else:
            response.text = unread.text
        if unread.scores:
            response.logprobs.extend(self._logprobs(unread))
        if is_last:
            made_calls = self._parser and self._parser.num_calls and self.finish_reason == "stop"
            response.finish_reason = "tool_calls" if made_calls else self.finish_reason
            response.usage.CopyFrom(self.usage())
            response.weights_version, response.stop_string = self.weights_version, self._stop_string
        return response

    def usage(self) -> Usage:
        job, num_tokens = self.prepared.job, len(self.token_ids)
        num_predicted = self.prepared.prediction.accepted_tokens(self.token_ids)
        num_reasoning = 0
        if self._parser and self._detokenizer:
            num_reasoning = self._detokenizer.count_tokens(self._parser.chars_before_answer)
        return Usage(
            prompt_tokens=len(self.prepared.prompt),
            completion_tokens=num_tokens,
            cached_tokens=self.num_cached_tokens,
            reasoning_tokens=num_reasoning,
            speculation=Speculation(
                rounds=self._num_rounds,
                drafted=self._num_drafted,
                accepted=max(0, num_tokens - 1 - self._num_rounds),
            ),
            accepted_prediction_tokens=num_predicted,
            rejected_prediction_tokens=len(job.prediction) - num_predicted,
        )

    def _logprobs(self, unread: _UnreadChunk) -> list[Logprob]:
        vocabulary, scores = self.prepared.vocabulary, Run.FromString(unread.scores).scores
        return vocabulary.logprobs(unread.token_ids, scores) if vocabulary else []

    def _add_prompt_scores(self, scores: Sequence[Score]) -> None:
        for start in range(0, len(scores), MAX_MERGED_SCORES):
            part = scores[start : start + MAX_MERGED_SCORES]
            ids = self.prepared.prompt[
                self._next_scored_position : self._next_scored_position + len(part)
            ].tolist()
            self._prompt_scores.append(
                _UnreadChunk("", ids, _serialize_scores(part), is_prompt=True)
            )
            self._next_scored_position += len(part)

    def _add_tokens(self, token_ids: list[int], run: Run) -> None:
        unread, now = self.unread[-1], time.monotonic()
        if self._detokenizer:
            text, num_kept = self._detokenizer.add(token_ids)
            unread.text += text
            if self._detokenizer.stop_string:
                token_ids, self.finish_reason = token_ids[:num_kept], "stop"
        if run.scores:
            unread.scores += _serialize_scores(run.scores)
        if self.token_ids:
            self._num_rounds += 1
            self._num_drafted += run.drafted
            metrics.CHUNK_GAP.observe(now - self.last_token_at)
        else:
            self.first_token_at = now
            metrics.FIRST_TOKEN.observe(now - self._arrival)
        self.last_token_at = now
        unread.token_ids += token_ids
        self.token_ids += token_ids

    def _finish(self, run: Run) -> None:
        if self._detokenizer:
            self.unread[-1].text += self._detokenizer.finish()
            self._stop_string = self._detokenizer.stop_string
        self.finish_reason = "stop" if self._stop_string else _FINISH_REASONS[run.finish]
        if len(self.token_ids) > 1:
            metrics.PER_TOKEN.observe(
                (self.last_token_at - self.first_token_at) / (len(self.token_ids) - 1)
            )


def _serialize_scores(scores: Sequence[Score]) -> bytes:
    """Return bytes that can be appended to others, since concatenated protobuf messages merge."""
    return Run(scores=scores).SerializeToString()


def _to_api_error(update: Update) -> ApiError:
    message = update.run.error
    if update.invalid:  # The message may quote the caller's grammar.
        reason = "the replica refused the job, or its grammar could not go on"
        return ApiError(StatusCode.INVALID_ARGUMENT, message, reason=reason)
    return ApiError(StatusCode.INTERNAL, message, reason=message)

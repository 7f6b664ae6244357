"""Gives each request an id, and ends it with one count and one JSON log line."""

import asyncio
import json
import logging
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import product

import grpc
from grpc import StatusCode

from longstride.router import metrics
from longstride.router.call import Call
from longstride.router.errors import ApiError, internal

log = logging.getLogger("longstride.requests")

ID_HEADER = "x-request-id"
_OUTCOME_BY_STATUS = {
    200: "ok",
    **dict.fromkeys((400, 404, 405, 413, 417), "invalid"),
    401: "unauthorized",
    408: "cancelled",
    429: "overloaded",
    499: "cancelled",
    503: "unavailable",
}
# Prometheus misses the first increase of a series that does not start at zero.
for _labels in product(("grpc", "http"), ("error", *_OUTCOME_BY_STATUS.values())):
    metrics.REQUESTS.labels(*_labels)


class RequestRecord:
    """The id and the outcome of one request. `api` is "http" or "grpc"."""

    def __init__(self, api: str, given_id: str, log_enabled: bool) -> None:
        replace_surrogates = re.fullmatch(r"[A-Za-z0-9_-]{1,128}", given_id)
        self.id = given_id if replace_surrogates else secrets.token_hex(16)
        self.arrival_time = time.monotonic()
        self.call: Call | None = None  # Set once the request has jobs.
        self._api, self._log_enabled = api, log_enabled

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Count and log how the block ends. An unexpected exception becomes an ApiError."""
        try:
            yield
        except ApiError as error:
            self.fail(error)
            raise
        except (asyncio.CancelledError, ConnectionError, grpc.aio.InternalError):  # A failed write.
            self._end(499, StatusCode.CANCELLED, "the caller left, or its deadline passed")
            raise
        except Exception as error:
            self.fail(fault := internal(error))
            raise fault from error
        metrics.DURATION.observe(time.monotonic() - self.arrival_time)
        self._end(200, StatusCode.OK, None)

    def fail(self, error: ApiError) -> None:
        """Count and log a failure. Call this only for a request refused outside `tracking`."""
        self._end(error.http_status, error.status, error.reason)

    def _end(self, http_status: int, grpc_status: StatusCode, reason: str | None) -> None:
        outcome = _OUTCOME_BY_STATUS.get(http_status, "error")
        metrics.REQUESTS.labels(self._api, outcome).inc()
        if self._log_enabled:
            status = http_status if self._api == "http" else grpc_status.name
            log.info("%s", json.dumps(self._summary(outcome, status, reason)))

    def _summary(self, outcome: str, status: int | str, reason: str | None) -> dict[str, object]:
        """Build the log line. It has none of the caller's text, which error messages may quote."""
        outputs = self.call.outputs if self.call else []
        placements = self.call.placements if self.call else []
        ttfts = [each.first_token_at - self.arrival_time for each in outputs if each.token_ids]
        return {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": self.id,
            "api": self._api,
            "outcome": outcome,
            "status": status,
            "reason": reason,
            "seconds": round(time.monotonic() - self.arrival_time, 4),
            "first_token_seconds": round(min(ttfts), 4) if ttfts else None,
            "choices": len(outputs),
            "prompt_tokens": sum(len(output.prepared.prompt) for output in outputs),
            "cached_tokens": sum(output.num_cached_tokens for output in outputs),
            "completion_tokens": sum(len(output.token_ids) for output in outputs),
            "replicas": sorted({each.stream.address for each in placements if each.stream}),
            "replicas_lost": sum(each.num_losses for each in placements),
        }

"""Gives each request an id, and ends it with one count and one JSON log line."""

import asyncio
import json
import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import product
from typing import Any

import grpc
from grpc import StatusCode

from longstride.router import metrics
from longstride.router.call import Call
from longstride.router.errors import ApiError, internal

log = logging.getLogger("longstride.requests")

ID_HEADER = "x-request-id"
TRACE_HEADER = "traceparent"
_OUTCOME_BY_STATUS = {
    200: "ok",
    **dict.fromkeys((400, 404, 405, 413, 417), "invalid"),
    **dict.fromkeys((401, 403), "unauthorized"),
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

    def __init__(self, api: str, headers: Mapping[str, str], log_enabled: bool) -> None:
        self.id = secrets.token_hex(16)
        self.use_id(headers.get(ID_HEADER, ""))
        self.traceparent = headers.get(TRACE_HEADER, "")
        self.arrival_time = time.monotonic()
        self.call: Call | None = None  # Set once the request has jobs.
        self._api, self._log_enabled = api, log_enabled
        # This stays only if the process exits in the middle of the request.
        self._ending: dict[str, object] = {"outcome": "error", "status": None, "reason": None}

    def use_id(self, given_id: str) -> None:
        """Take the caller's id if it is well formed, and so is safe in a log line or a header."""
        if re.fullmatch(r"[A-Za-z0-9_-]{1,128}", given_id):
            self.id = given_id

    @contextmanager
    def tracking(self, on_end: Callable[["RequestRecord"], None]) -> Iterator[None]:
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
        else:
            metrics.DURATION.observe(time.monotonic() - self.arrival_time)
            self._end(200, StatusCode.OK, None)
        finally:
            on_end(self)

    def fail(self, error: ApiError) -> None:
        """Count and log a failure. Call this only for a request refused outside `tracking`."""
        self._end(error.http_status, error.status, error.reason)

    def _end(self, http_status: int, grpc_status: StatusCode, reason: str | None) -> None:
        outcome = _OUTCOME_BY_STATUS.get(http_status, "error")
        metrics.REQUESTS.labels(self._api, outcome).inc()
        status = http_status if self._api == "http" else grpc_status.name
        self._ending = {"outcome": outcome, "status": status, "reason": reason}
        if self._log_enabled:
            log.info("%s", json.dumps(self.summary()))

    def summary(self) -> dict[str, Any]:
        """Describe the ended request without the caller's text, which error messages may quote."""
        outputs = self.call.outputs if self.call else []
        placements = self.call.placements if self.call else []
        ttfts = [each.first_token_at - self.arrival_time for each in outputs if each.token_ids]
        return {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": self.id,
            "api": self._api,
            **self._ending,
            "seconds": round(time.monotonic() - self.arrival_time, 4),
            "first_token_seconds": round(min(ttfts), 4) if ttfts else None,
            "choices": len(outputs),
            "prompt_tokens": sum(len(output.prepared.prompt) for output in outputs),
            "cached_tokens": sum(output.num_cached_tokens for output in outputs),
            "completion_tokens": sum(len(output.token_ids) for output in outputs),
            "replicas": sorted({each.stream.address for each in placements if each.stream}),
            "replicas_lost": sum(each.num_losses for each in placements),
        }

"""Sends a request's spans to an OpenTelemetry collector. Only this file needs the `otel` extra.

The spans are made when the request has ended, from times that the router keeps anyway.
"""

import asyncio
import re
import threading
import time

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from longstride.errors import SetupError
from longstride.router.call import Call
from longstride.router.output import Output
from longstride.router.request_log import TRACE_HEADER, RequestRecord

MAX_TRACED_CHOICES = 8  # Only a call's first choices get spans of their own.
FLUSH_SECONDS = 1.0  # How long a stopping router waits for the collector.
_ENDPOINT = re.compile(
    r"(?:(?P<scheme>grpc|https?)://)?(?P<address>(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?)"
    r"(?:/|(?P<path>/\S+))?"
)
# The fields of the request log that a request's span has, and their names as attributes.
_ATTRIBUTE_BY_LOG_FIELD = {
    "request_id": "gen_ai.request.id",
    "choices": "gen_ai.request.choice.count",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "first_token_seconds": "gen_ai.latency.time_to_first_token",
    "api": "longstride.api",
    "replicas": "longstride.replicas",
    "replicas_lost": "longstride.replicas_lost",
}


class Tracer:
    """Queues spans for a thread that exports them. If the collector is down, they are dropped."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        self._model_name = model_name
        # The detector lets OTEL_SERVICE_NAME replace our name.
        named = Resource.create({SERVICE_NAME: "longstride"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=named, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("longstride")
        self._propagator = TraceContextTextMapPropagator()

    def trace(self, record: RequestRecord) -> None:
        """Make the spans of a request that has just ended, unless its trace is not sampled."""
        # Not `tracestate`: OpenTelemetry would log the text of a malformed one.
        caller = self._propagator.extract({TRACE_HEADER: record.traceparent})
        clock_offset = time.time() - time.monotonic()
        start = _nanoseconds(record.arrival_time + clock_offset)
        span = self._tracer.start_span("request", caller, SpanKind.SERVER, start_time=start)
        if not span.is_recording():
            return
        self._describe_request(span, record)
        if record.call:
            _describe_call(span, record.call)
            for index, output in enumerate(record.call.outputs[:MAX_TRACED_CHOICES]):
                self._trace_choice(set_span_in_context(span), index, output, clock_offset)
        span.end()

    async def close(self) -> None:
        """Send the queued spans. The SDK alone would wait 30 s for a collector that is down."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, FLUSH_SECONDS)

    def _describe_request(self, span: Span, record: RequestRecord) -> None:
        summary = record.summary()
        span.set_attribute("gen_ai.request.model", self._model_name)
        for field, attribute in _ATTRIBUTE_BY_LOG_FIELD.items():
            if summary[field] is not None:
                span.set_attribute(attribute, summary[field])
        if summary["outcome"] != "ok":
            span.set_attribute("error.type", summary["outcome"])
            span.set_status(StatusCode.ERROR, summary["reason"])

    def _trace_choice(
        self, parent: Context, index: int, output: Output, clock_offset: float
    ) -> None:
        if not output.token_ids:  # A replica reports the time in its queue with the first token.
            return
        dequeued_at = min(output.submitted_at + output.queue_seconds, output.first_token_at)
        usage = output.usage()
        prefill = {
            "longstride.prompt_tokens": usage.prompt_tokens,
            "longstride.cached_tokens": usage.cached_tokens,
        }
        decode = {
            "longstride.completion_tokens": usage.completion_tokens,
            "longstride.speculation.rounds": usage.speculation.rounds,
            "longstride.speculation.drafted": usage.speculation.drafted,
            "longstride.speculation.accepted": usage.speculation.accepted,
        }
        for name, start, end, attributes in (
            ("queue", output.submitted_at, dequeued_at, {}),
            ("prefill", dequeued_at, output.first_token_at, prefill),
            ("decode", output.first_token_at, output.last_token_at, decode),
        ):
            span = self._tracer.start_span(
                name,
                parent,
                attributes={"longstride.choice": index, **attributes},
                start_time=_nanoseconds(start + clock_offset),
            )
            span.end(_nanoseconds(end + clock_offset))


def _describe_call(span: Span, call: Call) -> None:
    is_chat = bool(call.prompts[0].request.messages)
    span.set_attribute("gen_ai.operation.name", "chat" if is_chat else "text_completion")
    reasons = {output.finish_reason for output in call.outputs if output.finish_reason}
    span.set_attribute("gen_ai.response.finish_reasons", sorted(reasons))


def _exporter(endpoint: str) -> SpanExporter:
    """Export over HTTP to a URL with a path, and otherwise over gRPC, as vLLM and SGLang do."""
    match = _ENDPOINT.fullmatch(endpoint)
    if match and not match["path"]:
        return GrpcExporter(match["address"], insecure=match["scheme"] != "https")
    if match and match["scheme"] in ("http", "https"):
        return HttpExporter(endpoint)
    raise SetupError(
        "--otlp-traces-endpoint takes HOST:4317 for gRPC, or http://HOST:4318/v1/traces for HTTP, "
        f"not {endpoint!r}"
    )


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)

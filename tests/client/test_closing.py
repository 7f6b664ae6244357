"""Closing an AsyncClient with cancelled calls causes no error in the next event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from longstride.bench.timing import grpc_sender, run_users
from longstride.client.inference import RequestError
from longstride.v1 import inference_pb2 as pb
from longstride.v1 import inference_pb2_grpc


class RefusesLongPrompts(inference_pb2_grpc.InferenceServicer):
    def Generate(self, request, context):
        if len(request.token_ids) > 1:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "too long")
        for _ in range(request.max_tokens):
            yield pb.GenerateResponse(token_ids=[1])
        yield pb.GenerateResponse(finish_reason="length")


def test_a_failed_benchmark_logs_no_error_in_the_next_event_loop(caplog):
    async def bench(prompts, max_tokens):
        async with grpc_sender(f"127.0.0.1:{port}") as send:
            return await run_users(send, prompts, {"max_tokens": max_tokens}, len(prompts))

    server = grpc.server(ThreadPoolExecutor(8))
    inference_pb2_grpc.add_InferenceServicer_to_server(RefusesLongPrompts(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        for _ in range(10):  # The failure is a race, so try several times.
            with pytest.raises(RequestError, match="too long"):
                asyncio.run(bench([[1]] * 7 + [[1, 1]], 10_000))
            assert len(asyncio.run(bench([[1]], 1))) == 1
    finally:
        server.stop(None)
    assert "Event loop is closed" not in caplog.text

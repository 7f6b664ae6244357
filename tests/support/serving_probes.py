"""Looks at a launched server from outside."""

import os
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import torch
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

from longstride.client.inference import join_chunks
from longstride.rpc.channels import CHANNEL_OPTIONS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A request that outlives this is stuck.
PATIENCE = 120
GREEDY = {"temperature": 0, "ignore_eos": True}
# Near-ties, in logits of transformers' float32 model.
BFLOAT16_NEAR_TIE = 0.5
FLOAT32_NEAR_TIE = 1e-3


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def metrics(client):
    return metrics_at(client.http_address)


def metrics_at(address):
    """Each sample of /metrics, under its name followed by its label values."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics", timeout=PATIENCE) as page:
        families = text_string_to_metric_families(page.read().decode())
    return {
        " ".join([sample.name.removeprefix("longstride_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def is_serving(address, service=""):
    with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel, suppress(grpc.RpcError):
        reply = HealthStub(channel).Check(HealthCheckRequest(service=service), PATIENCE)
        return reply.status == HealthCheckResponse.SERVING
    return False


def at_once(client, requests):
    """Sends (prompt, options) pairs together."""

    def send(request):
        return client.generate(request[0], timeout=PATIENCE, **request[1])

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(send, requests))


def kill_in_mid_stream(client, service, prompt, **options):
    stream = client.stream(prompt, timeout=PATIENCE, **options)
    chunks = [next(stream) for _ in range(3)]
    os.kill(client.pids[service], signal.SIGKILL)
    return join_chunks([*chunks, *stream])


def tokens_per_round(*results):
    speculation = [result.usage.speculation for result in results]
    return 1 + sum(each.accepted for each in speculation) / sum(each.rounds for each in speculation)


@torch.no_grad()
def shortfalls(model, prompt, tokens):
    """How far each token's logit lies below the best that transformers has for that prefix."""
    ids = torch.tensor([[*prompt, *tokens]], device=model.device)
    logits = model(ids[:, :-1]).logits[0, len(prompt) - 1 :]
    return (logits.amax(1) - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]).cpu()


def chat_prompt(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

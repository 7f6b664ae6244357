"""Logit bias, min_tokens, penalties, top-k, top-p and min-p.

These steps run between the graphs, and only in rounds where some request asks for them.
"""

import torch
from torch import Tensor

from longstride.config import MAX_LOGIT_BIAS
from longstride.v1.job_pb2 import Job
from longstride.worker.device import ints, upload
from longstride.worker.future_map import FutureMap
from longstride_kernels.bias import Biases, add_biases
from longstride_kernels.penalise import Penalties, penalise
from longstride_kernels.tables import Trees
from longstride_kernels.truncate import truncate

BIAS, PENALTIES, TRUNCATION = 1, 2, 4


def steps_for(job: Job) -> int:
    penalties = job.repetition_penalty != 1 or job.frequency_penalty or job.presence_penalty
    truncation = job.temperature and (job.top_k or job.top_p < 1 or job.min_p)
    return (
        BIAS * bool(job.logit_bias or job.min_tokens)
        | PENALTIES * bool(penalties)
        | TRUNCATION * bool(truncation)
    )


class Controls:
    def __init__(self, futures: FutureMap, trees: Trees) -> None:
        self._requests, self._entries, self._trees = futures.requests, futures.entries, trees
        slots, device = len(self._requests.length), self._requests.length.device
        self._lengths, self._amounts = ints(device, 2, slots), torch.zeros(3, slots, device=device)
        self._amounts[0] = 1
        self._penalties = Penalties(self._lengths[0], *self._amounts)
        tokens = ints(device, slots, MAX_LOGIT_BIAS) - 1
        self._biases = Biases(
            tokens, torch.zeros_like(tokens, dtype=torch.float32), self._lengths[1]
        )
        self._counts = ints(device, futures.spare, futures.replica.vocab_size)
        self.steps = [0] * futures.spare

    def admit(self, slot: int, job: Job) -> None:
        steps = steps_for(job)
        changed, self.steps[slot] = steps | self.steps[slot], steps  # The last job's must go too.
        if changed & (BIAS | PENALTIES):
            # Without min_tokens it is 0, so that it also fits later jobs that upload nothing.
            first_stop = job.min_tokens and len(job.prompt) + job.min_tokens
            upload([len(job.prompt), first_stop], self._lengths[:, slot])
            amounts = [job.repetition_penalty, job.frequency_penalty, job.presence_penalty]
            upload(amounts, self._amounts[:, slot])
        if changed & BIAS:
            pairs = [*job.logit_bias.items(), *[(-1, 0.0)] * (MAX_LOGIT_BIAS - len(job.logit_bias))]
            for column, table in zip(zip(*pairs, strict=True), self._biases, strict=False):
                upload(column, table[slot])

    def apply(self, logits: Tensor, steps: int, entries: int) -> None:
        requests, trees = self._requests, self._trees
        if steps & BIAS:
            add_biases(logits, requests, trees, self._biases)
        if steps & PENALTIES:
            penalise(
                logits, requests, self._entries, trees, self._penalties, self._counts[:entries]
            )
        if steps & TRUNCATION:
            truncate(logits, requests, trees.node_slots)

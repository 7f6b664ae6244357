"""Logit bias, min_tokens, penalties, top-k, top-p and min-p.

These steps run between the graphs, and only in rounds where some request asks for them.
"""

import torch
from torch import Tensor

from longstride.config import MAX_LOGIT_BIAS
from longstride.v1.job_pb2 import Job
from longstride.worker.device import ints, upload
from longstride.worker.future_map import FutureMap
from longstride_kernels.sampling.logit_bias import Biases, apply_logit_bias
from longstride_kernels.sampling.penalties import Penalties, apply_penalties
from longstride_kernels.sampling.top_k_top_p import apply_top_k_top_p
from longstride_kernels.tables import Trees

BIAS, PENALTIES, TRUNCATION = 1, 2, 4


def steps_for(job: Job) -> int:
    penalties = job.repetition_penalty != 1 or job.frequency_penalty or job.presence_penalty
    truncation = job.temperature and (job.top_k or job.top_p < 1 or job.min_p)
    return (
        BIAS * bool(job.logit_bias or job.min_tokens)
        | PENALTIES * bool(penalties)
        | TRUNCATION * bool(truncation)
    )


class LogitsProcessors:
    def __init__(self, future_map: FutureMap, trees: Trees) -> None:
        self._requests, self._entries, self._trees = future_map.requests, future_map.entries, trees
        slots, device = len(self._requests.seq_lens), self._requests.seq_lens.device
        self._lengths, self._amounts = ints(device, 2, slots), torch.zeros(3, slots, device=device)
        self._amounts[0] = 1
        self._penalties = Penalties(self._lengths[0], *self._amounts)
        tokens = ints(device, slots, MAX_LOGIT_BIAS) - 1
        self._biases = Biases(
            tokens, torch.zeros_like(tokens, dtype=torch.float32), self._lengths[1]
        )
        self._counts = ints(device, future_map.spare, future_map.replica.vocab_size)
        self.steps = [0] * future_map.spare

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
            apply_logit_bias(logits, requests, trees, self._biases)
        if steps & PENALTIES:
            apply_penalties(
                logits, requests, self._entries, trees, self._penalties, self._counts[:entries]
            )
        if steps & TRUNCATION:
            apply_top_k_top_p(logits, requests, trees.node_future_indices)

"""The logits processors: logit bias, min_tokens, penalties, top-k, top-p and min-p.

They run between the CUDA graphs, and only in rounds where some request asks for them.

Shapes: R rows of the FutureMap, L rows with logits, V vocabulary.
"""

import torch
from torch import Tensor

from longstride.config import MAX_LOGIT_BIAS
from longstride.v1.job_pb2 import Job
from longstride.worker.device import upload, zeros_int32
from longstride.worker.future_map import FutureMap
from longstride_kernels.sampling.logit_bias import LogitBiases, apply_logit_bias
from longstride_kernels.sampling.penalties import Penalties, apply_penalties
from longstride_kernels.sampling.top_k_top_p import apply_top_k_top_p
from longstride_kernels.tables import Trees

# One bit flag for each kernel. The bias kernel also enforces min_tokens, and truncation covers
# top-k, top-p and min-p.
BIAS, PENALTIES, TRUNCATION = 1, 2, 4


def _flags_for(job: Job) -> int:
    """Return the flags of the processors that would change this job's logits."""
    has_penalties = job.repetition_penalty != 1 or job.frequency_penalty or job.presence_penalty
    truncates = job.temperature and (job.top_k or job.top_p < 1 or job.min_p)
    return (
        BIAS * bool(job.logit_bias or job.min_tokens)
        | PENALTIES * bool(has_penalties)
        | TRUNCATION * bool(truncates)
    )


class LogitsProcessors:
    """Keeps each request's biases and penalties on the device, and applies them at every node."""

    def __init__(self, future_map: FutureMap, trees: Trees) -> None:
        self._requests, self._entries, self._trees = future_map.requests, future_map.entries, trees
        replica = future_map.replica
        num_rows, device = (
            len(self._requests.num_computed_tokens),
            self._requests.num_computed_tokens.device,
        )
        self._int_fields = zeros_int32(device, 2, num_rows)  # [2, R]
        self._float_fields = torch.zeros(3, num_rows, device=device)  # [3, R]
        prompt_lens, first_stop_positions = self._int_fields
        repetition, frequency, presence = self._float_fields
        repetition.fill_(1)
        self._penalties = Penalties(prompt_lens, repetition, frequency, presence)
        bias_tokens = zeros_int32(device, num_rows, MAX_LOGIT_BIAS) - 1  # [R, MAX_LOGIT_BIAS]
        self._bias_tables = bias_tokens, torch.zeros_like(bias_tokens, dtype=torch.float32)
        self._biases = LogitBiases(*self._bias_tables, first_stop_positions)
        # [max_running_requests, V] working space, in which the penalty kernel counts tokens
        self._token_counts = zeros_int32(device, replica.max_running_requests, replica.vocab_size)
        # By future index: the flags of the processors that the request needs.
        self.flags = [0] * replica.max_running_requests

    def admit(self, future_index: int, job: Job) -> None:
        """Upload a new request's settings, unless they and the row's old ones are both neutral."""
        flags = _flags_for(job)
        stale, self.flags[future_index] = flags | self.flags[future_index], flags
        if stale & (BIAS | PENALTIES):
            # Without min_tokens this is 0, so that it also fits later jobs that upload nothing.
            first_stop_position = job.min_tokens and len(job.prompt) + job.min_tokens
            upload([len(job.prompt), first_stop_position], self._int_fields[:, future_index])
            penalties = [job.repetition_penalty, job.frequency_penalty, job.presence_penalty]
            upload(penalties, self._float_fields[:, future_index])
        if stale & BIAS:
            pairs = [*job.logit_bias.items(), *[(-1, 0.0)] * (MAX_LOGIT_BIAS - len(job.logit_bias))]
            for values, table in zip(zip(*pairs, strict=True), self._bias_tables, strict=True):
                upload(values, table[future_index])

    def apply(self, logits: Tensor, flags: int, num_entries: int) -> None:
        """Process `logits` [L, V] in place. `flags` is the union of the flags of all entries."""
        requests, trees = self._requests, self._trees
        if flags & BIAS:
            apply_logit_bias(logits, requests, trees, self._biases)
        if flags & PENALTIES:
            token_counts = self._token_counts[:num_entries]
            apply_penalties(logits, requests, self._entries, trees, self._penalties, token_counts)
        if flags & TRUNCATION:
            apply_top_k_top_p(logits, requests, trees.node_future_indices)

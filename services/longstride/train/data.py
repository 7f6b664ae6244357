"""Turns answers into batches: the target's hidden states, and its distribution at each position."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.models.decoder import Decoder
from longstride.train.answers import Answer
from longstride.train.dense import DenseContext
from longstride.worker.device import upload
from longstride.worker.memory import free_host_memory
from longstride_kernels.sampling.gumbel_topk import gumbel_topk
from longstride_kernels.tables import BRANCHES, Requests

# A greedy answer's labels are sharpened towards its choices, but keep some of the runners-up.
GREEDY_LABEL_TEMPERATURE = 0.5


class TrainBatch(NamedTuple):
    tokens: Tensor  # [sequences, length]
    starts: Tensor  # [sequences, 1] where each answer begins
    ends: Tensor  # [sequences, 1]
    features: Tensor  # [sequences, length, taps * H]
    labels: Tensor  # [sequences, length, BRANCHES] the likeliest next tokens
    probabilities: Tensor  # theirs, summing to 1


def _padded(answer: Answer) -> int:
    """One of a few lengths, since each needs a CUDA graph."""
    step = 64 if len(answer.tokens) <= 512 else 256
    return -(-len(answer.tokens) // step) * step


def batches(answers: list[Answer], tokens: int, whole: bool) -> Iterator[list[Answer]]:
    """Batches of one padded length and about `tokens` tokens. `whole` fills up with repeats."""
    for length, alike in itertools.groupby(sorted(answers, key=_padded), _padded):
        group, size = list(alike), max(tokens // length, 1)
        source = itertools.cycle(group) if whole else iter(group)
        for _ in range(0, len(group), size):
            yield list(itertools.islice(source, size))


class Teacher:
    def __init__(
        self, target: Decoder, aux_layers: tuple[int, ...], requests: Requests, context: int
    ) -> None:
        """The last slot of `requests` must be greedy: it lets `gumbel_topk` rank the plain logits."""
        self._target, self._taps, self._requests = target, aux_layers, requests
        self._rope = target.config.rope_table(context, target.head.device)

    def course(self, groups: list[list[Answer]], shuffler: random.Random) -> Iterator[TrainBatch]:
        """Lessons without end. Those that fit in half of the free memory are made only once."""
        on_gpu = self._rope.is_cuda
        room = (torch.cuda.mem_get_info()[0] if on_gpu else free_host_memory()) // 2
        kept: dict[int, TrainBatch] = {}
        while True:
            for index in shuffler.sample(range(len(groups)), len(groups)):
                lesson = kept.get(index) or self.teach(groups[index])
                if index not in kept and room > 0:
                    kept[index] = lesson
                    room -= sum(tensor.nbytes for tensor in lesson)
                yield lesson

    @torch.no_grad()
    def teach(self, answers: list[Answer]) -> TrainBatch:
        length = max(map(_padded, answers))
        table = np.zeros((len(answers), length + 3), np.int64)
        for row, answer in zip(table, answers, strict=True):
            row[: len(answer.tokens)] = answer.tokens
            row[length:] = answer.start, len(answer.tokens), 1000 * answer.temperature
        uploaded = upload(table, self._rope.new_empty(table.shape, dtype=torch.int64))
        tokens, starts, ends, heat = uploaded.split([length, 1, 1, 1], dim=1)

        last, tapped = self._target(tokens, DenseContext(self._rope[:length]), self._taps)
        logits = F.linear(last, self._target.head).flatten(0, 1)
        greedy = tokens.new_full([len(logits)], len(self._requests.seq_lens) - 1, dtype=torch.int32)
        best, scores = gumbel_topk(logits, self._requests, greedy, greedy, BRANCHES)
        temperature = (heat / 1000).clamp(min=GREEDY_LABEL_TEMPERATURE)[:, :, None]
        probabilities = (scores.view(*tokens.shape, -1) / temperature).softmax(-1).nan_to_num()
        labels = best.view(*tokens.shape, -1).clamp(min=0).long()
        return TrainBatch(tokens, starts, ends, torch.cat(tapped, -1), labels, probabilities)

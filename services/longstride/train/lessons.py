"""Turns answers into batches: the target's hidden states, and its distribution at each position."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from longstride.models.decoder import Decoder
from longstride.train.answers import Answer
from longstride.train.dense import DenseContext
from longstride.worker.device import upload
from longstride_kernels.choose import choose
from longstride_kernels.tables import BRANCHES, Requests

# A greedy answer's labels are sharpened towards its choices, but keep some of the runners-up.
GREEDY_LABEL_TEMPERATURE = 0.5
_PADDING = 32


@dataclass(frozen=True)
class Lesson:
    tokens: Tensor  # [sequences, length]
    starts: Tensor  # [sequences, 1] where each answer begins
    ends: Tensor  # [sequences, 1]
    features: Tensor  # [sequences, length, taps * H]
    labels: Tensor  # [sequences, length, BRANCHES] the likeliest next tokens
    probabilities: Tensor  # theirs, summing to 1


def batches(answers: list[Answer], tokens: int, shuffler: random.Random) -> list[list[Answer]]:
    """One epoch, in batches of about `tokens` tokens whose sequences have similar lengths."""
    ordered = sorted(answers, key=lambda answer: len(answer.tokens) * shuffler.uniform(0.95, 1.05))
    groups: list[list[Answer]] = [[]]
    for answer in ordered:
        if len(groups[-1]) * len(answer.tokens) >= tokens:
            groups.append([])
        groups[-1].append(answer)
    shuffler.shuffle(groups)
    return groups


class Teacher:
    def __init__(
        self, target: Decoder, taps: tuple[int, ...], requests: Requests, context: int
    ) -> None:
        """The last slot of `requests` must be greedy: it lets `choose` rank the plain logits."""
        self._target, self._taps, self._requests = target, taps, requests
        self._rope = target.shape.rope_table(context + _PADDING, target.head.device)

    def course(self, groups: list[list[Answer]], shuffler: random.Random) -> Iterator[Lesson]:
        """Lessons without end. Those that fit in half of the free memory are made only once."""
        on_gpu = self._rope.is_cuda
        room = (torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available) // 2
        kept: dict[int, Lesson] = {}
        while True:
            for index in shuffler.sample(range(len(groups)), len(groups)):
                lesson = kept.get(index) or self.teach(groups[index])
                if index not in kept and room > 0:
                    kept[index] = lesson
                    room -= sum(tensor.nbytes for tensor in vars(lesson).values())
                yield lesson

    @torch.no_grad()
    def teach(self, answers: list[Answer]) -> Lesson:
        length = -(-max(len(answer.tokens) for answer in answers) // _PADDING) * _PADDING
        table = np.zeros((len(answers), length + 3), np.int64)
        for row, answer in zip(table, answers, strict=True):
            row[: len(answer.tokens)] = answer.tokens
            row[length:] = answer.start, len(answer.tokens), 1000 * answer.temperature
        uploaded = upload(table, self._rope.new_empty(table.shape, dtype=torch.int64))
        tokens, starts, ends, heat = uploaded.split([length, 1, 1, 1], dim=1)

        last, tapped = self._target(tokens, DenseContext(self._rope[:length]), self._taps)
        logits = F.linear(last, self._target.head).flatten(0, 1)
        greedy = tokens.new_full([len(logits)], len(self._requests.length) - 1, dtype=torch.int32)
        best, scores = choose(logits, self._requests, greedy, greedy, BRANCHES)
        temperature = (heat / 1000).clamp(min=GREEDY_LABEL_TEMPERATURE)[:, :, None]
        probabilities = (scores.view(*tokens.shape, -1) / temperature).softmax(-1).nan_to_num()
        labels = best.view(*tokens.shape, -1).clamp(min=0).long()
        return Lesson(tokens, starts, ends, torch.cat(tapped, -1), labels, probabilities)
